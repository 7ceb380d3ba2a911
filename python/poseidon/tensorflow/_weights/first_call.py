"""Gives the chief's weights to the Keras models that a loop calls before its first update.

The optimizer would be too late: it learns of the variables when their first gradients have been computed, and never of
a frozen base or a target network. So a model takes the chief's weights at its first eager call under a tape. Any other
call may be the chief's alone, and is only noted for that update.
"""

import re
import weakref
from collections.abc import Iterable, Sequence
from typing import Any

import keras
import numpy as np
import tensorflow as tf
from tensorflow.python.eager import record
from tensorflow.python.ops.resource_variable_ops import ResourceVariable

from poseidon._arrays import as_bytes
from poseidon._native import Error, checksum
from poseidon._start import communicator
from poseidon.tensorflow._base.context import now
from poseidon.tensorflow._base.meeting import Stage, meet
from poseidon.tensorflow._base.models import layers_in
from poseidon.tensorflow._base.patching import Function, around, replaced
from poseidon.tensorflow._base.variables import Named, Variable, name_of, plain
from poseidon.tensorflow._weights import preprocessing
from poseidon.tensorflow._weights.broadcast import fingerprints_of, try_broadcast

unused_optimizers: weakref.WeakSet[object] = weakref.WeakSet()
"""The optimizers that have not applied anything yet. Without any, layers are left alone."""
local_models: weakref.WeakSet[object] = weakref.WeakSet()
"""The models that this worker has fitted by itself. They stay as they are, unless a step calls them."""

_made_equal: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()
# The models that were called outside an eager step, each with the checksum that its weights had then.
_noted: weakref.WeakKeyDictionary[Any, int] = weakref.WeakKeyDictionary()
_added_to: dict[int, tuple[weakref.ref[Any], int]] = {}  # By id: a variable, and its checksum before an addition.
_depth = 0


def forget() -> None:
    _made_equal.clear()
    _noted.clear()
    _added_to.clear()


def has_made_equal(variable: Variable) -> bool:
    """The script may have changed the variable since on purpose, as when it perturbs weights for a second pass."""
    return id(variable) in _made_equal


def _checksum(variable: Variable) -> int:
    return checksum(as_bytes(np.asarray(variable.numpy())))


def _before_adding(variable: Variable) -> int | None:
    reference, value = _added_to.get(id(variable), (None, None))
    return value if reference is not None and reference() is variable else None


def without_passing_changes(variables: Named) -> Named:
    """A collective. Leaves out the variables that a script has added to, since it may subtract that again, as noise."""
    before = {name: value for name, each in variables.items() if (value := _before_adding(plain(each))) is not None}
    changed = {name for names in meet(Stage.changes, list(before)).values() for name in names}
    if changed:
        mine = {name: before.get(name) or _checksum(each) for name, each in variables.items() if name in changed}
        for theirs in meet(Stage.changes, mine).values():
            for name in (name for name, value in mine.items() if theirs.get(name, value) != value):
                raise Error(
                    f"the script has added to '{name_of(variables[name])}' while the workers' values differed, so it "
                    "cannot take the chief's; make it after `keras.utils.set_random_seed`"
                )
    return {name: each for name, each in variables.items() if name not in changed}


def _plain_name(thing: Any) -> str:
    """Without Keras's counts, which are higher on a worker that has made more models."""
    return re.sub(r"_\d+", "", name_of(thing))


def _weights_of(layer: Any) -> Named:
    return {f"{place} {_plain_name(weight)}": weight for place, weight in enumerate(layer.weights)}


def _by_unique_names(things: Sequence[tuple[str, Any]]) -> dict[str, Any]:
    """Takes each thing's kind. The names match on two workers only if both have as many things of that kind."""
    kinds = [kind for kind, _ in things]
    return {
        kind if kinds.count(kind) == 1 else f"{kind} ({kinds[: k + 1].count(kind)} of {kinds.count(kind)})": thing
        for k, (kind, thing) in enumerate(things)
    }


