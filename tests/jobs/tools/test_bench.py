"""The benchmarks run, and their traffic crosses the test hosts' links. No speed is asserted."""

import subprocess
import sys
from dataclasses import replace
from types import SimpleNamespace

import pytest
from conftest import ROOT

from bench import jobs, tensorflow_steps
from bench.lab import make_lab
from bench.links import Link
from bench.race import Result, check_bytes, check_losses
from bench.sites import BenchError

needs_root = pytest.mark.usefixtures("root")


def test_a_kernels_rate_counts_the_bytes_that_it_reads(bench):
    (row,) = bench("kernels")
    assert row["kernel"] == "mean/float32/2/32768"
    # The rate is by processor time, which is at most the time by the clock. No core reads a terabyte a second.
    assert 0.9 * 2 * 32768 / row["ms"] / 1e6 < row["GB/s"] < 1000


def test_the_memory_suite_measures_every_scheme(bench):
    rows = bench("memory")
    assert [row["scheme"] for row in rows] == ["auto", "ps", "allreduce", "sfb"]
    for row in rows:
        assert row["gradients MiB"] == 4 * (785 * 256 + 257 * 256 + 257 * 10) / 2**20
        assert 1 < row["peak MiB"] < 200  # Open MPI alone takes more than the first.


def test_sixteen_workers_and_sixteen_servers_give_the_exact_mean(bench):
    """The suite fails if any value is wrong."""
    rows = [(row["scheme"], row["workers"]) for row in bench("scaling")]
    assert rows == [("ps", 16), ("allreduce", 16), ("sfb", 16)]


@needs_root
def test_a_suite_writes_its_table_and_its_plot(bench, tmp_path):
    assert [row["link"] for row in bench("exchanges")] == ["10 Gbit/s", "shared memory"]
    assert "| MPI_Allreduce ms |" in (tmp_path / "exchanges.md").read_text()
    assert ">shared memory" in (tmp_path / "exchanges.svg").read_text()


@needs_root
def test_a_long_link_that_loses_packets_delays_an_allreduce_and_leaves_it_right(bin_dir, monkeypatch):
    """The program fails if any value is wrong."""
    monkeypatch.setattr(jobs, "BIN", bin_dir)
    with make_lab(2) as lab:
        lab.links.lengthen(Link(1e9, round_trip_ms=40, loss_percent=1), bin_dir / "bench_relay")
        _, end = jobs.Job(2, lab).run("bench_exchange", "session", 1, 1 << 20)
        counters = lab.run(0, "nstat", "-asz", "TcpRetransSegs")
    assert end["ms"][0] > 20
    assert int(counters.split()[-2]) > 0


def test_the_prediction_is_labelled(bench, tmp_path):
    assert bench("prediction")[-1]["hosts"] == 1024
    assert "Predicted, not measured" in (tmp_path / "prediction.svg").read_text()


def test_figures_are_refused_if_the_losses_differ_or_the_link_was_bypassed():
    ddp = Result("ddp", [1], loss=1, counted_bytes=1000, planned_bytes=0, dense_bytes=1000, peak_mib=1)
    ours = replace(ddp, engine="poseidon", counted_bytes=50, planned_bytes=50)
    check_losses([ddp, ours, replace(ddp, engine="alone", loss=2)], 1e-4)
    for loss in (1.001, float("nan")):
        with pytest.raises(BenchError, match="different losses"):
            check_losses([ddp, replace(ours, loss=loss)], 1e-4)
    for result in (ddp, ours):
        check_bytes(result, ["a", "b"])
        with pytest.raises(BenchError, match="bypassed the link"):
            check_bytes(replace(result, counted_bytes=result.counted_bytes / 2), ["a", "b"])
    check_bytes(replace(ours, planned_bytes=1500, counted_bytes=1000), ["a", "a", "b", "b"])


def test_tensorflows_figures_are_refused_if_the_losses_differ(monkeypatch):
    site = SimpleNamespace(hosts=[], run=lambda *_, servers: [{"ms": 1, "loss": 1.001 if servers else 1}])
    monkeypatch.setattr(tensorflow_steps, "sites", lambda *_: [site])
    with pytest.raises(BenchError, match="different losses"):
        next(tensorflow_steps.tensorflow(SimpleNamespace(quick=True)))


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["stepz"], "there is no suite 'stepz'"),
        (["--links", "1gbit,2gbit"], "'2gbit' is not one of"),
        (["--gbit", "1"], "goes with --cluster_config"),
    ],
)
def test_a_bad_argument_is_named(arguments, cause):
    result = subprocess.run([sys.executable, "-m", "bench", *arguments], cwd=ROOT, capture_output=True, text=True)
    assert result.returncode != 0
    assert cause in result.stderr.splitlines()[-1]


def test_the_exchange_runs_on_doubles_of_the_gpus(bench, doubles, tmp_path):
    variables = {"LD_PRELOAD": str(doubles), "FAKE_CUDA_LOG": str(tmp_path / "nccl.log")}
    (row,) = bench("exchanges", "--device", "cuda", "--links", "shared", **variables)
    calls = [line.split()[:2] for line in (tmp_path / "nccl.log").read_text().splitlines()]
    assert {rank for rank, call in calls if call == "ncclAllReduce"} == {"0", "1"}
    assert min(row["ncclAllReduce ms"], row["Poseidon ms"]) > 0


@needs_root
def test_an_exchange_sends_the_bytes_that_it_needs_over_the_link(bench):
    rows = [row for row in bench("link") if row["method"] != "MPI_Allreduce"]
    assert [(row["hosts"], row["method"]) for row in rows] == [(2, "allreduce"), (2, "ps"), (4, "allreduce"), (4, "ps")]
    for row in rows:
        assert row["counted / needed bytes"] == pytest.approx(1, abs=0.1)


@needs_root
def test_training_on_two_hosts_sends_what_it_reports(bench):
    rows = {row["scheme"]: row for row in bench("schemes", "--links", "1gbit")}
    for scheme in ("allreduce", "ps"):
        assert rows[scheme]["counted MB"] == pytest.approx(rows[scheme]["reported MB"], rel=0.3)
    assert rows["sfb"]["reported MB"] < rows["allreduce"]["reported MB"] / 50


@needs_root
def test_the_launch_suite_starts_and_ends_jobs(bench):
    rows = {row["what"]: row["s"] for row in bench("launch")}
    assert rows["one step on 4 hosts, by mpirun"] > 0.1  # Four logins take longer.
    assert 0 < rows["a worker is killed"] < 30  # The others are told, and do not wait for the timeout.


@needs_root
@pytest.mark.xdist_group("soak")
def test_a_short_soak_ends_with_the_right_weights(bench):
    counts = {row["what"]: row["count"] for row in bench("soak")}
    assert sum(counts[kind] for kind in ("joins", "leaves", "kills", "freezes", "cuts")) == 10
    assert counts["jobs with the right weights"] == 2
