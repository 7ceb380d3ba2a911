"""The checks of includes, imports and folders pass a sound tree, and fail for each rule that is broken."""

import subprocess
import sys
from pathlib import Path

import pytest

CHECKS = Path(__file__).resolve().parents[3] / ".ci"

SOUND_TREE = {
    "core/include/poseidon/error.h": ["<stdexcept>"],
    "core/settings/config.h": ["<poseidon/error.h>", "<fmt/format.h>"],
    "ps/ps.h": ['"core/settings/config.h"'],
    "server/main.cc": ["<poseidon/poseidon.h>"],
    "allreduce/allreduce.h": ['"core/settings/config.h"'],
    "sfb/sfb.h": ['"core/settings/config.h"'],
    "runtime/include/poseidon/poseidon.h": ["<poseidon/error.h>"],
    "runtime/progress/engine.h": ['"core/settings/config.h"'],
    "worker/network/layer.h": ["<poseidon/poseidon.h>"],
    "worker/main.cc": ['"worker/network/layer.h"', '"network/layer.h"'],
    "runtime/sync/bucket.h": ['"runtime/progress/engine.h"'],
    "runtime/step/step.h": ['"runtime/sync/bucket.h"'],
    "runtime/session_state.h": ['"runtime/step/step.h"'],
    "launcher/job/job.h": ['"core/settings/config.h"'],
    "tests/anywhere/a.cc": ['"launcher/job/job.h"'],
    "bench/programs/sum.cc": ['"runtime/progress/engine.h"', '"core/settings/config.h"'],
}


def run(name, root, files):
    for path, text in files.items():
        (root / path).parent.mkdir(parents=True, exist_ok=True)
        (root / path).write_text(text)
    return subprocess.run([sys.executable, CHECKS / name, root], capture_output=True, text=True, timeout=60)


def check(root, changes):
    files = {path: "".join(f"#include {name}\n" for name in names) for path, names in (SOUND_TREE | changes).items()}
    return run("check_includes.py", root, files)


def test_sound_tree_passes(tmp_path):
    result = check(tmp_path, {})
    assert (result.returncode, result.stderr) == (0, "")


@pytest.mark.parametrize(
    ("source", "include", "rule"),
    [
        ("core/base/a.cc", '"runtime/progress/engine.h"', "core/ may not include runtime/"),
        ("core/base/a.cc", "<poseidon/poseidon.h>", "core/ may not include runtime/"),
        ("core/base/a.cc", '"core/settings/config.h"', "core/base/ may not include core/settings/"),
        ("runtime/sync/a.cc", '"runtime/step/step.h"', "runtime/sync/ may not include runtime/step/"),
        ("runtime/step/a.cc", '"runtime/session_state.h"', "runtime/step/ may not include runtime/"),
        ("launcher/os/a.cc", '"../job/job.h"', "launcher/os/ may not include launcher/job/"),
        ("worker/data/a.cc", '"worker/network/layer.h"', "worker/data/ may not include worker/network/"),
        ("ps/a.cc", "<poseidon/poseidon.h>", "ps/ may not include runtime/"),
        ("sfb/a.cc", '"allreduce/allreduce.h"', "sfb/ may not include allreduce/"),
        ("sfb/a.cc", '"../ps/ps.h"', "sfb/ may not include ps/"),
        ("runtime/plan/a.cc", '"sfb/sfb.h"', "runtime/ may not include sfb/"),
        ("runtime/a.cc", '"ps/ps.h"', "runtime/ may not include ps/"),
        ("runtime/a.cc", '"worker/network/layer.h"', "runtime/ may not include worker/"),
        ("launcher/a.cc", '"runtime/progress/engine.h"', "launcher/ may not include runtime/"),
        ("worker/a.cc", "<core/settings/config.h>", "worker/ must use the public API"),
        ("examples/cpp/a.cc", '"runtime/progress/engine.h"', "examples/ must use the public API"),
        ("server/main.cc", '"ps/ps.h"', "server/ must use the public API"),
        ("core/include/poseidon/a.h", '"core/settings/config.h"', "only public and standard headers"),
        ("core/include/poseidon/a.h", "<mpi.h>", "only public and standard headers"),
    ],
)
def test_wrong_include_is_named(tmp_path, source, include, rule):
    result = check(tmp_path, {source: ["<vector>", include]})
    assert result.returncode == 1
    assert result.stderr.startswith(f"{source}:2: {include[1:-1]}: ")
    assert rule in result.stderr


@pytest.mark.parametrize("folder", ["core", "runtime/new", "gossip"])
def test_a_folder_without_a_layer_is_named(tmp_path, folder):
    result = check(tmp_path, {f"{folder}/a.cc": []})
    assert result.returncode == 1
    assert result.stderr.startswith(f"{folder}/ has no layer")


SOUND_PACKAGE = {
    "__init__.py": "from poseidon._top import init",
    "_top.py": "import os\nfrom poseidon import _low, _native",
    "_low.py": "",
    "torch/__init__.py": "from ._model import Model",
    "torch/_model.py": "import torch\nfrom poseidon import init",
}


def check_imports(root, changes):
    files = {f"python/poseidon/{path}": text for path, text in (SOUND_PACKAGE | changes).items()}
    return run("check_imports.py", root, files)


def test_sound_package_passes(tmp_path):
    result = check_imports(tmp_path, {})
    assert (result.returncode, result.stderr) == (0, "")


@pytest.mark.parametrize(
    "code",
    [
        "import poseidon._top",
        "from poseidon import _top",
        "from poseidon import init",
        "from ._top import init",
        "def late():\n    from poseidon.torch import Model",
        "if TYPE_CHECKING:\n    from poseidon._top import init",
        "importlib.import_module('poseidon.torch._model')",
    ],
)
def test_an_import_cycle_is_named(tmp_path, code):
    result = check_imports(tmp_path, {"_low.py": code})
    assert result.returncode == 1
    assert "poseidon._top -> poseidon._low" in result.stderr


def test_a_folder_may_hold_25_source_files(tmp_path):
    files = {f"core/base/{number}{suffix}": "" for number in range(5) for suffix in (".h", ".cc", ".cu", ".py", ".pyi")}
    assert run("check_folders.py", tmp_path, files | {"core/base/notes.md": "", "core/a.h": ""}).returncode == 0
    result = run("check_folders.py", tmp_path, {"core/base/more.h": ""})
    assert result.returncode == 1
    assert result.stderr.startswith("core/base/ holds 26 source files")
