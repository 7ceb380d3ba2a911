"""The states of this process's random generators, as JSON takes them."""

import random
from typing import Any

import numpy as np
import torch


def random_state() -> dict[str, Any]:
    generators = {"cpu": torch.get_rng_state()}
    if torch.cuda.is_initialized():  # type: ignore[no-untyped-call]
        generators["cuda"] = torch.cuda.get_rng_state()
    numpys = [np.asarray(each).tolist() for each in np.random.get_state()]
    return {"python": random.getstate(), "numpy": numpys} | {
        name: each.numpy().tobytes().hex() for name, each in generators.items()
    }


def set_random_state(state: dict[str, Any]) -> None:
    version, words, gaussian = state["python"]
    random.setstate((version, tuple(words), gaussian))
    np.random.set_state(tuple(state["numpy"]))
    torch.set_rng_state(torch.frombuffer(bytearray.fromhex(state["cpu"]), dtype=torch.uint8))
    if "cuda" in state and torch.cuda.is_available():
        torch.cuda.set_rng_state(torch.frombuffer(bytearray.fromhex(state["cuda"]), dtype=torch.uint8))
