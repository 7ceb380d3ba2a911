"""Notices when a script is about to evaluate or save a model. It has not been written to say so."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import distributed, nn

from poseidon.torch._base import engine
from poseidon.torch._base.intercept import Intercept


class BeforeForward(Intercept):
    def __init__(self, module: nn.Module, notify: Callable[[nn.Module], None]) -> None:
        super().__init__(module)
        self._notify = engine.uncompiled(notify)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if not torch.compiler.is_compiling():
            self._notify(self.module)
        return Intercept.__call__(self, *args, **kwargs)


def watch(
    show: Callable[[], None], is_model: Callable[[nn.Module], bool], is_layer: Callable[[nn.Module], bool]
) -> None:
    """A module's own hooks would be saved and copied with it, so this wraps PyTorch's functions, for good."""

    def wrap(owner: object, name: str, applies: Callable[..., bool]) -> None:
        original = getattr(owner, name)

        @functools.wraps(original)
        def wrapped(*args: Any, **kwargs: Any) -> Any:
            if not torch.compiler.is_compiling() and applies(*args, **kwargs) and engine.is_plain_forward():
                show()
            return original(*args, **kwargs)

        setattr(owner, name, wrapped)

    wrap(nn.Module, "state_dict", lambda module, *_, **__: is_layer(module))
    wrap(nn.Module, "train", lambda module, mode=True: not mode and is_model(module))
    wrap(distributed, "barrier", lambda *_, **__: True)
