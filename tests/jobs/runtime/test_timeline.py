"""The trace of a job, and the summary with which it ends."""

import collections
import itertools
import json
import re
import socket

import pytest

from launcher.conftest import cleanup, hosts, programs  # noqa: F401

HOST = socket.gethostname()
OLDER = '{"traceEvents": []}'


def slices_by_rank(path):
    """Checks what Perfetto needs: every slice has a named thread, on which it overlaps no other."""
    events = json.loads(path.read_text())["traceEvents"]
    names = {(event["name"], event["tid"]): event["args"].get("name") for event in events if event["ph"] == "M"}
    ranks, threads = collections.defaultdict(list), collections.defaultdict(list)
    for event in (event for event in events if event["ph"] == "X"):
        ranks[names["process_name", event["pid"]]].append(event | {"track": names["thread_name", event["tid"]]})
        threads[event["tid"]].append((event["ts"], event["dur"]))
    for thread in map(sorted, threads.values()):
        assert all(0 <= length <= after - begin + 0.01 for (begin, length), (after, _) in itertools.pairwise(thread))
    return ranks


def of(slices, kind, layer):
    return [each for each in slices if each["cat"] == kind and each["args"].get("layer") == layer]


def summary(stderr):
    return re.search(r"poseidon: summary: (.*)\nposeidon: +(.*)\nposeidon: +(.*)\nposeidon: +(.*)", stderr).groups()


def test_the_trace_has_each_layers_work_on_every_rank(trainer):
    trainer("--max_steps", 4, "--batch", 3, "--scheme", "sfb", "--trace", 'a "trace".json', ranks=4)
    ranks = slices_by_rank(trainer.folder / 'a "trace".json')
    for worker in (0, 1):
        slices = ranks[f"worker {worker} on {HOST}"]
        for kind in ("push", "roll call", "rebuild"):
            assert [each["args"]["step"] for each in of(slices, kind, "5.weight")] == [1, 2, 3, 4], kind
        assert of(slices, "compute", "5.weight")
        assert of(slices, "queued", "5.weight")
        # Three rows of the 300 × 54 weight's two factors, in each step.
        assert sum(each["args"]["sent_bytes"] for each in of(slices, "traffic", "5.weight")) == 4 * 3 * 354 * 4
    assert f'the trace is in {trainer.folder}/a "trace".json' in trainer.output


def test_servers_are_traced_and_clocks_that_differ_are_aligned(mpirun, bin_dir, tmp_path, root):
    program, offset_s = [bin_dir / "scenario", "random_delays"], 100_000
    shifted = ["unshare", "--time", "--fork", "--monotonic", offset_s, *program]
    env = {"POSEIDON_TRACE": tmp_path / "t.json", "POSEIDON_SCHEME": "ps", "POSEIDON_SERVERS": 1}
    result = mpirun(1, *program, ":", "-np", 2, *shifted, env=env)
    assert result.returncode == 0, result.stderr
    ranks = slices_by_rank(tmp_path / "t.json")
    sent = {
        rank.split(" on ")[0]: sum(each["args"]["sent_bytes"] for each in of(slices, "traffic", "fc.weight"))
        for rank, slices in ranks.items()
    }
    all_steps_bytes = 8 * 600 * 600 * 4
    assert sent == {"worker 0": all_steps_bytes, "worker 1": all_steps_bytes, "server 0": 2 * all_steps_bytes}
    assert max(abs(each["ts"]) for slices in ranks.values() for each in slices) < 1e6 * offset_s / 100
    assert summary(result.stderr)[3] == "23.1 MB of traffic a worker, against 11.5 MB with plain allreduce"


def test_the_summary_counts_the_bytes_that_factors_save(mpirun, bin_dir):
    result = mpirun(2, bin_dir / "scenario", "random_delays", env={"POSEIDON_SCHEME": "sfb", "POSEIDON_SERVERS": 0})
    # In each of 8 steps, one row of each factor and the bias: 3 × 600 × 4 bytes.
    assert summary(result.stderr)[3] == "57.6 kB of traffic a worker, against 11.5 MB with plain allreduce: 99.5% saved"


def test_the_summary_names_the_layer_that_fills_a_slow_link(hosts):  # noqa: F811
    site = hosts(2)
    site.lab.links.set_rate(2e7)
    job = site.run(*site.config([0, 1], [0, 1], scheme="ps"), "--", "scenario", "random_delays")
    *_, traffic, savings = summary(job.stderr)
    assert re.match(r'[\d.]+ m?s for traffic: "fc.weight" ', traffic)
    assert savings == "11.5 MB of traffic a worker, as with plain allreduce"


@pytest.mark.parametrize("ranks", [None, 3])
def test_a_trace_that_cannot_be_written_is_refused_before_training(trainer, ranks):
    message = 'cannot write the trace to "no/t.json": No such file or directory'
    assert "epoch" not in trainer.refuses(message, "--trace", "no/t.json", ranks=ranks).stdout


def test_a_job_that_fails_leaves_an_older_trace(mpirun, bin_dir, tmp_path):
    (tmp_path / "t.json").write_text(OLDER)
    result = mpirun(3, bin_dir / "scenario", "throw", env={"POSEIDON_TRACE": tmp_path / "t.json"})
    assert result.returncode != 0
    assert "the disk is on fire" in result.stderr
    assert (tmp_path / "t.json").read_text() == OLDER


def test_a_trace_replaces_only_a_trace(trainer):
    model = (trainer.folder / "model.toml").read_text()
    trainer.refuses("that would replace a file that is not a trace", "--trace", "model.toml")
    assert (trainer.folder / "model.toml").read_text() == model
    _, weights = trainer("--max_steps", 1, "--trace", "weights.safetensors")
    assert "5.weight" in weights
    assert "warning: cannot write the trace" in trainer.output
    (trainer.folder / "t.json").write_text(OLDER)
    (trainer.folder / "link.json").symlink_to("t.json")
    trainer("--max_steps", 1, "--trace", "link.json")
    assert slices_by_rank(trainer.folder / "t.json")
    (trainer.folder / "t.json").unlink()  # The link's target is yet to be made.
    trainer("--max_steps", 1, "--trace", "link.json")
    assert slices_by_rank(trainer.folder / "t.json")
    assert not list(trainer.folder.glob(".partial-*"))
