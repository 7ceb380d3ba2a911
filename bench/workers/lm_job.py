"""One worker of a job that trains a small language model to its end. The chief prints its curve as JSON.

A step has eight times as many tokens as the model is wide, so factors cannot help. The text is Debian's dict-gcide.
"""

import argparse
import gzip
import json
import os
import time
from collections.abc import Callable

import torch
from torch import Tensor, nn

from bench.workers.torch_job import sent_bytes

WIDTH, DEPTH, HEADS, CONTEXT, SEQUENCES = 128, 3, 4, 64, 16
PEAK_RATE, WARMUP_STEPS, UNTIMED_STEPS, HELD_OUT_ROWS, POINTS = 3e-3, 50, 3, 1024, 20


class Block(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.norm1, self.qkv, self.out = nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 3 * WIDTH), nn.Linear(WIDTH, WIDTH)
        self.norm2, self.up, self.down = nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 4 * WIDTH), nn.Linear(4 * WIDTH, WIDTH)

    def forward(self, x: Tensor) -> Tensor:
        q, k, v = self.qkv(self.norm1(x)).unflatten(-1, (3, HEADS, -1)).permute(2, 0, 3, 1, 4)
        x = x + self.out(nn.functional.scaled_dot_product_attention(q, k, v, is_causal=True).transpose(1, 2).flatten(2))
        return x.add(self.down(nn.functional.relu(self.up(self.norm2(x)))))


class LanguageModel(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.tokens, self.places = nn.Embedding(256, WIDTH), nn.Parameter(0.1 * torch.randn(CONTEXT, WIDTH))
        nn.init.normal_(self.tokens.weight, std=0.1)
        self.blocks = nn.Sequential(*(Block() for _ in range(DEPTH)), nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 256))

    def forward(self, rows: Tensor) -> Tensor:
        logits = self.blocks(self.tokens(rows[:, :-1].long()) + self.places)
        return nn.functional.cross_entropy(logits.flatten(0, 1), rows[:, 1:].long().flatten())


def read_rows() -> Tensor:
    with gzip.open("/usr/share/dictd/gcide.dict.dz") as file:
        text = torch.frombuffer(bytearray(b" ".join(file.read().split())), dtype=torch.uint8)
    rows = text.unfold(0, CONTEXT + 1, CONTEXT + 1)
    return rows[torch.randperm(len(rows), generator=torch.Generator().manual_seed(0))]


def batches_of(rows: Tensor, rank: int, size: int) -> list[Tensor]:
    return list(torch.split(rows[HELD_OUT_ROWS:], SEQUENCES)[rank::size])


def make_optimizer(module: nn.Module) -> torch.optim.Optimizer:
    return torch.optim.AdamW(module.parameters(), PEAK_RATE, betas=(0.9, 0.95), weight_decay=0.1, fused=True)


def wrap(engine: str, module: nn.Module, optimizer: torch.optim.Optimizer) -> tuple[nn.Module, Callable[[], str]]:
    """Returns the model, and what ends its training and says what has travelled."""
    if engine == "poseidon":
        import poseidon
        from poseidon.torch import DataParallel

        def finish() -> str:
            poseidon.init().barrier()
            return poseidon.init().compression

        return DataParallel(module), finish
    from torch.distributed.algorithms.ddp_comm_hooks import default_hooks, powerSGD_hook

    torch.distributed.init_process_group("gloo")
    if engine.startswith("diloco"):
        from bench.workers import diloco

        _, period, outer_rate = engine.split("-")
        return module, diloco.begin(module, optimizer, int(period), float(outer_rate))
    hook, _, rank = engine.partition("-")[2].partition("-")
    # On Gloo, the PowerSGD hook mixes up several buckets.
    model = nn.parallel.DistributedDataParallel(
        module, gradient_as_bucket_view=True, bucket_cap_mb=1000 if rank else None
    )
    if hook == "fp16":
        model.register_comm_hook(None, default_hooks.fp16_compress_hook)
    if hook == "powersgd":
        state = powerSGD_hook.PowerSGDState(None, int(rank), start_powerSGD_iter=2)
        model.register_comm_hook(state, powerSGD_hook.powerSGD_hook)
    return model, str


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("engine", help="poseidon, ddp, ddp-fp16, ddp-powersgd-RANK or diloco-PERIOD-OUTER_RATE")
    parser.add_argument("steps", type=int)
    parser.add_argument("seed", type=int)
    args = parser.parse_args()
    rank, size = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
    torch.manual_seed(args.seed)
    rows, module = read_rows(), LanguageModel()
    batches, optimizer = batches_of(rows, rank, size), make_optimizer(module)
    model, finish = wrap(args.engine, module, optimizer)
    schedule = torch.optim.lr_scheduler.LambdaLR(
        optimizer, lambda k: min((k + 1) / WARMUP_STEPS, 1, 2 - 2 * k / args.steps)
    )

    first_bytes, ends, losses = sent_bytes(), [time.perf_counter()], []
    for step in range(args.steps):
        optimizer.zero_grad()
        loss = model(batches[step % len(batches)])
        loss.backward()
        nn.utils.clip_grad_norm_(module.parameters(), 1)
        optimizer.step()
        schedule.step()
        losses.append(loss.item())
        ends.append(time.perf_counter())
    travelled = finish()
    ms = 1e3 * (time.perf_counter() - ends[UNTIMED_STEPS]) / (args.steps - UNTIMED_STEPS)
    counted_bytes = max((count - first_bytes[name] for name, count in sent_bytes().items()), default=0) / args.steps
    if rank > 0:
        return
    with torch.no_grad():
        held_out = module(rows[:HELD_OUT_ROWS]).item()
    stride = max(args.steps // POINTS, 1)
    curve = [(ends[k] - ends[0], sum(losses[k - stride : k]) / stride) for k in range(stride, args.steps + 1, stride)]
    print(
        json.dumps({"ms": ms, "loss": held_out, "bytes": counted_bytes, "travelled": travelled, "curve": curve}),
        flush=True,
    )


if __name__ == "__main__":
    main()
