"""A build from source says what the machine lacks."""

import os
import re
import shutil
import subprocess
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parents[3]

# The tests share one build folder, since CMake takes seconds to examine the compiler and MPI.
pytestmark = pytest.mark.xdist_group("configure")


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("configure")


def configure(folder, *options, **variables):
    argv = [shutil.which("cmake"), "-S", ROOT, "-B", folder, "-GNinja", f"-DCMAKE_MAKE_PROGRAM={shutil.which('ninja')}"]
    env = os.environ | variables
    return subprocess.run([*argv, *options], env=env, capture_output=True, text=True, timeout=300)


def named_packages(result):
    assert result.returncode != 0
    assert result.stderr.count("CMake Error") == 1, result.stderr
    (names,) = re.findall(r"sudo apt install (.*)", result.stderr)
    return set(names.split())


def test_one_message_names_every_missing_package(tmp_path):
    """The searches for headers, libraries and packages are led into an empty folder."""
    only_there = [f"-DCMAKE_FIND_ROOT_PATH_MODE_{kind}=ONLY" for kind in ("INCLUDE", "LIBRARY", "PACKAGE")]
    hidden = [f"-DCMAKE_DISABLE_FIND_PACKAGE_{name}=ON" for name in ("MPI", "Python")]
    options = [f"-DCMAKE_FIND_ROOT_PATH={tmp_path}", *only_there, *hidden, "-DPOSEIDON_PYTHON=ON"]
    with_compiler = named_packages(configure(tmp_path / "a", *options, PKG_CONFIG_LIBDIR=str(tmp_path)))
    no_programs = ["-DCMAKE_FIND_ROOT_PATH_MODE_PROGRAM=ONLY"]
    without = named_packages(configure(tmp_path / "b", *options, *no_programs, CXX="pythons-g++ -pthread"))

    (installed_by_dev,) = re.findall(r"^build_packages=\(([^)]*)\)", (ROOT / "dev").read_text(), re.MULTILINE)
    # pip brings the first two, and only a job needs the third.
    assert without == set(installed_by_dev.split()) - {"cmake", "ninja-build", "openssh-client"}
    assert with_compiler - {"libomp-dev"} == without - {"g++", "pkg-config"}


@pytest.fixture
def too_new(tmp_path, doubles):
    """A compiler that tells nvcc of a version that it does not know."""
    compiler = tmp_path / "g++"
    compiler.write_text('#!/bin/sh\nexec g++ -U__GNUC__ -D__GNUC__=99 "$@"\n')
    compiler.chmod(0o755)
    return str(compiler)


def test_an_nvcc_that_refuses_the_compiler_leaves_a_build_for_cpus(folder, too_new):
    result = configure(folder, "-DPOSEIDON_CUDA=AUTO", CUDAHOSTCXX=too_new)
    assert result.returncode == 0, result.stderr
    assert "building for CPUs only. GPUs need an nvcc that accepts the host's compiler" in result.stderr
    assert "unsupported GNU version" in result.stderr
    targets = (folder / "build.ninja").read_text()
    assert "psd_worker" in targets
    assert "poseidon_cuda" not in targets


def test_an_nvcc_that_refuses_the_compiler_is_an_error_if_cuda_is_wanted(folder, too_new):
    result = configure(folder, "-DPOSEIDON_CUDA=ON", CUDAHOSTCXX=too_new)
    assert result.returncode != 0
    assert "POSEIDON_CUDA is on, which needs an nvcc that accepts the host's compiler" in result.stderr
    assert "unsupported GNU version" in result.stderr
