"""Tests of the installed package. Those in the folders named ranks/ run inside a job."""

import sys
from pathlib import Path

import pytest

from launcher.conftest import cleanup, here, hosts  # noqa: F401

pytest.register_assert_rewrite("python.ranks_job")
collect_ignore = ["torch/ranks", "tensorflow/ranks"]


@pytest.fixture(scope="session")
def programs():
    return Path(sys.executable).parent
