"""Wraps and replaces the functions of Keras, which has no hooks for what the workers must do together."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

from tensorflow.python.autograph.impl.api import autograph_artifact

Function = Callable[..., Any]


def _wrap(owner: Any, name: str, wrapper: Function) -> None:
    # In the class that defines the function, or Keras would take the wrapper for a user's override.
    home = next(each for each in getattr(owner, "__mro__", [owner]) if name in vars(each))
    found = vars(home)[name]
    original = found.__func__ if isinstance(found, classmethod) else found

    # AutoGraph must leave the wrapper alone, and yet stay on for the user's code that the wrapper calls.
    @autograph_artifact  # type: ignore[misc]
    @functools.wraps(original, updated=())
    def wrapped(*args: Any, **kwargs: Any) -> Any:
        return wrapper(original, *args, **kwargs)

    setattr(home, name, classmethod(wrapped) if isinstance(found, classmethod) else wrapped)


def around(owner: Any, *names: str) -> Callable[[Function], Function]:
    """Puts the decorated function in the place of a class's or a module's. Its first argument is the original."""

    def install(wrapper: Function) -> Function:
        for name in names:
            _wrap(owner, name, wrapper)
        return wrapper

    return install


@contextlib.contextmanager
def replaced(owner: Any, name: str, value: Any) -> Iterator[None]:
    """Sets an attribute for a while. It avoids `setattr`, through which Keras would track the value."""
    own = vars(owner)
    had, before = name in own, own.get(name)
    own[name] = value
    try:
        yield
    finally:
        if had:
            own[name] = before
        else:
            del own[name]
