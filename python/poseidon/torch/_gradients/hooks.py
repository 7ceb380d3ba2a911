"""The user's hooks that follow the accumulation of a parameter's gradient. They may step an optimizer, so in a backward
that synchronises they are hidden from autograd, and run once `.grad` holds the mean.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from torch import Tensor
from torch.utils.hooks import RemovableHandle

from poseidon.torch._base import engine

_Hooks = dict[int, Callable[..., Any]]


def _others(ours: RemovableHandle) -> _Hooks:
    return {key: hook for key, hook in engine.hooks_beside(ours).items() if key != ours.id}


def _steps_in_backward(hook: Callable[..., Any]) -> bool:
    """DDP drops this hook of PyTorch's, and steps those optimizers itself. So they do not step under `no_sync`."""
    return getattr(hook, "__module__", None) == "torch.distributed.optim.apply_optimizer_in_backward"


def _step_optimizers(parameter: Tensor) -> None:
    for optimizer in engine.in_backward_optimizers(parameter):
        optimizer.step()
    parameter.grad = None


class UserHooks:
    def __init__(self, parameter: Tensor, ours: Sequence[RemovableHandle]) -> None:
        """`ours` are the slot's own hooks, before and after the accumulator."""
        self._parameter = parameter
        self._ours = ours
        self._after = engine.hooks_beside(ours[1])
        self.hidden: list[tuple[_Hooks, _Hooks]] = []

    def need_gradient(self, syncs: bool) -> bool:
        """Whether one of them must get the gradient from autograd, which factors would keep from it."""
        if engine.tensor_hooks(self._parameter) or self.may_change_gradient():
            return True
        return not syncs and bool(engine.accumulation_hooks(self._parameter) or self._on_accumulator())

    def may_change_gradient(self) -> bool:
        """Whether one of them gets it on its way into the accumulator, perhaps after the slot has seen it."""
        return len(engine.hooks_beside(self._ours[0])) > 1

    def _on_accumulator(self) -> list[Callable[..., Any]]:
        return [hook for hook in _others(self._ours[1]).values() if not _steps_in_backward(hook)]

    def _are_none(self) -> bool:
        return len(self._after) == 1 and not engine.accumulation_hooks(self._parameter)

    def hide(self, syncs: bool) -> None:
        if self._are_none():
            return
        on_tensor, on_accumulator = engine.accumulation_hooks(self._parameter), _others(self._ours[1])
        hidden = {key: hook for key, hook in on_accumulator.items() if syncs or _steps_in_backward(hook)}
        self.hidden = [(self._after, hidden), (on_tensor, dict(on_tensor) if syncs else {})]
        for home, hooks in self.hidden:
            for key in hooks:
                del home[key]

    def show(self) -> None:
        while self.hidden:
            home, hooks = self.hidden.pop()
            home.update(hooks)

    def due(self) -> list[Callable[[], object]]:
        """In autograd's order."""
        parameter = self._parameter
        optimizers = engine.in_backward_optimizers(parameter)
        if self._are_none() and not optimizers:
            return []
        calls: list[Callable[[], object]] = [
            *(partial(hook, parameter) for hook in engine.accumulation_hooks(parameter).values()),
            *(partial(hook, (), (parameter.grad,)) for hook in self._on_accumulator()),
        ]
        return [*calls, partial(_step_optimizers, parameter)] if optimizers else calls
