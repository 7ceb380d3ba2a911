"""These tests run on every worker of a job at once. ../test_schemes.py starts that job, once for each scheme."""

import os

import pytest

import poseidon

SCHEME = os.environ.get("POSEIDON_SCHEME", "auto")


def pytest_configure(config):
    config.scheme = SCHEME
    config.addinivalue_line("markers", "schemes(*names): says nothing new under the other schemes")


def pytest_collection_modifyitems(items):
    items[:] = [item for item in items if all(SCHEME in mark.args for mark in item.iter_markers("schemes"))]


@pytest.fixture(autouse=True)
def session():
    session = poseidon.init()
    assert session.size == 3
    return session
