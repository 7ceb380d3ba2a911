"""Runs `workers/torch_job.py`, and refuses figures whose losses differ or whose bytes did not cross the link."""

import math
import os
import statistics
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from bench.options import Options
from bench.sites import BenchError, Site
from bench.table import spread


@dataclass(frozen=True)
class Result:
    """The bytes are a step's: by the chief's interface, by Poseidon's own count, and of the dense gradients."""

    engine: str
    ms: list[float]
    loss: float
    counted_bytes: float
    planned_bytes: float
    dense_bytes: float
    peak_mib: float

    @property
    def median_ms(self) -> float:
        return statistics.median(self.ms)

    @property
    def spread(self) -> float:
        return spread(self.ms)


def check_bytes(result: Result, hosts: Sequence[str]) -> None:
    """`hosts` are the workers'. Those that share the chief's may pool what they send."""
    if result.engine == "alone":
        return
    is_ours = result.engine.startswith("poseidon")
    needed_bytes = result.planned_bytes if is_ours else 2 * result.dense_bytes * (len(hosts) - 1) / len(hosts)
    needed_bytes /= hosts.count(hosts[0])
    if result.counted_bytes < 0.9 * needed_bytes:
        raise BenchError(
            f"{result.engine} has to send {needed_bytes:.0f} bytes a step, but the chief's interface counted "
            f"{result.counted_bytes:.0f}, so the traffic has bypassed the link"
        )


def check_losses(results: Sequence[Result], tolerance: float) -> None:
    losses = {result.engine: result.loss for result in results if result.engine != "alone"}
    first = next(iter(losses.values()))
    if not all(math.isclose(loss, first, rel_tol=tolerance, abs_tol=tolerance) for loss in losses.values()):
        raise BenchError(f"the engines end with different losses: {losses}")


class Race:
    """One model on one site. Every engine takes the same steps, so all that exchange must end with one loss."""

    def __init__(self, options: Options, site: Site, model: str, turns: int | None = None) -> None:
        self._all: list[Result] = []
        self._site = site
        self._tolerance = 1e-4 if options.device == "cpu" else 1e-3
        if model.startswith(("resnet50", "gpt2")):
            self._tolerance = 3e-2  # They train in bfloat16, with kernels that add in any order.
        is_slow = site.bits_per_s is not None and site.bits_per_s < 5e8
        # The steps to warm up, the turns, and the steps of a turn. DDP arranges its buckets in its second step.
        warmup, usual_turns, steps = (2, 2, 1) if options.quick else (2, 3, 1) if is_slow else (3, 7, 2)
        if options.device == "cuda" and not (options.quick or is_slow):
            usual_turns, steps = 5, 4
        self._job = ["-m", "bench.workers.torch_job", model, options.device, warmup, turns or usual_turns, steps]
        self._flags = ["--keep_memory"] * options.keep_memory

    def run(self, *engines: str, scheme: str | None = None, runs_ahead: bool = False) -> list[Result]:
        servers = any(engine.startswith("poseidon") for engine in engines)
        flags = [*self._flags, *["--run_ahead"] * runs_ahead]
        settings = ["--scheme", scheme] if scheme else []
        lines = self._site.run("python", *self._job, *engines, *flags, servers=servers, settings=settings)
        return [self._checked(Result(**line)) for line in lines]

    def run_horovod(self, horovodrun: Path) -> Result:
        """It has a Python of its own, and so a job of its own."""
        hosts = ",".join(f"{host}:{count}" for host, count in Counter(self._site.hosts).items())
        launch = [horovodrun, "--mpi", "-np", len(self._site.hosts), "-H", hosts]
        # Without these, MPICH takes test hosts for one machine.
        apart = {"MPIR_CVAR_NOLOCAL": "1", "UCX_TLS": "tcp,self", "FI_PROVIDER": "tcp"} if self._site.enter else {}
        argv = [*launch, horovodrun.with_name("python"), *self._job, "horovod", *self._flags]
        (line,) = self._site.start(argv, PATH=f"{horovodrun.parent}:{os.environ['PATH']}", **apart)
        return self._checked(Result(**line))

    def _checked(self, result: Result) -> Result:
        if self._site.crosses_link:
            check_bytes(result, self._site.hosts)
        self._all.append(result)
        if result.engine != "alone":
            check_losses(self._all, self._tolerance)
        return result