def _checksum_of_model(model: Any) -> int:
    """Without what `adapt` has computed, which may differ by rounding."""
    adapted = {id(weight) for each in layers_in(model, keras.layers.Normalization) for weight in each.weights}
    weights = {name: each for name, each in _weights_of(model).items() if id(each) not in adapted}
    return hash(tuple(value for _, value in fingerprints_of(weights).values()))


def check_start(models: Iterable[Any]) -> Named:
    """A collective, before a first update. Raises if the step has used a model or a vocabulary that differs.

    A trace has used nothing yet. There it returns the weights of the models that were called, to be made equal.
    """
    noted = _by_unique_names([(f"'{_plain_name(k)}' with {k.count_params()} parameters", k) for k in _noted])
    states = preprocessing.states([*models, *noted.values()])
    remedy = "give `adapt` the same data on every worker, or every worker the same vocabulary or statistics"
    mine = {name: ([state], remedy) for name, state in _by_unique_names(states).items()}
    if tf.executing_eagerly():
        remedy = (
            "it was called outside the tape, so load it from one file, or make it after `keras.utils.set_random_seed`"
        )
        # Either will do: a call may have moved its statistics, and the script may have loaded it after a trial call.
        for name, layer in noted.items():
            mine[f"the model {name}"] = [_noted[layer], _checksum_of_model(layer)], remedy
    _noted.clear()
    everyones = meet(Stage.start, {name: value for name, (value, _) in mine.items()})
    (first, expected), *others = everyones.items()
    for name, (_, remedy) in mine.items():
        if all(name in theirs for theirs in everyones.values()):
            for worker, theirs in others:
                if not any(map(preprocessing.are_alike, expected[name], theirs[name])):
                    between = " and ".join(map(communicator().native.worker_name, (first, worker)))
                    raise Error(f"{name} differs between {between}: {remedy}")
    weights = {f"{name}, {k}": each for name, layer in noted.items() for k, each in _weights_of(layer).items()}
    return {} if tf.executing_eagerly() else weights


def _is_in_eager_step() -> bool:
    return bool(tf.executing_eagerly() and (record.could_possibly_record() or now.batch))


def _before_call(call: Function, layer: Any, args: Any, kwargs: Any) -> None:
    is_in_step = _is_in_eager_step()
    if is_in_step and not layer.built:
        with replaced(now, "is_building", True), keras.StatelessScope():  # It makes the weights, and no other change.
            call(layer, *args, **kwargs)
    if not layer.built or all(id(weight) in _made_equal for weight in layer.weights):
        return
    if is_in_step:
        _made_equal.update({id(weight): weight for weight in layer.weights})
        for noted in [each for each in _noted if all(id(weight) in _made_equal for weight in each.weights)]:
            del _noted[noted]
        try_broadcast(without_passing_changes(_weights_of(layer)))
        preprocessing.refresh(layer)
    elif layer not in _noted and not (layer in local_models and tf.executing_eagerly()):
        if not any(map(keras.backend.is_keras_tensor, keras.tree.flatten((args, kwargs)))):
            _noted[layer] = _checksum_of_model(layer)


def install() -> None:
    @around(keras.Variable, "assign_add", "assign_sub")
    @around(ResourceVariable, "assign_add", "assign_sub")
    def _(add: Function, variable: Variable, /, *args: Any, **kwargs: Any) -> Any:
        if unused_optimizers and variable.trainable and tf.executing_eagerly() and not now.is_updating:
            inner = plain(variable)
            if not now.is_alone and _before_adding(inner) is None:
                _added_to[id(inner)] = weakref.ref(inner), _checksum(inner)
        return add(variable, *args, **kwargs)

    @around(keras.Layer, "__call__")
    def _(call: Function, layer: Any, /, *args: Any, **kwargs: Any) -> Any:
        global _depth
        if not unused_optimizers or now.is_building or now.is_alone:
            return call(layer, *args, **kwargs)
        # A layer may open a tape of its own round its parts.
        if not _depth or _is_in_eager_step():
            _before_call(call, layer, args, kwargs)
        _depth += 1
        try:
            return call(layer, *args, **kwargs)
        finally:
            _depth -= 1
