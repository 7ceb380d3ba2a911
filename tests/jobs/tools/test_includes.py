"""The check of include directions passes a sound tree, and fails for each rule that is broken."""

import subprocess
import sys
from pathlib import Path

import pytest

CHECK = Path(__file__).resolve().parents[3] / ".ci" / "check_includes.py"

SOUND_TREE = {
    "core/include/poseidon/error.h": ["<stdexcept>"],
    "core/settings/config.h": ["<poseidon/error.h>", "<fmt/format.h>"],
    "ps/ps.h": ['"core/settings/config.h"'],
    "server/main.cc": ["<poseidon/poseidon.h>"],
    "allreduce/allreduce.h": ['"core/settings/config.h"'],
    "sfb/sfb.h": ['"core/settings/config.h"'],
    "runtime/include/poseidon/poseidon.h": ["<poseidon/error.h>"],
    "runtime/progress/engine.h": ['"core/settings/config.h"'],
    "runtime/job/schemes.cc": ['"ps/ps.h"', '"allreduce/allreduce.h"', '"sfb/sfb.h"'],
    "worker/network/layer.h": ["<poseidon/poseidon.h>"],
    "worker/main.cc": ['"worker/network/layer.h"', '"layer.h"'],
    "bench/sum.cc": ['"runtime/progress/engine.h"', '"core/settings/config.h"'],
}


def check(root, changes):
    for name, includes in (SOUND_TREE | changes).items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text("".join(f"#include {include}\n" for include in includes))
    return subprocess.run([sys.executable, CHECK, root], capture_output=True, text=True, timeout=60)


def test_sound_tree_passes(tmp_path):
    result = check(tmp_path, {})
    assert (result.returncode, result.stderr) == (0, "")


@pytest.mark.parametrize(
    ("source", "include", "rule"),
    [
        ("core/a.cc", '"runtime/progress/engine.h"', "core/ may not include runtime/"),
        ("core/a.cc", "<poseidon/poseidon.h>", "core/ may not include runtime/"),
        ("ps/a.cc", "<poseidon/poseidon.h>", "ps/ may not include runtime/"),
        ("sfb/a.cc", '"allreduce/allreduce.h"', "sfb/ may not include allreduce/"),
        ("sfb/a.cc", '"../ps/ps.h"', "sfb/ may not include ps/"),
        ("runtime/a.cc", '"worker/network/layer.h"', "runtime/ may not include worker/"),
        ("launcher/a.cc", '"runtime/progress/engine.h"', "launcher/ may not include runtime/"),
        ("worker/a.cc", "<core/settings/config.h>", "worker must use the public API"),
        ("examples/cpp/a.cc", '"runtime/progress/engine.h"', "examples must use the public API"),
        ("server/main.cc", '"ps/ps.h"', "server/main.cc must use the public API"),
        ("core/include/poseidon/a.h", '"core/settings/config.h"', "only public and standard headers"),
        ("core/include/poseidon/a.h", "<mpi.h>", "only public and standard headers"),
    ],
)
def test_wrong_include_is_named(tmp_path, source, include, rule):
    result = check(tmp_path, {source: ["<vector>", include]})
    assert result.returncode == 1
    assert result.stderr.startswith(f"{source}:2: {include[1:-1]}: ")
    assert rule in result.stderr


@pytest.mark.parametrize(
    ("changes", "found"),
    [
        ({"runtime/job/schemes.cc": []}, "none does"),
        ({"runtime/job/schemes.cc": ['"ps/ps.h"', '"sfb/sfb.h"']}, "runtime/job/schemes.cc includes ps, sfb"),
        ({"runtime/a.cc": ['"ps/ps.h"']}, "runtime/a.cc includes ps;"),
        ({"runtime/a.cc": SOUND_TREE["runtime/job/schemes.cc"]}, "runtime/a.cc includes allreduce, ps, sfb;"),
    ],
)
def test_one_file_names_the_schemes(tmp_path, changes, found):
    result = check(tmp_path, changes)
    assert result.returncode == 1
    assert found in result.stderr
