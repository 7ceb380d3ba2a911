"""Keras has no hooks for what the workers must do together, so its functions are wrapped."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

from tensorflow.python.autograph.impl.api import autograph_artifact

Function = Callable[..., Any]


def around(owner: Any, name: str) -> Callable[[Function], None]:
    """Puts the decorated function in the place of a class's or a module's. It gets that one as its first argument."""

    def install(wrapper: Function) -> None:
        # In the class that defines it, or Keras would take it for a user's override.
        home = next(each for each in getattr(owner, "__mro__", [owner]) if name in vars(each))
        found = vars(home)[name]
        original = found.__func__ if isinstance(found, classmethod) else found

        # AutoGraph must leave the wrapper alone, and yet stay on for the user's code that it calls.
        @autograph_artifact  # type: ignore[misc]
        @functools.wraps(original, updated=())
        def wrapped(*args: Any, **kwargs: Any) -> Any:
            return wrapper(original, *args, **kwargs)

        setattr(home, name, classmethod(wrapped) if isinstance(found, classmethod) else wrapped)

    return install


@contextlib.contextmanager
def replaced(owner: Any, name: str, value: Any) -> Iterator[None]:
    """For a while. Keras would track what is set in the usual way."""
    own = vars(owner)
    had, before = name in own, own.get(name)
    own[name] = value
    try:
        yield
    finally:
        own.update({name: before}) if had else own.pop(name)
