"""Whole steps of psd_worker's `mlp` under each scheme."""

import contextlib
import json
import random
import struct
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from bench.jobs import Job
from bench.lab import Lab, make_lab
from bench.options import LINKS, Options
from bench.table import Row

SCHEMES = ("auto", "sfb", "allreduce", "ps")


def write_images(folder: Path) -> None:
    """Random images of Fashion-MNIST's size. A step costs the same, and a run starts and ends seconds sooner."""
    generator = random.Random(0)
    for part, count in (("train", 16384), ("t10k", 2)):
        images = struct.pack(">4I", 0x803, count, 28, 28) + generator.randbytes(count * 28 * 28)
        labels = struct.pack(">2I", 0x801, count) + bytes(generator.choices(range(10), k=count))
        (folder / f"{part}-images-idx3-ubyte").write_bytes(images)
        (folder / f"{part}-labels-idx1-ubyte").write_bytes(labels)


def train(job: Job, batch: int, steps: int) -> dict[str, Any]:
    """psd_worker's report, and on a lab, what the second host's interface sent. It sends no weights at the start."""
    before_bytes = job.lab.sent_bytes(1) if job.lab else 0
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "report.json")
        write_images(Path(folder))
        flags = ["--model", "mlp", "--data", folder, "--lr", 0.001, "--batch", batch, "--max_steps", steps]
        list(job.run("psd_worker", *flags, "--report", path))
        report: dict[str, Any] = json.loads(path.read_text())
    if len(set(report["checksums"])) != 1:
        raise RuntimeError(f"the replicas differ under {job.scheme}")
    return report | {"counted_bytes": job.lab.sent_bytes(1) - before_bytes if job.lab else None}


def compare(lab: Lab | None, link: str, batch: int, steps: int, rounds: int) -> Iterator[Row]:
    """Every job has two workers and two servers, and the schemes take turns."""
    jobs = {scheme: Job(2, lab, scheme, with_servers=True) for scheme in SCHEMES}
    start_bytes = train(jobs["auto"], batch, 0)["counted_bytes"] if lab else 0
    runs = [{scheme: train(job, batch, steps) for scheme, job in jobs.items()} for _ in range(rounds)]
    # Whatever else uses the machine's caches and memory can only slow a run, so the best run says most.
    step_ms = {scheme: min(run[scheme]["median_step_ms"] for run in runs) for scheme in SCHEMES}
    for scheme in SCHEMES:
        report = next(run[scheme] for run in runs if run[scheme]["median_step_ms"] == step_ms[scheme])
        counted_bytes = (report["counted_bytes"] - start_bytes) / steps if lab else None
        yield {
            "link": link,
            "batch": batch,
            "scheme": scheme,
            "step ms": step_ms[scheme],
            "worst run": max(run[scheme]["median_step_ms"] for run in runs),
            "/ best forced": step_ms[scheme] / min(step_ms[forced] for forced in SCHEMES[1:]),
            "allreduce / this": step_ms["allreduce"] / step_ms[scheme],
            "reported MB": sum(layer["bytes_sent"] for layer in report["layers"]) / steps / 1e6,
            "counted MB": counted_bytes and counted_bytes / 1e6,
            "weights by": " ".join(layer["scheme"] for layer in report["layers"] if layer["name"].endswith("weight")),
        }


def schemes(options: Options) -> Iterator[Row]:
    """A step of psd_worker's mlp under each scheme, on two workers of one thread each."""
    # The batch, the steps of a run, and the runs of a scheme.
    sizes = [(16, 1, 1)] if options.quick else [(16, 10, 5), (64, 10, 5), (1024, 6, 3)]
    for link in options.links or ["1gbit", "shared"]:
        with make_lab(2) if LINKS[link] else contextlib.nullcontext() as lab:
            if lab and (rate := LINKS[link]):
                lab.links.set_rate(rate)
            for size in sizes:
                yield from compare(lab, link, *size)
