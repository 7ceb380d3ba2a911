"""One worker of a PyTorch job in which engines take turns, each with a copy of the model of its own.

Taking turns within one process, they meet the same moods of the machine. The chief prints each one's figures as JSON.
This file and the workloads must also run on Horovod's Python, which may be 3.9.
"""

import argparse
import ctypes
import json
import os
import resource
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch import nn

from bench.workers.workloads import WORKLOADS

DDP_BUCKET_MB = {"ddp": None, "ddp-1mb": 1}
POSEIDONS = ("poseidon", "poseidon-after-backward")


def sent_bytes() -> dict[str, int]:
    """The counters of this host's interfaces."""
    lines = [line.replace(":", " ").split() for line in Path("/proc/net/dev").read_text().splitlines()[2:]]
    return {words[0]: int(words[9]) for words in lines if words[0] != "lo"}


def keep_freed_memory() -> None:
    """Has malloc keep large blocks too. Otherwise each new gradient costs a page fault for every 4 KiB."""
    trim_threshold, mmap_max = -1, -4
    libc = ctypes.CDLL(None)
    if not (libc.mallopt(mmap_max, 0) and libc.mallopt(trim_threshold, -1)):
        raise SystemExit("--keep_memory needs glibc's malloc")


def join(engines: list[str], device: str) -> tuple[int, Callable[[], object]]:
    """Returns the rank and a barrier."""
    if "horovod" in engines:
        import horovod.torch as hvd

        hvd.init()
        return hvd.rank(), lambda: hvd.allreduce(torch.zeros(1))
    barrier: Callable[[], object] = lambda: None  # noqa: E731
    if DDP_BUCKET_MB.keys() & engines:
        torch.distributed.init_process_group("nccl" if device == "cuda" else "gloo")
        barrier = torch.distributed.barrier
    if any(engine in POSEIDONS for engine in engines):
        import poseidon

        session = poseidon.init()
        barrier = session.barrier
        if session.size == 1:  # A lone worker would bypass the adapter, whose cost is then what is measured.
            from poseidon.torch._step import updates

            session._comm.exchanges = True
            updates.watch()
    return int(os.environ.get("RANK", 0)), barrier


class Trainer:
    def __init__(self, engine: str, name: str, rank: int, device: str) -> None:
        self.engine = engine
        self.ms: list[float] = []
        self.counted_bytes = 0
        self.planned_bytes = 0
        self.loss = 0.0
        torch.manual_seed(0)
        self._prepare(name, rank, device)
        self.model = self._wrap()

    def _prepare(self, name: str, rank: int, device: str) -> None:
        workload = WORKLOADS[name.removesuffix("-sparse")]
        self.module: nn.Module = nn.Sequential(*workload.layers()).to(device)
        for layer in self.module.modules():
            if isinstance(layer, nn.Embedding):
                layer.sparse = name.endswith("-sparse")
        self.optimizer: torch.optim.Optimizer = torch.optim.SGD(self.module.parameters(), lr=0.01, momentum=0.9)
        self._autocast = torch.autocast(device, torch.bfloat16, enabled=workload.autocast)
        torch.manual_seed(1 + rank)
        self.x, self.labels = workload.batch().to(device), torch.randint(10, (workload.labels,)).to(device)

    def _wrap(self) -> Any:
        """The copies start alike, so nobody has to send the first weights."""
        if self.engine in POSEIDONS:
            from poseidon.torch import DataParallel

            model = DataParallel(self.module)
            if model._replica is not None:
                model._replica.overlaps = self.engine == "poseidon"
            return model
        if self.engine in DDP_BUCKET_MB:
            return nn.parallel.DistributedDataParallel(
                self.module, init_sync=False, gradient_as_bucket_view=True, bucket_cap_mb=DDP_BUCKET_MB[self.engine]
            )
        if self.engine == "horovod":
            import horovod.torch as hvd

            self.optimizer = hvd.DistributedOptimizer(self.optimizer, self.module.named_parameters())
        return self.module

    def _backward(self) -> torch.Tensor:
        with self._autocast:
            scores = self.model(self.x)
            loss = nn.functional.cross_entropy(scores, self.labels[: len(scores)])
        torch.autograd.backward(loss)
        return loss

    def train(self, steps: int) -> float:
        """Returns a step's time in ms. Only the last loss is read, so until then the script never waits for a GPU."""
        start = time.perf_counter()
        for _ in range(steps):
            self.optimizer.zero_grad()
            loss = self._backward()
            self.optimizer.step()
        self.loss = loss.item()
        return 1e3 * (time.perf_counter() - start) / steps

    def take_turn(self, steps: int, barrier: Callable[[], object], runs_ahead: bool) -> None:
        barrier()
        before, planned_before = sent_bytes(), self._runtimes_bytes()
        self.ms += [self.train(steps)] * steps if runs_ahead else [self.train(1) for _ in range(steps)]
        barrier()
        self.counted_bytes += max((count - before[name] for name, count in sent_bytes().items()), default=0)
        self.planned_bytes += self._runtimes_bytes() - planned_before

    def _runtimes_bytes(self) -> int:
        replica = getattr(self.model, "_replica", None)
        return sum(replica.bytes_sent(slot.key) for slot in replica.slots.values()) if replica else 0

    def figures(self) -> dict[str, object]:
        dense = [each for each in self.module.parameters() if each.grad is not None and not each.grad.is_sparse]
        return {
            "engine": self.engine,
            "ms": self.ms,
            "loss": self.loss,
            "counted_bytes": self.counted_bytes / len(self.ms),
            "planned_bytes": self.planned_bytes / len(self.ms),
            "dense_bytes": sum(each.numel() * each.element_size() for each in dense),
            "peak_mib": resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024,
        }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("device")
    for count in ("warmup_steps", "turns", "steps"):
        parser.add_argument(count, type=int)
    parser.add_argument("engines", nargs="+", choices=["alone", "horovod", *DDP_BUCKET_MB, *POSEIDONS])
    parser.add_argument("--keep_memory", action="store_true")
    parser.add_argument("--run_ahead", action="store_true", help="read the loss once a turn, not once a step")
    arguments = parser.parse_args()
    if arguments.keep_memory:
        keep_freed_memory()
    if arguments.device == "cuda":  # The test hosts all see this machine's GPUs.
        rank = int(os.environ.get("RANK", os.environ.get("HOROVOD_RANK", 0)))
        torch.cuda.set_device(rank % torch.cuda.device_count())
        if int(os.environ.get("LOCAL_WORLD_SIZE", 1)) > torch.cuda.device_count():
            os.environ |= {"NCCL_HOSTID": str(rank), "NCCL_SOCKET_IFNAME": "lo"}  # NCCL then lets them share a GPU.
    rank, barrier = join(arguments.engines, arguments.device)
    trainers = [Trainer(engine, arguments.model, rank, arguments.device) for engine in arguments.engines]
    for trainer in trainers:
        for _ in range(arguments.warmup_steps):
            trainer.train(1)
    for _ in range(arguments.turns):
        for trainer in trainers:
            trainer.take_turn(arguments.steps, barrier, arguments.run_ahead)
    for trainer in trainers if rank == 0 else ():
        print(json.dumps(trainer.figures()), flush=True)
    if torch.distributed.is_initialized():
        torch.distributed.destroy_process_group()


if __name__ == "__main__":
    main()
