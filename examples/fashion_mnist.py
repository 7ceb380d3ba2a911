"""An image classifier for Fashion-MNIST: `psd_run -n 2 -- python examples/fashion_mnist.py`, or plain `python`."""

import argparse
import gzip
from pathlib import Path

import torch
from torch import Tensor, nn
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

import poseidon
from poseidon.torch import DataParallel


def load(folder: Path, part: str) -> tuple[Tensor, Tensor]:
    def values(name: str, header_bytes: int) -> Tensor:
        data = bytearray(gzip.decompress((folder / f"{part}-{name}-ubyte.gz").read_bytes()))
        return torch.frombuffer(data, dtype=torch.uint8, offset=header_bytes)

    return (values("images-idx3", 16).view(-1, 1, 28, 28) / 255 - 0.286) / 0.353, values("labels-idx1", 8).long()


def network() -> nn.Module:
    """Across Ethernet, the convolutions go dense, and the wide layer as factors."""
    return nn.Sequential(
        *(nn.Conv2d(1, 16, 3, padding=1), nn.ReLU(), nn.MaxPool2d(2)),
        *(nn.Conv2d(16, 32, 3, padding=1), nn.ReLU(), nn.MaxPool2d(2)),
        *(nn.Flatten(), nn.Linear(32 * 7 * 7, 512), nn.ReLU(), nn.Linear(512, 10)),
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, default="/usr/share/datasets/fashion-mnist", help="the four .gz files")
    parser.add_argument("--epochs", type=int, default=2)
    parser.add_argument("--batch", type=int, default=64, help="one worker's")
    arguments, _ = parser.parse_known_args()  # psd_run's quoted form appends flags that `init` does not need.
    if not arguments.data.is_dir():
        parser.error(
            f"there is no {arguments.data}; `apt install dataset-fashion-mnist`, or give --data. Without root: run "
            "`apt-get download dataset-fashion-mnist && dpkg -x dataset-fashion-mnist_*.deb data`, "
            f"and give --data data{parser.get_default('data')}"
        )

    session = poseidon.init()
    torch.manual_seed(0)
    model = DataParallel(network())
    optimizer = torch.optim.Adam(model.parameters(), lr=1e-3)
    examples = TensorDataset(*load(arguments.data, "train"))
    sampler: DistributedSampler[int] = DistributedSampler(examples, num_replicas=session.size, rank=session.rank)
    test_images, test_labels = (each[session.rank :: session.size] for each in load(arguments.data, "t10k"))

    for epoch in range(arguments.epochs):
        sampler.set_epoch(epoch)
        for images, labels in DataLoader(examples, arguments.batch, sampler=sampler):
            optimizer.zero_grad()
            nn.CrossEntropyLoss()(model(images), labels).backward()
            optimizer.step()
        with torch.no_grad():
            guesses = torch.cat([model(images).argmax(1) for images in torch.split(test_images, 500)])
        accuracy = session.allreduce(int((guesses == test_labels).sum())) / session.allreduce(len(test_labels))
        if session.is_chief:
            print(f"epoch {epoch + 1}: test accuracy {accuracy:.1%}")


if __name__ == "__main__":
    main()
