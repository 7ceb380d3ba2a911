"""Compares the weights of a `tf.compat.v1` graph round each `Session.run`, since only a Session can read them."""

import functools
import itertools
import weakref
from collections.abc import Iterable
from typing import Any

import tensorflow as tf
from tensorflow.python.client.session import _FetchMapper

from poseidon._native import Error
from poseidon.tensorflow._base.graphs import needed_by
from poseidon.tensorflow._base.patching import Function, around, replaced
from poseidon.tensorflow._base.variables import Variable, name_of
from poseidon.tensorflow._step.replica import Replica
from poseidon.tensorflow._weights.broadcast import broadcast

_v1 = tf.compat.v1


class _Graph:
    """The replicas whose exchanges are in one graph. It holds no operation, so that the graph can go."""

    def __init__(self) -> None:
        self.replicas: dict[str, weakref.ref[Replica]] = {}  # By the name of each one's token.
        self.started: weakref.WeakSet[Any] = weakref.WeakSet()
        self.needed: dict[tuple[str, ...], list[str]] = {}

    def _tokens_needed_by(self, operations: Iterable[Any]) -> list[str]:
        names = {operation.name for operation in needed_by(operations)}
        return [name for name in self.replicas if name in names]

    def run_by(self, graph: Any, fetches: Any) -> list[Replica]:
        with graph.as_default():
            operations = [getattr(each, "op", each) for each in _FetchMapper.for_fetch(fetches).unique_fetches()]
        key = tuple(operation.name for operation in operations)
        if key not in self.needed:
            names = self._tokens_needed_by(operations)
            if any(a not in self._tokens_needed_by(_users_of(graph, b)) for a, b in itertools.pairwise(names)):
                raise Error(
                    "two DistributedOptimizers would exchange at once; run them in separate calls, or order them by "
                    "tf.control_dependencies"
                )
            self.needed[key] = names
        return [replica for name in self.needed[key] if (replica := self.replicas[name]())]


def _users_of(graph: Any, token: str) -> list[Any]:
    """The exchange's first operation, or the `tf.cond` or loop that holds it."""
    return list(graph.get_operation_by_name(token).outputs[0].consumers())


_graphs: weakref.WeakKeyDictionary[Any, _Graph] = weakref.WeakKeyDictionary()


def statistics() -> list[Variable]:
    return [each for each in _v1.global_variables() if name_of(each).endswith(("moving_mean", "moving_variance"))]


def watch(replica: Replica) -> Any:
    """Returns the token that the exchange must start from. It lies outside any `tf.cond`, so that it can be found."""
    _install()
    with tf.init_scope():
        token = tf.constant(0, tf.int64, name="poseidon_token")
    _graphs.setdefault(token.graph, _Graph()).replicas[token.op.name] = weakref.ref(replica)
    return token


@functools.cache
def _install() -> None:
    @around(_v1.Session, "run")  # InteractiveSession shares it.
    def _(run: Function, session: Any, fetches: Any, *args: Any, **kwargs: Any) -> Any:
        graph, run = _graphs.get(session.graph), functools.partial(run, session)
        replicas = graph.run_by(session.graph, fetches) if graph else []
        for replica in replicas:
            replica.comm.settled()
            if graph and session not in graph.started:
                graph.started.add(session)
                variables = session.graph.get_collection(_v1.GraphKeys.GLOBAL_VARIABLES)
                broadcast("the chief's weights", {name_of(each): each for each in variables}, run=run)
            with replaced(replica, "run", run):
                replica.check_weights()
        results = run(fetches, *args, **kwargs)
        for replica in replicas:
            with replaced(replica, "run", run):
                replica.note_update()
        return results
