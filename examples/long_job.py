"""Fashion-MNIST as a job that survives: `psd_run -n 2 --max_restarts 3 -- python examples/long_job.py`.

Stop it with Ctrl-C and run it again, kill a worker, or give it another host with `psd_run --add_host HOST`.
Add `--servers 1 --staleness 5` to train asynchronously.
"""

import argparse
from pathlib import Path

import torch
from fashion_mnist import load, network

import poseidon
from poseidon.torch import Checkpoint, DataParallel, ElasticSampler


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, default="/usr/share/datasets/fashion-mnist", help="the four .gz files")
    parser.add_argument("--checkpoint_dir", default="checkpoints")
    parser.add_argument("--steps", type=int, default=1000)
    arguments, _ = parser.parse_known_args()

    session = poseidon.init()
    torch.manual_seed(session.rank)
    images, labels = load(arguments.data, "train")
    model = DataParallel(network())
    optimizer = torch.optim.Adam(model.parameters(), lr=1e-3)
    scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.998)
    sampler = ElasticSampler(images, batch_size=64, epochs=arguments.steps)  # More than those steps can take.
    checkpoint = Checkpoint(arguments.checkpoint_dir, model, optimizer, scheduler, sampler)

    for step in checkpoint.steps(arguments.steps, every_seconds=10):
        batch = sampler[step]
        optimizer.zero_grad()
        loss = torch.nn.functional.cross_entropy(model(images[batch]), labels[batch])
        torch.autograd.backward(loss)
        optimizer.step()
        scheduler.step()
        if step % 50 == 0 or step == checkpoint.step:
            print(f"step {step}: loss {loss.item():.4f}")

    if session.is_chief:
        images, labels = load(arguments.data, "t10k")
        with torch.no_grad():
            guesses = torch.cat([model(part).argmax(1) for part in torch.split(images, 500)])
        print(f"test accuracy {(guesses == labels).float().mean():.1%}")


if __name__ == "__main__":
    main()
