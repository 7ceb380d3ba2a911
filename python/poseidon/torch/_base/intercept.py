"""Gets between a module and its callers, and leaves no trace for whoever copies, pickles, scripts or compiles it.

It takes the place that `Module.compile` uses, which PyTorch leaves out of a module's state and Dynamo passes by.
"""

from collections.abc import Callable
from typing import Any

from torch import nn

_PLACE = "_compiled_call_impl"


class Intercept:
    def __init__(self, module: nn.Module) -> None:
        self.module = module
        self._inner: Callable[..., Any] | None = vars(module).get(_PLACE)
        vars(module)[_PLACE] = self

    @classmethod
    def is_on(cls, module: nn.Module) -> bool:
        each = vars(module).get(_PLACE)
        while isinstance(each, Intercept) and not isinstance(each, cls):
            each = each._inner
        return isinstance(each, cls)

    @property
    def is_in_place(self) -> bool:
        """`Module.compile` drops it."""
        each = vars(self.module).get(_PLACE)
        while isinstance(each, Intercept) and each is not self:
            each = each._inner
        return each is self

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        """Goes on with the call."""
        call: Callable[..., Any] = self.module._call_impl if self._inner is None else self._inner
        return call(*args, **kwargs)

    def remove(self) -> None:
        """One that has been covered since stays in place."""
        if vars(self.module).get(_PLACE) is self:
            vars(self.module)[_PLACE] = self._inner

    def __reduce__(self) -> tuple[Any, ...]:
        """For the classes that copy their attributes themselves."""
        return type(None), ()
