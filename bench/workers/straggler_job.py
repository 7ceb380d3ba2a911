"""One worker of the `stragglers` suite. A sleep stands for its compute, beside a small network that really learns."""

import json
import math
import random
import sys
import time
from pathlib import Path

import torch
from fashion_mnist import load
from torch import nn

import poseidon
from poseidon.torch import DataParallel

DATA = Path("/usr/share/datasets/fashion-mnist")
BATCH = 64
STEP_S = 0.02


def sleep_in_steps(pattern: str, rank: int, dice: random.Random) -> int:
    if pattern == "pauses":
        return 1 + 3 * (dice.random() < 0.2)
    return 3 if rank == 2 else 1


def main(pattern: str, batches: int, is_synchronous: bool) -> None:
    session = poseidon.init()
    torch.manual_seed(0)
    images, labels = load(DATA, "train")
    epochs = math.ceil(batches * BATCH / len(images))
    order = torch.cat([torch.randperm(len(images)) for _ in range(epochs)])
    model = DataParallel(nn.Sequential(nn.Flatten(), nn.Linear(784, 128), nn.ReLU(), nn.Linear(128, 10)))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.0, momentum=0.9)
    dice = random.Random(session.rank)

    session.barrier()
    start = time.monotonic()
    with model.join():
        while (done := session.global_step * (session.size if is_synchronous else 1)) < batches:
            batch = order[(done + session.rank * is_synchronous) * BATCH :][:BATCH]
            optimizer.param_groups[0]["lr"] = 0.05 * (1 + math.cos(math.pi * done / batches)) / 2
            optimizer.zero_grad()
            time.sleep(STEP_S * sleep_in_steps(pattern, session.rank, dice))
            torch.autograd.backward(nn.functional.cross_entropy(model(images[batch]), labels[batch]))
            optimizer.step()
    seconds = time.monotonic() - start

    images, labels = load(DATA, "t10k")
    with torch.no_grad():
        accuracy = float((model(images).argmax(1) == labels).float().mean())
    print(json.dumps({"images/s": batches * BATCH / seconds, "accuracy": accuracy}))


if __name__ == "__main__":
    main(sys.argv[1], int(sys.argv[2]), sys.argv[3] == "0")
