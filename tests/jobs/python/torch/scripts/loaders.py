"""The session and the model are made at the top level, so a spawned child makes them again."""

import multiprocessing
import os
import time

import torch
from torch import nn
from torch.utils.data import DataLoader

import poseidon
from poseidon.torch import DataParallel

session = poseidon.init()
model = DataParallel(nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4)))


class Data:
    def __len__(self):
        return 16

    def __getitem__(self, index):
        return torch.randn(4) + session.rank, os.getpid(), session.rank


def train(method):
    children = set()
    # Spawning takes seconds a child, so the chief alone has any.
    options = {"num_workers": 2, "multiprocessing_context": method} if session.is_chief else {}
    for x, pids, ranks in DataLoader(Data(), 4, **options):
        model.train()(x).square().sum().backward()
        children.update(pids.tolist())
        worker = ranks[0]
    print(f"{method}: {len(children)} children of worker {worker}")


if __name__ == "__main__":
    train("fork")
    child = multiprocessing.get_context("fork").Process(target=model.module.eval(), args=[torch.ones(1, 4)])
    with torch.no_grad():
        child.start()
    child.join()
    assert child.exitcode == 0
    deadline = time.monotonic() + 12
    while session.is_chief and time.monotonic() < deadline:
        model.eval()(torch.randn(2, 4))
        time.sleep(0.5)
    train("spawn")
    print("equal" if len(set(session.allgather(model.eval()(torch.ones(1, 4)).sum().item()))) == 1 else "different")
