"""A model's buffers, which are the chief's when a forward starts. runtime/step/shared_buffers.h moves them.

A forward that trains asks the chief for them. Evaluation must send nothing, so the end of each backward also brings the
chief's, which are *kept* aside while the worker still has its own. The next forward of any kind takes those.
"""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, nn

from poseidon import _native
from poseidon._fingerprints import Fingerprints
from poseidon.torch._base import cuda, engine
from poseidon.torch._base.copies import form_of, overwrite
from poseidon.torch._base.intercept import Intercept
from poseidon.torch._base.members import buffers_of
from poseidon.torch._base.tensors import as_bytes, export, is_plain, packed


class SharedBuffers:
    def __init__(self, module: nn.Module, native: _native.SharedBuffers, are_shared: bool) -> None:
        self.are_shared = are_shared
        self.has_kept = False
        self._module = module
        self._native = native
        self._is_attached = True

        # As last declared.
        self._tensors: dict[str, Tensor] = {}
        self._values: list[Tensor] = []
        """Each is the buffer itself, or a copy if that is not contiguous."""
        self._layout: list[object] = []
        self._gpu: int | None = None

        self._intercepts: list[Intercept] = []
        self._intercepted: list[int] = []
        """The buffers that those lie above, by their places."""

    def tensors(self) -> dict[str, Tensor]:
        return buffers_of(self._module) if self.are_shared else {}

    def _declare(self) -> int | None:
        """Returns the handle of the current stream."""
        tensors = self.tensors()
        values = [each if is_plain(each) and not each.is_conj() else packed(each) for each in tensors.values()]
        layout: list[object] = [*tensors, *[(each.data_ptr(), each.shape, each.dtype) for each in values]]
        if layout != self._layout:
            gpus = [cuda.index_of(each) for each in values]
            arrays = (export(as_bytes(each.data)) for each in values)
            self._native.declare(list(zip(tensors, map(form_of, values), arrays, gpus, strict=True)))
            self._layout, self._gpu, self._intercepted = layout, next((k for k in gpus if k is not None), None), []
        self._tensors, self._values = tensors, values
        return cuda.stream_handle(self._gpu)

    def prepare_to_keep(self) -> None:
        self._native.sum(self._declare())
        if not all(each.is_in_place for each in self._intercepts):
            self._intercepted = []

    def note_kept(self) -> None:
        """The intercepts stay from step to step, since a GPU idles while this runs."""
        kept = self._native.kept()
        self.has_kept = bool(kept)
        if kept and kept != self._intercepted:
            self._remove_intercepts()
            names = list(self._tensors)
            self._intercepts = [_TakesKept(each, self) for each in self._modules_above(names[k] for k in kept)]
            self._intercepted = kept

    def keep(self, root: int) -> None:
        """A collective. It brings those of `root`'s buffers that differ from this worker's, for the next forward."""
        self.prepare_to_keep()
        self._native.keep(root)
        self.note_kept()

    @engine.uncompiled
    def take_kept(self) -> int | None:
        """A buffer that the script has changed meanwhile, as by loading a state, stays.

        Returns a checksum of what all are now, or None if there are none.
        """
        taken = self._native.take_kept(self._declare())
        self.has_kept = False
        tensors = list(self._tensors.values())
        if copied := [place for place in taken if self._values[place] is not tensors[place]]:
            with torch.inference_mode():  # A buffer may have been made in it.
                for place in copied:
                    overwrite(tensors[place], self._values[place])
        if not self._is_attached:
            self._remove_intercepts()
        return self._native.checksum() if tensors else None

    def fingerprints(self) -> Fingerprints:
        """As `take_kept` has left them."""
        return self._native.fingerprints()

    def detach(self) -> None:
        """What is kept still goes to the module's next forward."""
        self._is_attached = False
        if not self.has_kept:
            self._remove_intercepts()

    def _remove_intercepts(self) -> None:
        while self._intercepts:
            self._intercepts.pop().remove()

    def _modules_above(self, names: Iterable[str]) -> list[nn.Module]:
        paths = {name.rsplit(".", cut)[0] for name in names for cut in range(name.count(".") + 1)}
        return [each for path, each in self._module.named_modules() if not path or path in paths]


class _TakesKept(Intercept):
    """For a forward that passes the wrapper by."""

    def __init__(self, module: nn.Module, buffers: SharedBuffers) -> None:
        super().__init__(module)
        self._buffers = buffers

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if not torch.compiler.is_compiling() and self._buffers.has_kept and engine.is_plain_forward():
            self._buffers.take_kept()
        return Intercept.__call__(self, *args, **kwargs)
