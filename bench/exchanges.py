"""One tensor's exchange, beside MPI_Allreduce or ncclAllReduce, and the link's limit."""

import contextlib
import math
import os
import statistics
from collections.abc import Iterator
from pathlib import Path

from bench.jobs import BIN, GIGABIT, MIB, Job
from bench.lab import Lab, make_lab
from bench.options import USUAL_LINKS, Options
from bench.sites import CROWDED, BenchError, Site, sites
from bench.table import Row, spread

PEERS = {"mpi": "MPI_Allreduce", "nccl": "ncclAllReduce"}


def cpu_seconds(lab: Lab, host: int) -> float:
    """Of every process on the host."""
    ticks = 0
    for pid in lab.processes(host):
        with contextlib.suppress(FileNotFoundError):
            user, system = Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[11:13]
            ticks += int(user) + int(system)
    return ticks / os.sysconf("SC_CLK_TCK")


def on_link(job: Job, method: str, size_bytes: int, repeats: int, device: str) -> Row:
    assert job.lab is not None
    lab, hosts = job.lab, range(job.workers)
    marks = [
        (line, [lab.sent_bytes(host) for host in hosts], [cpu_seconds(lab, host) for host in hosts])
        for line in job.run("bench_exchange", method, repeats, size_bytes, *["cuda"] * (device == "cuda"))
    ]
    (_, sent_before, cpu_before), (end, sent_after, cpu_after) = marks
    needed_bytes = 2 * size_bytes * (job.workers - 1) / job.workers
    median_ms = statistics.median(end["ms"])
    return {
        "hosts": job.workers,
        "method": PEERS.get(method, job.scheme),
        "median ms": median_ms,
        "slowest ms": max(end["ms"]),
        "% of link's limit": 100 * (needed_bytes * 8 / GIGABIT * 1e3) / median_ms,
        "% of a core, busiest host": max(cpu_after[k] - cpu_before[k] for k in hosts) / sum(end["ms"]) * 1e5,
        "counted / needed bytes": statistics.mean(sent_after[k] - sent_before[k] for k in hosts)
        / repeats
        / needed_bytes,
        "note": CROWDED if job.workers > len(os.sched_getaffinity(0)) else None,
    }


def link(options: Options) -> Iterator[Row]:
    """The mean of 64 MiB at 1 Gbit/s. With ps, every host has a worker and a server."""
    size_bytes, repeats = (4 * MIB, 2) if options.quick else (64 * MIB, 9)
    device = options.device
    with make_lab(4) as lab:
        lab.links.set_rate(GIGABIT)
        for hosts in (2, 4):
            yield on_link(Job(hosts, lab), "nccl" if device == "cuda" else "mpi", size_bytes, repeats, device)
            yield on_link(Job(hosts, lab, "allreduce"), "gradient", size_bytes, repeats, device)
            yield on_link(Job(hosts, lab, "ps", with_servers=True), "gradient", size_bytes, repeats, device)


def between_gpus(size_bytes: int, turns: int) -> Row:
    repeats = 20 if size_bytes <= 4 * MIB else 3
    lines = list(Job(2, scheme="allreduce").run("bench_exchange", "both", repeats, size_bytes, turns, "cuda"))
    times = ([ms for line in lines if line["method"] == method for ms in line["ms"]] for method in ("nccl", "poseidon"))
    return {"link": "between two GPU workers", **_side_by_side(size_bytes, "ncclAllReduce", *times), "note": None}


def _side_by_side(size_bytes: int, peer: str, theirs_ms: list[float], ours_ms: list[float]) -> Row:
    return {
        "KiB": size_bytes >> 10,
        f"{peer} ms": statistics.median(theirs_ms),
        f"{peer} ±%": spread(theirs_ms),
        "Poseidon ms": statistics.median(ours_ms),
        "Poseidon ±%": spread(ours_ms),
        "times as fast": statistics.median(theirs_ms) / statistics.median(ours_ms),
    }


def _beside_mpi(site: Site, size_bytes: int, quick: bool) -> Row:
    workers = len(site.hosts)
    needed_bytes = 2 * size_bytes * (workers - 1) / workers
    seconds = needed_bytes * 8 / (site.bits_per_s or 1e10)
    turns = 2 if quick or seconds > 1 else 7
    repeats = 2 if quick else min(math.ceil(0.1 / seconds), 100)
    lines = site.run(BIN / "bench_exchange", "both", repeats, size_bytes, turns, servers=False)
    theirs, ours = ([line for line in lines if line["method"] == method] for method in ("mpi", "poseidon"))
    counted_bytes = min(line["counted_bytes"] for line in lines) / repeats
    # Some of MPI's algorithms spread the bytes unevenly, but every host must send what its own values add.
    if site.crosses_link and counted_bytes < 0.9 * size_bytes:
        raise BenchError(
            f"the chief's interface counted {counted_bytes:.0f} of {size_bytes} bytes, so they bypassed the link"
        )
    row = _side_by_side(
        size_bytes, "MPI_Allreduce", *([ms for line in own for ms in line["ms"]] for own in (theirs, ours))
    )
    limit_ms = 1e3 * seconds if site.bits_per_s and site.crosses_link else None
    return {"link": site.name, **row, "limit ms": limit_ms, "note": site.note}


def exchanges(options: Options) -> Iterator[Row]:
    """Poseidon's allreduce and MPI's or NCCL's, in turns. The limit is the link's time for 2(P−1)/P of the bytes."""
    sizes = (
        [MIB]
        if options.quick
        else [4 << 10, 16 << 10, 64 << 10, 256 << 10, MIB, 4 * MIB, 16 * MIB, 64 * MIB, 256 * MIB]
    )
    if options.device == "cuda":
        yield from (between_gpus(size_bytes, turns=1 if options.quick else 3) for size_bytes in sizes)
        return
    for site in sites(options, ["10gbit", "shared"] if options.quick else USUAL_LINKS):
        yield from (_beside_mpi(site, size_bytes, options.quick) for size_bytes in sizes)
