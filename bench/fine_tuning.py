"""A real language model under Hugging Face's Trainer, with the script unchanged."""

from collections.abc import Iterator

from bench.options import Options
from bench.race import Result, check_bytes, check_losses
from bench.sites import Site, sites
from bench.table import Row

MODEL = "distilbert/distilgpt2"


def _run(options: Options, site: Site, engine: str, model: str, tokens: int) -> Result:
    steps = 1 if options.quick else 8 if tokens < 1000 else 3
    job = [
        "python",
        "-m",
        "bench.workers.tuning_job",
        engine,
        model,
        tokens,
        steps,
        *["--keep_memory"] * options.keep_memory,
    ]
    (line,) = site.run(*job, servers=False, settings=["--replace_ddp"] * (engine == "poseidon"))
    result = Result(**line)
    if site.crosses_link:
        check_bytes(result, site.hosts)
    return result


def fine_tuning(options: Options) -> Iterator[Row]:
    """A step of distilgpt2 under Trainer: with DDP, with --replace_ddp, and with no exchange. MB are the chief's."""
    import huggingface_hub

    # The test hosts cannot reach the hub.
    files = ["config.json", "model.safetensors", "tokenizer*.json", "vocab.json", "merges.txt"]
    model = huggingface_hub.snapshot_download(MODEL, allow_patterns=files)
    for site in sites(options, ["1gbit"]):
        for tokens in (128,) if options.quick else (128, 2048):
            alone, ddp, ours = (_run(options, site, engine, model, tokens) for engine in ("alone", "ddp", "poseidon"))
            check_losses([ddp, ours], 1e-4)
            yield {
                "link": site.name,
                "tokens": tokens,
                "no exchange ms": alone.median_ms,
                "DDP ms": ddp.median_ms,
                "Poseidon ms": ours.median_ms,
                "widest ±%": max(result.spread for result in (alone, ddp, ours)),
                "times DDP's speed": ddp.median_ms / ours.median_ms,
                "DDP MB": ddp.counted_bytes / 1e6 if site.crosses_link else None,
                "Poseidon MB": ours.counted_bytes / 1e6 if site.crosses_link else None,
                "note": site.note,
            }
