"""clang-tidy is spared a file that has passed, but only until something that the file includes changes."""

import json
import os
import shutil
import subprocess
import sys

import pytest
from conftest import ROOT


@pytest.mark.skipif(not shutil.which("clang-tidy"), reason="`./dev lint` installs clang-tidy")
def test_only_a_pass_is_remembered_and_only_for_the_same_headers(tmp_path):
    folder = tmp_path / "a build"
    folder.mkdir()
    (folder / "a.cc").write_text('#include "a header.h"\n')
    entry = {"directory": str(folder), "file": str(folder / "a.cc"), "command": "c++ -o a.o -c a.cc"}
    (folder / "compile_commands.json").write_text(json.dumps([entry]))
    (folder / "clang-tidy").write_text(f'#!/bin/sh\necho "$1" >&2\nexec {shutil.which("clang-tidy")} "$@"\n')
    (folder / "clang-tidy").chmod(0o755)

    def status_and_runs(header):
        (folder / "a header.h").write_text(header)
        command = [sys.executable, ROOT / ".ci/tidy.py", folder, tmp_path / "cache", "1"]
        env = os.environ | {"PATH": f"{folder}:{os.environ['PATH']}"}
        result = subprocess.run(command, env=env, capture_output=True, text=True)
        return result.returncode, result.stderr.count("--quiet")

    headers = ["int good;", "int good;", "int Bad;", "int Bad;", "int good;"]
    assert list(map(status_and_runs, headers)) == [(0, 1), (0, 0), (1, 1), (1, 1), (0, 0)]
