"""Whole training steps of PyTorch models."""

from collections.abc import Iterator

from bench.options import GPU_MODELS, MODELS, SPARSE_MODELS, USUAL_LINKS, Options
from bench.prediction import predict_step_ms
from bench.race import Race
from bench.sites import Site, lone_worker, sites
from bench.table import Row


def _models(options: Options, default: list[str]) -> list[str]:
    return list(options.models or (["tiny"] if options.quick else default))


def _all_models(options: Options) -> list[str]:
    return _models(options, GPU_MODELS if options.device == "cuda" else MODELS + SPARSE_MODELS)


def _compare(options: Options, site: Site, model: str) -> Row:
    is_sparse = model in SPARSE_MODELS
    predicted_ms = None if is_sparse else predict_step_ms(options, site, model)
    race = Race(options, site, model)
    alone, *ddps, ours = race.run("alone", "ddp", "ddp-1mb", "poseidon")
    ddp = min(ddps, key=lambda result: result.median_ms)
    horovod = race.run_horovod(options.horovod) if options.horovod and not is_sparse else None
    return {
        "link": site.name,
        "model": model,
        "workers": len(site.hosts),
        "no exchange ms": alone.median_ms,
        "no exchange ±%": alone.spread,
        "DDP ms": ddp.median_ms,
        "DDP ±%": ddp.spread,
        "Horovod ms": horovod.median_ms if horovod else None,
        "Horovod ±%": horovod.spread if horovod else None,
        "Poseidon ms": ours.median_ms,
        "Poseidon ±%": ours.spread,
        "times DDP's speed": ddp.median_ms / ours.median_ms,
        "% of speed with no exchange": 100 * alone.median_ms / ours.median_ms,
        "DDP MB": ddp.counted_bytes / 1e6 if site.crosses_link else None,
        "Poseidon MB": ours.counted_bytes / 1e6 if site.crosses_link else None,
        "predicted ms": predicted_ms,
        "prediction's error %": predicted_ms and 100 * (predicted_ms / ours.median_ms - 1),
        "note": site.note,
    }


def steps(options: Options) -> Iterator[Row]:
    """A PyTorch step beside DDP at the better of two buckets, Horovod, and no exchange. MB are the chief's."""
    for site in sites(options, ["10gbit"] if options.quick else USUAL_LINKS):
        for model in _all_models(options):
            yield _compare(options, site, model)


def adapter(options: Options) -> Iterator[Row]:
    """What the wrappers add to the step of a lone worker, which does all of its usual work but sends nothing."""
    with lone_worker() as site:
        for model in _models(options, GPU_MODELS[1:]):
            for runs_ahead in (False, True):
                alone, ddp, ours = Race(options, site, model).run("alone", "ddp", "poseidon", runs_ahead=runs_ahead)
                yield {
                    "model": model,
                    "loss is read": "once in 4 steps" if runs_ahead else "in each step",
                    "plain ms": alone.median_ms,
                    "DDP ms": ddp.median_ms,
                    "Poseidon ms": ours.median_ms,
                    "widest ±%": max(result.spread for result in (alone, ddp, ours)),
                    "DDP adds %": 100 * (ddp.median_ms / alone.median_ms - 1),
                    "Poseidon adds %": 100 * (ours.median_ms / alone.median_ms - 1),
                }


def ablation(options: Options) -> Iterator[Row]:
    """A step by parameter servers after backward, then during backward, then with a scheme for each layer."""
    for site in sites(options, ["10gbit"] if options.quick else ["1gbit", "10gbit"]):
        for model in _models(options, ["vgg", "conv"]):
            race = Race(options, site, model, turns=None if options.quick else 4)
            alone, after, during = race.run("alone", "poseidon-after-backward", "poseidon", scheme="ps")
            (hybrid,) = race.run("poseidon", scheme="auto")
            yield {
                "link": site.name,
                "model": model,
                "servers alone ms": after.median_ms,
                "with overlap ms": during.median_ms,
                "with the hybrid ms": hybrid.median_ms,
                "no exchange ms": alone.median_ms,
                "widest ±%": max(result.spread for result in (alone, after, during, hybrid)),
                "note": site.note,
            }


def pytorch_memory(options: Options) -> Iterator[Row]:
    """The chief's peak host memory, with each engine in a job of its own."""
    models = _all_models(options)
    for site in sites(options, ["10gbit"]):
        for model in models:
            race = Race(options, site, model, turns=2)
            (ddp,), (ours,) = race.run("ddp"), race.run("poseidon")
            yield {"link": site.name, "model": model, "DDP MiB": ddp.peak_mib, "Poseidon MiB": ours.peak_mib}
