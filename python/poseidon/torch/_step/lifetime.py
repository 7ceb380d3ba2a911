"""A model is attached for as long as its wrapper lives, or a graph that the wrapper has made awaits its backward."""

import weakref

from torch import Tensor
from torch.utils._pytree import tree_leaves


class _Hold:
    def __init__(self, wrapper: object) -> None:
        self.wrapper = wrapper


class GraphHolds:
    def __init__(self) -> None:
        self._holds: weakref.WeakSet[_Hold] = weakref.WeakSet()
        self._without_graph: _Hold | None = None

    def add(self, wrapper: object, output: object) -> None:
        hold, leaves = _Hold(wrapper), tree_leaves(output)
        self._holds.add(hold)
        tensors = [each for each in leaves if isinstance(each, Tensor)]
        for node in filter(None, (each.grad_fn for each in tensors)):
            node.metadata.setdefault("poseidon", []).append(hold)  # type: ignore[attr-defined]
        if not tensors and any(each is not None for each in leaves):  # An object may hide them.
            self._without_graph = hold

    def release(self) -> None:
        """After a backward. A script may keep its last loss, and with it the graph, for good."""
        for hold in list(self._holds):
            hold.wrapper = None
        self._holds.clear()
        self._without_graph = None
