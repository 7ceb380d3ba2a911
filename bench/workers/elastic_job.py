"""examples/long_job.py under the peers that resize a job. The first worker prints the number of every step."""

import argparse
import os
import signal
import sys
import time
from pathlib import Path
from typing import Any

import torch
from torch import distributed

sys.path.insert(0, str(Path(__file__).parents[2] / "examples"))
from fashion_mnist import load, network

SAVE_INTERVAL_S = 10

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("peer", choices=["torchrun", "torchrun-saving", "torchft"])
args = parser.parse_args()

images, labels = load(Path("/usr/share/datasets/fashion-mnist"), "train")
model = network()
adam = torch.optim.Adam(model.parameters(), lr=1e-3)


def state() -> dict[str, Any]:
    return {"model": model.state_dict(), "optimizer": adam.state_dict()}


def load_state(saved: dict[str, Any]) -> None:
    model.load_state_dict(saved["model"])
    adam.load_state_dict(saved["optimizer"])


def backward(wrapped: Any, optimizer: Any) -> None:
    batch = torch.randint(len(images), [64])
    optimizer.zero_grad()
    torch.autograd.backward(torch.nn.functional.cross_entropy(wrapped(images[batch]), labels[batch]))


def under_torchrun(saves_on_sigterm: bool) -> None:
    """As PyTorch's own tutorial has it, or with a handler that saves when torchrun ends the workers."""
    distributed.init_process_group("gloo")
    path, step, signals = Path("torchrun.pt"), 0, []
    if path.exists():
        load_state(saved := torch.load(path))
        step = saved["step"]
    if saves_on_sigterm:
        signal.signal(signal.SIGTERM, lambda *_: signals.append(True))
    wrapped = torch.nn.parallel.DistributedDataParallel(model)
    is_first, saved_at = distributed.get_rank() == 0, time.monotonic()

    def save() -> None:
        if is_first:
            torch.save(state() | {"step": step}, draft := path.with_suffix(".partial"))
            draft.replace(path)

    try:
        while not signals:
            backward(wrapped, adam)
            adam.step()
            step += 1
            if is_first:
                print(f"step {step} of {distributed.get_world_size()} workers", flush=True)
            if time.monotonic() - saved_at > SAVE_INTERVAL_S:
                save()
                saved_at = time.monotonic()
    finally:
        if saves_on_sigterm:
            save()


def under_torchft() -> None:
    import torchft

    manager = torchft.Manager(
        pg=torchft.ProcessGroupGloo(),
        load_state_dict=load_state,
        state_dict=state,
        min_replica_size=1,
        replica_id=os.uname().nodename,
    )
    optimizer = torchft.Optimizer(manager, adam)
    while True:
        before = manager.current_step()
        backward(model, optimizer)
        # torchft 0.2's DistributedDataParallel fails an assertion on the workers that stay, when one leaves.
        for work in [manager.allreduce(each.grad) for each in model.parameters()]:
            work.wait()
        optimizer.step()
        if manager.current_step() > before:
            print(f"step {manager.current_step()} of {manager.num_participants()} workers", flush=True)


under_torchft() if args.peer == "torchft" else under_torchrun(args.peer == "torchrun-saving")
