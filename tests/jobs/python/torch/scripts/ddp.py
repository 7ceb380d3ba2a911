"""A script as it is written for torchrun and DistributedDataParallel."""

import copy
import functools
import json
import os

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel as DDP
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

# Scripts do both, to change the arguments that a library gives.
construct = torch.nn.parallel.DistributedDataParallel.__init__
torch.nn.parallel.DistributedDataParallel.__init__ = lambda *args, **kwargs: construct(*args, **kwargs)
torch.nn.parallel.DistributedDataParallel = functools.partial(DDP, find_unused_parameters=True)

dist.init_process_group("gloo")
torch.manual_seed(0)
data = TensorDataset(torch.randn(96, 20), torch.randint(4, (96,)))
torch.manual_seed(dist.get_rank())
layers = nn.Sequential(nn.BatchNorm1d(20), nn.Linear(20, 300), nn.Tanh(), nn.Linear(300, 4))
model = DDP(layers, device_ids=None, find_unused_parameters=True, bucket_cap_mb=1, gradient_as_bucket_view=True)
average = copy.deepcopy(model) if dist.get_rank() == 0 else None
optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)
for x, labels in DataLoader(data, 4, sampler=DistributedSampler(data)):
    optimizer.zero_grad()
    loss = nn.functional.cross_entropy(model(x), labels)
    loss.backward()
    optimizer.step()
    dist.all_reduce(loss.detach())

places = [None] * dist.get_world_size()
dist.all_gather_object(places, [int(os.environ[name]) for name in ("RANK", "LOCAL_RANK", "LOCAL_WORLD_SIZE")])
state = {name: value.double().square().sum().item() for name, value in model.state_dict().items()}
print(json.dumps({"places": places, "state": state}))
dist.destroy_process_group()
