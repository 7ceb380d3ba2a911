"""What compression gains in time, and what it costs in loss."""

import importlib.util
import statistics
from collections.abc import Iterator

from bench.options import Options
from bench.sites import sites
from bench.table import Row

# Each with its engine, and Poseidon's with its `compression`.
CONTENDERS = {
    "DDP": ("ddp", "off"),
    "fp16 hook": ("ddp-fp16", "off"),
    **{f"PowerSGD, rank {rank}": (f"ddp-powersgd-{rank}", "off") for rank in (2, 8, 32)},
    **{f"DiLoCo, outer rate {rate}": (f"diloco-25-{rate}", "off") for rate in (0.4, 0.7)},
    **{f"Poseidon, {setting}": ("poseidon", setting) for setting in ("off", "8", "16", "32", "auto")},
}


def loss(options: Options) -> Iterator[Row]:
    """A small language model, trained for 1,000 steps. The loss is on held-out text; MB are the chief's a step."""
    steps = 8 if options.quick else 1000
    for site in sites(options, ["100mbit"]):
        for name in ("fp16 hook", "Poseidon, 32") if options.quick else CONTENDERS:
            engine, setting = CONTENDERS[name]
            # torchft listens on every interface, so it does not run on this machine itself.
            if engine.startswith("diloco") and not (site.crosses_link and importlib.util.find_spec("torchft")):
                continue
            job = ["python", "-m", "bench.workers.lm_job", engine, steps]
            flags = ["--compression", setting]
            runs = [site.run(*job, seed, servers=False, settings=flags)[0] for seed in range(options.seeds)]
            yield {
                "link": site.name,
                "contender": name,
                "at the end": runs[0]["travelled"] or None,
                "step ms": statistics.mean(run["ms"] for run in runs),
                "MB": statistics.mean(run["bytes"] for run in runs) / 1e6 if site.crosses_link else None,
                "loss": f"{statistics.mean(run['loss'] for run in runs):.4f}",
                "note": site.note,
                "curve": runs[0]["curve"],
            }
