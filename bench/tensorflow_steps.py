"""Poseidon's TensorFlow adapter beside what TensorFlow has itself."""

import math
import statistics
from collections.abc import Iterator

from bench.options import Options
from bench.sites import BenchError, sites
from bench.table import Row


def tensorflow(options: Options) -> Iterator[Row]:
    """A step beside MultiWorkerMirroredStrategy at the better of two pack sizes. The engines' jobs take turns."""
    peers, turns, steps, width = (
        (["mirrored"], 1, 1, 64) if options.quick else (["mirrored", "mirrored-1mb"], 3, 10, 4096)
    )
    for site in sites(options, ["1gbit"]):
        runs: dict[str, list[dict[str, float]]] = {engine: [] for engine in ("poseidon", *peers)}
        for engine in [*runs] * turns:
            job = ["python", "-m", "bench.workers.tensorflow_job", engine, steps, width, ",".join(site.hosts)]
            runs[engine] += site.run(*job, servers=engine == "poseidon")
        losses = {engine: figures[0]["loss"] for engine, figures in runs.items()}
        if not math.isclose(min(losses.values()), max(losses.values()), rel_tol=1e-4):
            raise BenchError(f"the engines end with different losses: {losses}")
        ours, *theirs = (statistics.median(run["ms"] for run in figures) for figures in runs.values())
        yield {
            "link": site.name,
            "model": f"784-{width}-{width}-10",
            "mirrored ms": min(theirs),
            "Poseidon ms": ours,
            "times as fast": min(theirs) / ours,
            "note": site.note,
        }
