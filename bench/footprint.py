"""The runtime's own memory."""

from collections.abc import Iterator

from bench.jobs import MIB, Job
from bench.table import Row


def memory(quick: bool) -> Iterator[Row]:
    """What a session adds to a worker at its peak, and its growth after the first tenth of the steps."""
    for width, rows, steps in [(256, 16, 20)] if quick else [(4096, 64, 20), (4096, 1024, 4), (256, 16, 10_000)]:
        for scheme in ("auto", "ps", "allreduce", "sfb"):
            (result,) = Job(2, scheme=scheme, with_servers=True).run("bench_memory", width, rows, steps)
            yield {
                "model": f"784-{width}-{width}-10",
                "rows": rows,
                "steps": steps,
                "scheme": scheme,
                "gradients MiB": result["gradient_bytes"] / MIB,
                "peak MiB": result["peak_bytes"] / MIB,
                "growth KiB": result["growth_bytes"] // 1024,
            }
