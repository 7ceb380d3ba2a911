"""What psd_predict says."""

import json
import subprocess
import tempfile
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from bench.options import Options
from bench.sites import PROGRAMS, ROOT, Site
from bench.table import Row


def _predict(profile: Path, hosts: int, gbit: float) -> dict[str, Any]:
    argv = [PROGRAMS / "psd_predict", profile, "--hosts", hosts, "--gbit", gbit, "--json"]
    answer: dict[str, Any] = json.loads(subprocess.check_output(list(map(str, argv))))
    return answer


def predict_step_ms(options: Options, site: Site, model: str) -> float | None:
    """From the trace of one worker that trains alone on this machine, as a user would get it.

    Test hosts share this machine's caches and memory, so each of them has such a worker meanwhile. The slowest
    counts, as it does in a synchronous job: a virtual machine's cores can differ by a third.
    """
    if site.bits_per_s is None or options.device != "cpu" or len(set(site.hosts)) != len(site.hosts):
        return None
    job = [
        PROGRAMS / "python",
        "-m",
        "bench.workers.torch_job",
        model,
        "cpu",
        0,
        1,
        3 if options.quick else 16,
        "poseidon",
    ]
    with tempfile.TemporaryDirectory() as folder, ThreadPoolExecutor(len(site.hosts)) as pool:
        traces = [Path(folder, f"{host}.json") for host in (site.hosts if site.enter else site.hosts[:1])]
        list(pool.map(lambda trace: site.start(job, POSEIDON_TRACE=str(trace)), traces))
        answers = [_predict(trace, len(site.hosts), site.bits_per_s / 1e9) for trace in traces]
    return max(float(answer["predicted_step_ms"]) for answer in answers)


def prediction(options: Options) -> Iterator[Row]:
    """Predicted, not measured: VGG19-22K at 10 Gbit/s, with the compute times that examples/vgg19_22k.json assumes."""
    for point in _predict(ROOT / "examples" / "vgg19_22k.json", 16, 10)["curve"]:
        yield {
            "hosts": point["hosts"],
            "predicted step ms": point["predicted_step_ms"],
            "predicted speed-up": point["speedup"],
            "by allreduce alone": point["allreduce_speedup"],
        }
