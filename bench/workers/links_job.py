"""One worker of a job in which Poseidon and DDP take turns at one model after another.

A step of DDP may take a tenth of a second or fifteen, so the turns go by time. The chief prints a line for each engine.
"""

import argparse
import json
import os
import time

import torch
from torch import nn

import poseidon
from bench.workers import lm_job
from bench.workers.torch_job import Trainer, join

ENGINES = ["ddp", "poseidon"]
MOST_TURNS = 15
LONG_TURN_S = 6


class LmTrainer(Trainer):
    def _prepare(self, name: str, rank: int, device: str) -> None:
        self.module = lm_job.LanguageModel()
        self.optimizer = lm_job.make_optimizer(self.module)
        self._batches = iter(lm_job.batches_of(lm_job.read_rows(), rank, int(os.environ["WORLD_SIZE"])))

    def _backward(self) -> torch.Tensor:
        loss: torch.Tensor = self.model(next(self._batches))
        torch.autograd.backward(loss)
        nn.utils.clip_grad_norm_(self.module.parameters(), 1)
        return loss


def race(model: str, rank: int, budget_s: float) -> list[Trainer]:
    session = poseidon.init()

    def seconds_since(start: float) -> float:
        """The same on all workers."""
        seconds = torch.tensor(time.perf_counter() - start)
        torch.distributed.broadcast(seconds, 0)
        return float(seconds)

    trainers = [(LmTrainer if model == "lm" else Trainer)(engine, model, rank, "cpu") for engine in ENGINES]
    # DDP arranges its buckets in its second step, which is nothing beside a long step's traffic.
    for _ in range(2):
        start = time.perf_counter()
        for trainer in trainers:
            trainer.train(1)
        if seconds_since(start) > LONG_TURN_S:
            break
    start = time.perf_counter()
    for _ in range(MOST_TURNS):
        for trainer in trainers:
            trainer.take_turn(1, session.barrier, runs_ahead=False)
        if seconds_since(start) > budget_s:
            break
    return trainers


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("budget_s", type=float, help="for each model's timed turns")
    parser.add_argument("models", nargs="+")
    arguments = parser.parse_args()
    rank, _ = join(ENGINES, "cpu")
    for model in arguments.models:
        for trainer in race(model, rank, arguments.budget_s):
            if rank == 0:
                print(json.dumps(trainer.figures()), flush=True)
    torch.distributed.destroy_process_group()


if __name__ == "__main__":
    main()
