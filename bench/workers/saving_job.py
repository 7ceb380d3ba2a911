"""Saves a model with Adam's state in the background, and prints how long that holds training up."""

import json
import sys
import time

import torch

import poseidon
from poseidon.torch import Checkpoint, DataParallel

folder, state_bytes = sys.argv[1], int(sys.argv[2])
WIDTH = 1024
STEPS_IN_AN_INTERVAL = 10

session = poseidon.init()
layers = -(-state_bytes // (3 * 4 * WIDTH**2))
model = DataParallel(torch.nn.Sequential(*(torch.nn.Linear(WIDTH, WIDTH, bias=False) for _ in range(layers))))
optimizer = torch.optim.Adam(model.parameters())
checkpoint = Checkpoint(folder, model, optimizer)
start = time.monotonic()
for step in checkpoint.steps(6 * STEPS_IN_AN_INTERVAL + 1, every_steps=STEPS_IN_AN_INTERVAL):
    held_s = time.monotonic() - start
    if step > 0 and step % STEPS_IN_AN_INTERVAL == 0:
        checkpoint.wait()
        if session.is_chief:
            print(json.dumps({"held_s": held_s, "written_s": time.monotonic() - start - held_s}), flush=True)
    model(torch.ones(1, WIDTH)).sum().backward()
    optimizer.step()
    session.barrier()
    start = time.monotonic()
