"""The runtime's own memory."""

from collections.abc import Iterator

from bench.jobs import MIB, Job
from bench.table import Row


def memory(quick: bool) -> Iterator[Row]:
    """What a session adds to a worker at its peak, and its growth after the first tenth of the steps."""
    cases = [(4096, 64, 1, 20), (4096, 64, 32, 20), (4096, 1024, 1, 4), (256, 16, 1, 10_000)]
    for width, rows, threads, steps in [(256, 16, 1, 20)] if quick else cases:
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
