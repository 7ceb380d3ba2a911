"""What the command line tells the suites."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

# In bits a second. Shared memory is no link at all: the workers run on this machine.
LINKS = {"10mbit": 1e7, "100mbit": 1e8, "1gbit": 1e9, "10gbit": 1e10, "shared": None}
USUAL_LINKS = list(LINKS)[1:]
MODELS = ["mlp", "vgg", "recsys", "transformer", "conv"]
GPU_MODELS = ["vgg", "gpt2", "resnet50", "resnet50-batch64"]
SPARSE_MODELS = ["recsys-sparse", "transformer-sparse"]


@dataclass(frozen=True)
class Options:
    quick: bool
    keep_memory: bool
    device: str
    links: Sequence[str] | None
    models: Sequence[str] | None
    round_trips: Sequence[float] | None
    hosts: int
    seeds: int
    cluster_config: Path | None
    gbit: float | None
    horovod: Path | None
    out: Path
