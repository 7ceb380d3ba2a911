"""A script as it is written for torchrun and NCCL, with mixed precision, accumulation and an optional compile."""

import contextlib
import json
import os
import sys

import torch
import torch.distributed as dist
from torch import nn

rank = int(os.environ["RANK"])
if torch.cuda.device_count() < int(os.environ["WORLD_SIZE"]):
    os.environ["NCCL_HOSTID"] = str(rank)  # NCCL then lets the workers share a GPU.
torch.cuda.set_device(rank % torch.cuda.device_count())
torch.backends.cudnn.deterministic = True
dist.init_process_group("nccl")
torch.manual_seed(rank)
body = [nn.Conv2d(3, 16, 3), nn.BatchNorm2d(16), nn.Tanh(), nn.Flatten()]
layers = nn.Sequential(*body, nn.Linear(1024, 2048), nn.Tanh(), nn.Linear(2048, 4))
layers.to("cuda", memory_format=torch.channels_last)
model = nn.parallel.DistributedDataParallel(layers, device_ids=[torch.cuda.current_device()])
forward = torch.compile(model, backend="aot_eager") if "compile" in sys.argv else model
optimizer = torch.optim.SGD(model.parameters(), lr=0.02, momentum=0.9)
scaler = torch.amp.GradScaler(init_scale=2.0**22)  # The first steps overflow.
start = [each.detach().clone() for each in layers.parameters()]
for step in range(16):
    optimizer.zero_grad()
    for context in [model.no_sync] * (step % 2) + [contextlib.nullcontext]:
        with context():
            with torch.autocast("cuda"):
                loss = nn.functional.cross_entropy(forward(torch.randn(8, 3, 10, 10)), torch.randint(4, (8,)).cuda())
            scaler.scale(loss).backward()
    scaler.unscale_(optimizer)
    nn.utils.clip_grad_norm_(model.parameters(), 1)
    scaler.step(optimizer)
    scaler.update()
    dist.all_reduce(loss.detach())

moved = [(now - then).norm().item() for now, then in zip(layers.parameters(), start, strict=True)]
del moved[1]  # BatchNorm leaves the bias before it nothing but rounding.
print(json.dumps([*moved, layers[1].running_var.sum().item(), scaler.get_scale()]))
dist.destroy_process_group()
