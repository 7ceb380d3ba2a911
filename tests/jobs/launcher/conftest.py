"""Fixtures for the tests of psd_run."""

import contextlib
import shutil
import subprocess
import tempfile
from pathlib import Path

import pytest

from bench.lab import make_lab
from launcher.site import Site


@pytest.fixture(scope="session")
def programs(bin_dir):
    """An install that every account can run, as a build folder in root's home is not."""
    with tempfile.TemporaryDirectory(prefix="poseidon-install-", dir="/tmp") as prefix:
        Path(prefix).chmod(0o755)
        subprocess.run(["cmake", "--install", bin_dir.parent, "--prefix", prefix], check=True, capture_output=True)
        shutil.copy(bin_dir / "scenario", Path(prefix, "bin"))
        yield Path(prefix, "bin")


@pytest.fixture
def cleanup():
    with contextlib.ExitStack() as stack:
        yield stack


@pytest.fixture
def here(programs, cleanup):
    """psd_run on this machine."""
    return Site(programs, cleanup)


@pytest.fixture
def hosts(programs, cleanup, root):
    """Makes test hosts, and gives psd_run on the first of them."""

    def make(count, *sshd_options):
        # ssh's default exchange of keys takes a tenth of a second of processor time for each login.
        options = [*sshd_options, "KexAlgorithms curve25519-sha256"]
        return Site(programs, cleanup, cleanup.enter_context(make_lab(count, options)))

    return make
