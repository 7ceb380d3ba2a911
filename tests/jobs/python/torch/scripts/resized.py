"""Waits for a resize at two steps. At its end, it checks each sample's use, and trains the same batches alone."""

import collections
import copy
import json
import time
from pathlib import Path

import torch
from torch.utils.data import DataLoader, TensorDataset

import poseidon
from poseidon.torch import Checkpoint, DataParallel, ElasticSampler

SAMPLES, EPOCHS = 37, 3

session = poseidon.init()
with Path("starts").open("a") as starts:
    print(session.size, file=starts)
torch.manual_seed(0)
data = TensorDataset(torch.arange(SAMPLES), torch.randn(SAMPLES, 5), torch.randn(SAMPLES, 1))
network = torch.nn.Sequential(torch.nn.Linear(5, 16), torch.nn.Tanh(), torch.nn.Linear(16, 1))
alone = copy.deepcopy(network)


def train(model, optimizer, x, y):
    optimizer.zero_grad()
    torch.nn.functional.mse_loss(model(x), y).backward()
    optimizer.step()


model = DataParallel(network)
optimizer = torch.optim.SGD(model.parameters(), 0.05, momentum=0.9)
sampler = ElasticSampler(data, batch_size=3, epochs=EPOCHS)
checkpoint = Checkpoint("saved", model, optimizer, sampler)
loader = DataLoader(data, batch_sampler=sampler, num_workers=1)
for step, (numbers, x, y) in zip(checkpoint.steps(sampler.last_step), loader, strict=False):
    model.set_samples(sampler.count(step))
    train(model, optimizer, x, y)
    with Path("batches").open("a") as log:
        print(json.dumps([step, numbers.tolist()[: sampler.count(step)]]), file=log)
    if step in (4, 12):
        print(f"waiting at step {step}")
    while step in (4, 12) and not session.should_stop:
        time.sleep(0.05)
        session.barrier()

session.barrier()
batches = collections.defaultdict(list)
for step, numbers in map(json.loads, Path("batches").read_text().splitlines()):
    batches[step] += numbers
seen = collections.Counter()
optimizer = torch.optim.SGD(alone.parameters(), 0.05, momentum=0.9)
for _, numbers in sorted(batches.items()):
    seen.update(numbers)
    epochs = seen.total() / SAMPLES
    assert all(epochs - 1 < seen[number] < epochs + 1 for number in range(SAMPLES)), seen
    train(alone, optimizer, *data[numbers][1:])
assert seen == dict.fromkeys(range(SAMPLES), EPOCHS)
torch.testing.assert_close(network.state_dict(), alone.state_dict())
print("as one process, with batches of", [len(batches[step]) for step in (4, 5, 12, 13)])
