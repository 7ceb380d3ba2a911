"""The runtime's own memory and time, and how they grow."""

import os
import statistics
from collections.abc import Iterator

from bench.jobs import MIB, Job
from bench.options import Options
from bench.sites import CROWDED, BenchError
from bench.table import Row


def memory(options: Options) -> Iterator[Row]:
    """What a session adds to a worker at its peak, and its growth after the first tenth of the steps."""
    cases = [(4096, 64, 1, 20), (4096, 64, 32, 20), (4096, 1024, 1, 4), (256, 16, 1, 10_000)]
    for width, rows, threads, steps in [(256, 16, 1, 20)] if options.quick else cases:
        for scheme in ("auto", "ps", "allreduce", "sfb"):
            job = Job(2, scheme=scheme, with_servers=True, threads=threads)
            (result,) = job.run("bench_memory", width, rows, steps)
            yield {
                "model": f"784-{width}-{width}-10",
                "rows": rows,
                "threads": threads,
                "steps": steps,
                "scheme": scheme,
                "gradients MiB": result["gradient_bytes"] / MIB,
                "peak MiB": result["peak_bytes"] / MIB,
                "growth KiB": result["growth_bytes"] // 1024,
            }


def _exchange_only(workers: int, scheme: str, tensors: int, side: int, steps: int) -> dict[str, float]:
    (result,) = Job(workers, scheme=scheme, with_servers=True).run("bench_scaling", tensors, side, steps)
    if result["wrong_rows"]:
        raise BenchError(f"{result['wrong_rows']} rows of the means are wrong, on {workers} workers under {scheme}")
    return {"step ms": statistics.median(result["ms"]), "plan ms": result["plan_ms"], "MiB": result["peak_bytes"] / MIB}


def scaling(options: Options) -> Iterator[Row]:
    """Exchanges with no computing, through shared memory, with as many servers as workers. Every mean is checked."""
    turns, steps = (1, 2) if options.quick else (5, 20)
    # The workers, and each size's tensors and their side.
    cases = [(2, [(200, 32), (2000, 32)]), (2, [(20, 512), (20, 1619)]), (16, [(20, 200)])]
    for workers, sizes in [(16, [(3, 200)])] if options.quick else cases:
        for scheme in ("ps", "allreduce", "sfb"):
            runs = [
                [_exchange_only(workers, scheme, *size, steps) for size in sizes]
                for _ in range(turns if workers == 2 else 1)
            ]
            figures = [
                {key: statistics.median(run[place][key] for run in runs) for key in runs[0][0]}
                for place in range(len(sizes))
            ]
            for (tensors, side), own in zip(sizes, figures, strict=True):
                growth = {
                    f"{key.removesuffix(' ms')} growth": None if own is figures[0] else own[key] / figures[0][key]
                    for key in own
                }
                yield {
                    "scheme": scheme,
                    "tensors": tensors,
                    "MB": tensors * side * side * 4 / 1e6,
                    "workers": workers,
                    **own,
                    **growth,
                    "note": CROWDED if workers > len(os.sched_getaffinity(0)) else None,
                }


def ranks(options: Options) -> Iterator[Row]:
    """What the busiest worker sends beside its values, in a step of five buckets and a barrier. All share one host."""
    steps = 20
    for workers in [8] if options.quick else [8, 32]:
        (result,) = Job(workers, scheme="allreduce").run("bench_scaling", 5, 1024, steps)
        if result["wrong_rows"]:
            raise BenchError(f"{result['wrong_rows']} rows of the means are wrong, on {workers} workers")
        yield {"workers": workers, "control messages a step": result["control_messages"] / steps}
