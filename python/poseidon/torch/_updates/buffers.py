"""A worker trains with its own buffers, such as BatchNorm's statistics, and evaluates with the chief's.

Those come with the chief's updates, so they are of the same step as the shared weights.
"""

import base64
import json
from collections.abc import Mapping

import torch
from torch import Tensor

from poseidon.torch._base.copies import overwrite
from poseidon.torch._base.tensors import as_bytes, checksum, checksums, packed


def _checksums_of(buffers: Mapping[str, Tensor]) -> dict[str, int]:
    return dict(zip(buffers, checksums(list(buffers.values())), strict=True))


class ChiefsBuffers:
    def __init__(self, buffers: Mapping[str, Tensor]) -> None:
        self._at_backward = self._sent = _checksums_of(buffers)
        self._chiefs: dict[str, str] = {}
        self._hidden: list[tuple[Tensor, Tensor, int]] = []
        """Each buffer that is shown, its own values, and the checksum of what it shows."""

    def note_backward(self, buffers: Mapping[str, Tensor]) -> None:
        self._at_backward = _checksums_of(buffers)

    def news(self, buffers: Mapping[str, Tensor]) -> str:
        """For the chief: those that have changed since it was last asked."""
        sent, self._sent = self._sent, _checksums_of(buffers)
        changed = {name: each for name, each in buffers.items() if sent.get(name) != self._sent[name]}
        texts = {
            name: base64.b64encode(as_bytes(packed(each).cpu()).numpy().data).decode() for name, each in changed.items()
        }
        return json.dumps(texts) if texts else ""

    def take(self, news: str) -> None:
        self._chiefs |= json.loads(news or "{}")

    @torch.inference_mode()  # A buffer may have been made in it.
    def show(self, buffers: Mapping[str, Tensor]) -> None:
        """A buffer that the script has changed since backward, as by loading a state, stays."""
        for name, text in self._chiefs.items() if not self._hidden else ():
            buffer, memory = buffers.get(name), bytearray(base64.b64decode(text))
            if (
                buffer is not None
                and 0 < len(memory) == buffer.nbytes
                and checksum(buffer) == self._at_backward.get(name)
            ):
                own = buffer.clone()
                overwrite(buffer, torch.frombuffer(memory, dtype=buffer.dtype).view(buffer.shape))
                self._hidden.append((buffer, own, checksum(buffer)))

    @torch.inference_mode()
    def hide(self) -> None:
        while self._hidden:
            buffer, own, shown = self._hidden.pop()
            if checksum(buffer) == shown:
                overwrite(buffer, own)
