"""Hosts that are far apart: long links that lose packets, and two sites with a slow link between them."""

import contextlib
import itertools
import statistics
from collections.abc import Iterator, Sequence

from bench.jobs import BIN, GIGABIT, MIB, Job
from bench.lab import make_lab
from bench.links import Link
from bench.options import LINKS, MODELS, Options
from bench.race import Result, check_bytes, check_losses
from bench.sites import BenchError, Site, on_lab
from bench.table import Row


@contextlib.contextmanager
def _far_hosts(link: Link, count: int) -> Iterator[Site]:
    with make_lab(count) as lab:
        lab.links.lengthen(link, BIN / "bench_relay")
        yield on_lab(lab, link.bits_per_s)


def _beside_ddp(site: Site, models: Sequence[str], budget_s: float) -> Iterator[Row]:
    results = [Result(**line) for line in site.run("python", "-m", "bench.workers.links_job", budget_s, *models)]
    for model, ddp, ours in zip(models, results[::2], results[1::2], strict=True):
        check_losses([ddp, ours], 1e-4)
        for result in (ddp, ours):
            check_bytes(result, site.hosts)
        yield {
            "model": model,
            "steps": len(ours.ms),
            "DDP ms": ddp.median_ms,
            "DDP ±%": ddp.spread if len(ddp.ms) > 1 else None,
            "Poseidon ms": ours.median_ms,
            "Poseidon ±%": ours.spread if len(ours.ms) > 1 else None,
            "times as fast": ddp.median_ms / ours.median_ms,
            "note": site.note,
        }


def long_links(options: Options) -> Iterator[Row]:
    """A step of Poseidon and of DDP, in turns, with delay and loss between the hosts."""
    rates = [LINKS[name] for name in options.links or ["1gbit", "100mbit"]]
    if None in rates:
        raise BenchError("shared memory has no delay; choose other --links for long_links")
    models = options.models or (["tiny"] if options.quick else [*MODELS, "lm"])
    round_trips_ms = options.round_trips or ([20] if options.quick else [2, 20, 80])
    for rate, round_trip_ms, loss in itertools.product(filter(None, rates), round_trips_ms, [0, 0.1]):
        if (options.quick and not loss) or (loss and not round_trip_ms):
            continue
        with _far_hosts(Link(rate, round_trip_ms, loss), options.hosts) as site:
            for row in _beside_ddp(site, models, budget_s=0 if options.quick else 5):
                yield {"link": site.name, "round trip ms": round_trip_ms, "loss %": loss, **row}


def stream(options: Options) -> Iterator[Row]:
    """An allreduce between two hosts at 1 Gbit/s, beside one TCP stream that carries as much in one direction."""
    size_bytes, repeats = (MIB, 2) if options.quick else (64 * MIB, 5)
    for round_trip_ms in options.round_trips or [20]:
        with _far_hosts(Link(GIGABIT, round_trip_ms), 2) as site:
            (tcp,) = site.run("python", "-m", "bench.workers.stream_job", size_bytes, 1 + repeats, servers=False)
            ms = {
                method: statistics.median(
                    site.run(BIN / "bench_exchange", method, repeats, size_bytes, servers=False)[0]["ms"]
                )
                for method in ("mpi", "session", "gradient")
            }
        tcp_ms = statistics.median(tcp["ms"][1:])
        yield {
            "round trip ms": round_trip_ms,
            "MiB": size_bytes // MIB,
            "TCP stream ms": tcp_ms,
            "MPI_Allreduce ms": ms["mpi"],
            "allreduce ms": ms["session"],
            "gradient ms": ms["gradient"],
            "allreduce, % of the stream": 100 * tcp_ms / ms["session"],
        }


def two_sites(options: Options) -> Iterator[Row]:
    """Two sites of two hosts, with 1 Gbit/s inside and 100 Mbit/s between them. The busier direction counts."""
    size_bytes, repeats = (MIB, 2) if options.quick else (8 * MIB, 3)
    for far_hosts in [(1, 3)] if options.quick else [(2, 3), (1, 3), (1, 2)]:
        with make_lab(4) as lab:
            lab.links.set_rate(GIGABIT)
            lab.links.split(far_hosts, GIGABIT / 10)
            row = {"hosts' sites": "".join("AB"[host in far_hosts] for host in range(4))}
            crossings = {}
            for name, method in (("MPI_Allreduce", "mpi"), ("Poseidon", "gradient")):
                job = Job(4, lab, with_servers=method == "gradient")
                marks = job.run("bench_exchange", method, repeats, size_bytes)
                before, after = (lab.links.bytes_between_sites() for _ in marks)
                sent_bytes = max(end - start for start, end in zip(before, after, strict=True))
                crossings[f"{name} crossings"] = sent_bytes / repeats / size_bytes
            (step,) = _beside_ddp(on_lab(lab, GIGABIT), ["tiny" if options.quick else "lm"], budget_s=5)
        yield {**row, **crossings, **step}
