"""One worker of a job that fine-tunes a language model under Hugging Face's Trainer. It does not import Poseidon.

The chief prints its figures as JSON.
"""

import argparse
import itertools
import json
import os
import resource
import tempfile
import time
from pathlib import Path

import torch
import transformers

from bench.workers.torch_job import keep_freed_memory, sent_bytes

CONTEXT = 64
WARMUP_STEPS = 2


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("engine", help="only a label, except that `alone` exchanges nothing")
    parser.add_argument("model")
    parser.add_argument("tokens", type=int, help="of one worker in one step")
    parser.add_argument("steps", type=int)
    parser.add_argument("--keep_memory", action="store_true")
    args = parser.parse_args()
    if args.keep_memory:
        keep_freed_memory()
    is_chief = os.environ["RANK"] == "0"
    if args.engine == "alone":
        for name in ("RANK", "LOCAL_RANK", "WORLD_SIZE", "OMPI_COMM_WORLD_SIZE"):
            del os.environ[name]

    model = transformers.AutoModelForCausalLM.from_pretrained(args.model)
    text = "".join(each.read_text() for each in sorted(Path("/usr/share/common-licenses").iterdir()))
    tokens = torch.tensor(transformers.AutoTokenizer.from_pretrained(args.model)(text, verbose=False).input_ids)
    samples = [{"input_ids": row, "labels": row} for row in tokens.unfold(0, CONTEXT, CONTEXT)]

    ends: list[tuple[float, int]] = []
    optimizer = torch.optim.AdamW(model.parameters(), 1e-4, fused=True)
    optimizer.register_step_post_hook(
        lambda *_: ends.append((time.perf_counter(), max(sent_bytes().values(), default=0)))
    )
    with tempfile.TemporaryDirectory() as folder:
        options = transformers.TrainingArguments(
            folder,
            per_device_train_batch_size=args.tokens // CONTEXT,
            max_steps=WARMUP_STEPS + args.steps,
            use_cpu=True,
            ddp_backend=None if args.engine == "alone" else "gloo",
            ddp_find_unused_parameters=False,
            save_strategy="no",
            disable_tqdm=True,
        )
        result = transformers.Trainer(model, options, train_dataset=samples, optimizers=(optimizer, None)).train()

    times, counts = zip(*ends[WARMUP_STEPS - 1 :], strict=True)
    figures = {
        "engine": args.engine,
        "ms": [1e3 * (end - start) for start, end in itertools.pairwise(times)],
        "loss": result.training_loss,
        "counted_bytes": (counts[-1] - counts[0]) / args.steps,
        "planned_bytes": 0,
        "dense_bytes": sum(each.nbytes for each in model.parameters()),
        "peak_mib": resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024,
    }
    if is_chief:
        print(json.dumps(figures), flush=True)


if __name__ == "__main__":
    main()
