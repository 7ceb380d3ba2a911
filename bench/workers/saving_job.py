"""Saves a model with Adam's state in the background, and prints how long that holds training up."""

import json
import sys
import time

import torch

import poseidon
from poseidon.torch import Checkpoint, DataParallel

folder, state_bytes = sys.argv[1], int(sys.argv[2])
WIDTH = 1024

session = poseidon.init()
layers = -(-state_bytes // (3 * 4 * WIDTH**2))
model = DataParallel(torch.nn.Sequential(*(torch.nn.Linear(WIDTH, WIDTH, bias=False) for _ in range(layers))))
optimizer = torch.optim.Adam(model.parameters())
checkpoint = Checkpoint(folder, model, optimizer)
for step in range(1, 7):
    model(torch.ones(1, WIDTH)).sum().backward()
    optimizer.step()
    session.barrier()
    start = time.monotonic()
    checkpoint.save(step, wait=False)
    held_s = time.monotonic() - start
    checkpoint.wait()
    if session.is_chief:
        print(json.dumps({"held_s": held_s, "written_s": time.monotonic() - start - held_s}), flush=True)
