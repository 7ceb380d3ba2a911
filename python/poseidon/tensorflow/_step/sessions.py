"""For `tf.compat.v1`, whose variables only a Session can read. So `Session.run` sees to the weights, before a step."""

import functools
import itertools
import weakref
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import tensorflow as tf

from poseidon._native import Error
from poseidon.tensorflow._base.variables import Store, Variable, name_of
from poseidon.tensorflow._step.exchange import Exchange

_v1 = tf.compat.v1


class _Steps:
    """The exchanges in one graph. It holds no operation, so that the graph can go."""

    def __init__(self) -> None:
        self.exchanges: dict[str, weakref.ref[Exchange]] = {}  # By the name of each one's token.
        self.started: weakref.WeakSet[Any] = weakref.WeakSet()
        self.needed: dict[tuple[str, ...], list[str]] = {}

    def needed_by(self, operations: Iterable[Any]) -> list[str]:
        found, pending = set(), list(operations)
        while pending:
            operation = pending.pop()
            if operation not in found:
                found.add(operation)
                pending += [*(tensor.op for tensor in operation.inputs), *operation.control_inputs]
        names = {operation.name for operation in found}
        return [name for name in self.exchanges if name in names]

    def run_by(self, graph: Any, fetches: Any) -> list[Exchange]:
        elements = (graph.as_graph_element(each) for each in _elements_of(fetches))
        operations = [getattr(each, "op", each) for each in elements]
        key = tuple(operation.name for operation in operations)
        if key not in self.needed:
            names = self.needed_by(operations)
            if any(a not in self.needed_by(_users_of(graph, b)) for a, b in itertools.pairwise(names)):
                raise Error(
                    "two DistributedOptimizers would exchange at once; run them in separate calls, or order them by "
                    "tf.control_dependencies"
                )
            self.needed[key] = names
        return [exchange for name in self.needed[key] if (exchange := self.exchanges[name]())]


def _users_of(graph: Any, token: str) -> list[Any]:
    """The exchange's first operation, or the `tf.cond` or loop that holds it."""
    return list(graph.get_operation_by_name(token).outputs[0].consumers())


def _elements_of(fetches: Any) -> Iterator[Any]:
    """`tf.nest` would sort the keys, which a MonitoredSession's hooks do not allow."""
    if isinstance(fetches, str | tf.Operation | tf.Tensor | tf.Variable):
        yield fetches
    elif isinstance(fetches, Mapping) or tf.nest.is_nested(fetches):
        parts = fetches.values() if isinstance(fetches, Mapping) else fetches
        for part in parts if isinstance(parts, Iterable) else tf.nest.flatten(parts):
            yield from _elements_of(part)


_graphs: weakref.WeakKeyDictionary[Any, _Steps] = weakref.WeakKeyDictionary()


def statistics() -> list[Variable]:
    return [each for each in _v1.global_variables() if name_of(each).endswith(("moving_mean", "moving_variance"))]


def watch(exchange: Exchange) -> Any:
    """Returns the token that the exchange must start from. It lies outside any `tf.cond`, so that it can be found."""
    _install()
    with tf.init_scope():
        token = tf.constant(0, tf.int64, name="poseidon_token")
    _graphs.setdefault(token.graph, _Steps()).exchanges[token.op.name] = weakref.ref(exchange)
    return token


@functools.cache
def _install() -> None:
    base = _v1.Session.__base__  # InteractiveSession has it too.
    run = base.run

    @functools.wraps(run)
    def run_with_equal_weights(session: Any, fetches: Any, *args: Any, **kwargs: Any) -> Any:
        steps = _graphs.get(session.graph)
        exchanges = steps.run_by(session.graph, fetches) if steps else []
        for exchange in exchanges:
            store = Store(exchange.comm, functools.partial(run, session))
            exchange.comm.settled()
            if steps and session not in steps.started:
                steps.started.add(session)
                variables = session.graph.get_collection(_v1.GraphKeys.GLOBAL_VARIABLES)
                store.make_equal(0, {name_of(each): each for each in variables}, "the chief's weights")
            exchange.has_equal_start = True
            exchange.check_drift(store)
        results = run(session, fetches, *args, **kwargs)
        for exchange in exchanges:
            exchange.note_update(Store(exchange.comm, functools.partial(run, session)))
        return results

    base.run = run_with_equal_weights
