"""--ship, over real sshd. node1 has a disk of its own, and node2 shares the launcher's."""

import contextlib
import os
import stat

import pytest

from bench.lab import make_lab
from launcher.site import Site, wait_until

ODD_NAMES = ["-C", " it's $(a) *", "a\nb\\n", os.fsdecode(b"\xff"), "long/" * 30 + "name"]

pytestmark = pytest.mark.xdist_group("ship")


@pytest.fixture(scope="module")
def lab(root):
    with make_lab(3, ["KexAlgorithms curve25519-sha256"]) as lab:
        yield lab


@pytest.fixture
def site(lab, programs, cleanup):
    site = Site(programs, cleanup, lab)
    lab.run(1, "mount", "-t", "tmpfs", "-o", "mode=755", "tmpfs", site.folder.parent)
    site.folder = site.folder / "it's a $folder"
    site.folder.mkdir()
    site.copy = lab.path(1, site.folder)
    return site


def write(folder, files):
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)


def files_in(folder):
    names = [path.relative_to(folder) for path in folder.rglob("*") if not path.is_dir()]
    return {str(name) for name in names if not str(name).startswith((".poseidon_ship/", "poseidon_log_"))}


def test_a_folder_is_shipped_and_then_only_what_changes(site):
    project = {"nets/old.py": "", "result": "none", ".gitignore": "*.bin\n"} | dict.fromkeys(ODD_NAMES, "odd")
    write(site.folder, project | {"data.bin": ""})
    (site.folder / "result").chmod(0o600)
    (site.folder / "link").symlink_to("result")
    job = [*site.config([0, 1, "node1", 2]), "--ship", site.script("run", "cat link; :")]
    assert "ship: 10.77.0.11, node1: sent 11 files (" in site.run(*job).stderr
    assert [log.read_text() for log in site.copy.glob("poseidon_log_*/worker1.log")] == ["none"]
    assert files_in(site.copy) == {*project, "link", "run", "config.json"}
    assert (site.copy / "link").is_symlink()
    assert stat.S_IMODE((site.copy / "result").stat().st_mode) == 0o600
    assert not list(site.folder.glob(".poseidon_ship*"))

    job = ["--worker_nodes", "node1", "--", "./run"]
    assert "ship: no file was sent" in site.run(*job, env={"POSEIDON_SHIP": "true"}).stderr

    write(site.copy, {"result": "the host's", "mine.py": "the host's", "checkpoint": "the host's"})
    write(site.folder, {"mine.py": "", "-C": "new"})
    (site.folder / "nets/old.py").unlink()
    refused = site.start("--ship", *job)
    assert refused.status == 2
    assert "node1: --ship would overwrite or remove" in refused.last_line
    assert "changed since: mine.py, result. " in refused.last_line
    assert (site.copy / "-C").read_text() == "odd"
    assert (site.copy / "nets/old.py").exists()

    write(site.folder, {".gitignore": "*.bin\nresult\nmine.py\n"})
    assert "ship: node1: sent 2 files (24 bytes), removed 1 file\n" in site.run("--ship", *job).stderr
    assert (site.copy / "-C").read_text() == "new"
    assert not (site.copy / "nets/old.py").exists()
    assert {(site.copy / name).read_text() for name in ("result", "mine.py", "checkpoint")} == {"the host's"}


def test_an_interrupted_copy_leaves_no_half_file_and_a_restart_mends_a_host(site):
    weights = os.urandom(4 << 20)
    (site.folder / "weights").write_bytes(weights)
    # The first attempt loses a file, and writes over another.
    site.script("run", "((TORCHELASTIC_RESTART_COUNT)) || { rm weights; echo mine > result; exit 1; }")
    write(site.folder, {"result": ""})
    job = ["--worker_nodes", "node1", "--ship", "--max_restarts", 1, "--", "./run"]

    def drafts():
        with contextlib.suppress(OSError):
            return list(site.copy.glob(".poseidon_ship/.partial-*/weights"))

    site.lab.run(
        0, "tc", "qdisc", "add", "dev", "eth0", "root", "tbf", "rate", "100kbit", "burst", "256kb", "limit", "1mb"
    )
    cut = site.start(*job)
    wait_until(drafts, cut.__repr__)
    cut.launcher.kill()
    site.lab.run(0, "tc", "qdisc", "delete", "dev", "eth0", "root")
    cut.assert_nothing_survives()
    assert files_in(site.copy) == set()

    said = site.run(*job).stderr
    assert "node1: sent 3 files" in said
    assert "node1: sent 1 file (4 MiB), kept the host's own result\n" in said
    assert (site.copy / "weights").read_bytes() == weights
    assert (site.copy / "result").read_text() == "mine\n"
    assert not drafts()


def test_a_path_that_the_account_cannot_make_and_a_folder_that_is_too_large(site):
    refusal = site.refusal(*site.config([1], username="ubuntu", ship=True), "--", "true")
    assert "10.77.0.11: its account may not make " in refusal
    with (site.folder / "data").open("w") as data:
        data.truncate(1 << 40)
    assert "over the limit of 500 MiB. The largest files are data (1 TiB)" in site.refusal(
        *site.config([1], ship=True), "--", "true"
    )
    assert not site.copy.parent.exists()
    assert "not for tasks" in site.refusal("--ship", "--tasks", 2, "--task_index", 0, "--meet", "here", "--", "true")
    assert "no file was sent" in site.run(*site.config([2], ship=True), "--", "true").stderr
