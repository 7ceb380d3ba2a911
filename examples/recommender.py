"""Learns who likes what, with tables of 200 MB: `psd_run -n 2 -- python examples/recommender.py`.

The clicks are made up: a user likes an item whose number has the same last digit. A step sends only the rows that its
batch has touched, with `--sparse` and without.
"""

import argparse

import torch
from torch import Tensor, nn

import poseidon
from poseidon.torch import DataParallel

USERS, ITEMS, WIDTH = 1_000_000, 600_000, 32


class Recommender(nn.Module):
    def __init__(self, sparse: bool) -> None:
        super().__init__()
        self.users = nn.Embedding(USERS, WIDTH, sparse=sparse)
        self.items = nn.Embedding(ITEMS, WIDTH, sparse=sparse)
        for table in (self.users, self.items):
            nn.init.normal_(table.weight, std=0.1)

    def forward(self, users: Tensor, items: Tensor) -> Tensor:
        return torch.linalg.vecdot(self.users(users), self.items(items))  # type: ignore[no-any-return]


def clicks(count: int) -> tuple[Tensor, Tensor, Tensor]:
    """A few users and items get most of the traffic. Half of the pairs are liked."""
    users, items = ((torch.rand(count) ** 20 * (size // 10 - 1)).long() * 10 for size in (USERS, ITEMS))
    digits, liked = torch.randint(10, (count,)), torch.rand(count) < 0.5
    return users + digits, items + (digits + ~liked * torch.randint(1, 10, (count,))) % 10, liked.float()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=100)
    parser.add_argument("--sparse", action="store_true", help="sparse gradients, so that updates touch few rows too")
    arguments, _ = parser.parse_known_args()

    session = poseidon.init()
    torch.manual_seed(0)
    model = DataParallel(Recommender(arguments.sparse))
    optimizer = torch.optim.SGD(model.parameters(), lr=20)
    torch.manual_seed(1 + session.rank)
    for step in range(1, arguments.steps + 1):
        users, items, liked = clicks(2048)
        optimizer.zero_grad()
        loss = nn.BCEWithLogitsLoss()(model(users, items), liked)
        loss.backward()
        optimizer.step()
        if step == 1 or step % 10 == 0:
            mean_loss = session.allreduce(loss.item(), "mean")
            if session.is_chief:
                print(f"step {step}: loss {mean_loss:.3f}")


if __name__ == "__main__":
    main()
