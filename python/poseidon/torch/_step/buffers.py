"""A model's buffers, which are the chief's when a forward starts.

A forward that trains asks the chief for them. Evaluation must send nothing, so the end of each backward also brings the
chief's, which are *kept* aside while the worker still has its own. The next forward of any kind takes those.
"""

from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from poseidon._communicator import Communicator
from poseidon._fingerprints import Fingerprints, differing
from poseidon.torch._base import engine
from poseidon.torch._base.copies import copy_from, fingerprints_of, overwrite
from poseidon.torch._base.intercept import Intercept
from poseidon.torch._base.members import buffers_of


class _Kept(NamedTuple):
    values: Tensor
    checksum: int
    own_checksum: int


class SharedBuffers:
    def __init__(self, module: nn.Module, comm: Communicator, are_shared: bool) -> None:
        self.are_shared = are_shared
        self._module = module
        self._comm = comm
        self._kept: dict[str, _Kept] = {}
        self._intercepts: list[Intercept] = []

    @property
    def has_kept(self) -> bool:
        return bool(self._kept)

    def tensors(self) -> dict[str, Tensor]:
        return buffers_of(self._module) if self.are_shared else {}

    def fingerprints(self) -> Fingerprints:
        return fingerprints_of(self.tensors())

    def keep(self, root: int, everyones: Sequence[Fingerprints] | None = None) -> None:
        """A collective. It brings those of `root`'s buffers that differ from this worker's, for the next forward."""
        self._forget()
        everyones = everyones or self._comm.allgather("the buffers", self.fingerprints())
        if not (names := differing(everyones)):
            return
        tensors, rank = self.tensors(), self._comm.rank
        copies = [tensors[name] if rank == root else tensors[name].new_empty(tensors[name].shape) for name in names]
        copy_from(self._comm, root, copies)
        found = (
            _Kept(each, everyones[root][k][1], everyones[rank][k][1]) for k, each in zip(names, copies, strict=True)
        )
        self._kept = {name: each for name, each in zip(names, found, strict=True) if each.checksum != each.own_checksum}
        self._intercepts = [_TakesKept(each, self) for each in self._modules_above(self._kept)]

    @engine.uncompiled
    def take_kept(self) -> Fingerprints:
        """A buffer that the script has changed meanwhile, as by loading a state, stays. Returns what all are now."""
        tensors, kept = self.tensors(), self._kept
        fingerprints = fingerprints_of(tensors)
        self._forget()
        with torch.inference_mode():  # A buffer may have been made in it.
            for name in kept.keys() & fingerprints.keys():
                form, checksum = fingerprints[name]
                if checksum == kept[name].own_checksum and tensors[name].shape == kept[name].values.shape:
                    overwrite(tensors[name], kept[name].values)
                    fingerprints[name] = form, kept[name].checksum
        return fingerprints

    def _forget(self) -> None:
        self._kept = {}
        while self._intercepts:
            self._intercepts.pop().remove()

    def _modules_above(self, names: Iterable[str]) -> list[nn.Module]:
        paths = {name.rsplit(".", cut)[0] for name in names for cut in range(name.count(".") + 1)}
        return [each for path, each in self._module.named_modules() if not path or path in paths] if paths else []


class _TakesKept(Intercept):
    """For a forward that passes the wrapper by."""

    def __init__(self, module: nn.Module, buffers: SharedBuffers) -> None:
        super().__init__(module)
        self._buffers = buffers

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if not torch.compiler.is_compiling() and self._buffers.has_kept and engine.is_plain_forward():
            self._buffers.take_kept()
        return Intercept.__call__(self, *args, **kwargs)
