"""Sees to the weights of the Keras models that a loop calls before its first update.

The optimizer would be too late: it learns of the variables when their first gradients have been computed, and never of
a frozen base or a target network. So a model takes the chief's weights at its first eager call under a tape. Any other
call may be the chief's alone, and is only noted for that update.
"""

import collections
import itertools
import re
import weakref
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import keras
import numpy as np
import tensorflow as tf
from tensorflow.python.eager import record
from tensorflow.python.ops.resource_variable_ops import ResourceVariable

from poseidon._arrays import as_bytes
from poseidon._native import Error, checksum
from poseidon._start import communicator
from poseidon.tensorflow._base import writes
from poseidon.tensorflow._base.meeting import Stage, meet
from poseidon.tensorflow._base.patching import Function, around
from poseidon.tensorflow._base.variables import Named, Store, Variable, name_of, plain
from poseidon.tensorflow._batch import combined
from poseidon.tensorflow._weights import preprocessing

waiting: weakref.WeakSet[object] = weakref.WeakSet()
"""The optimizers that have not applied anything yet. Without any, layers are left alone."""
own: weakref.WeakSet[object] = weakref.WeakSet()
"""The models that this worker has fitted by itself. They stay as they are, unless a step calls them."""
is_building = False

_offered: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()
_noted: weakref.WeakKeyDictionary[Any, int] = weakref.WeakKeyDictionary()  # Each with its weights' checksum then.
_added_to: dict[int, tuple[weakref.ref[Any], int]] = {}  # By id: a variable, and its checksum before that.
_depth = 0


def forget() -> None:
    _offered.clear()
    _noted.clear()
    _added_to.clear()


def has_made_equal(variable: Variable) -> bool:
    """What the script has done to it since is its own affair, as when it perturbs the weights for a second pass."""
    return id(variable) in _offered


def _checksum(variable: Variable) -> int:
    return checksum(as_bytes(np.asarray(variable.numpy())))


def _before_adding(variable: Variable) -> int | None:
    reference, value = _added_to.get(id(variable), (None, None))
    return value if reference is not None and reference() is variable else None


def without_passing_changes(variables: Named, everyones: Callable[[Any], Iterable[Any]]) -> Named:
    """Leaves out those that the script has added to, since it may take that away again, as it would noise.

    `everyones` is a collective that returns the workers' words.
    """
    before = {name: value for name, each in variables.items() if (value := _before_adding(plain(each))) is not None}
    changed = {name for names in everyones(list(before)) for name in names}
    if changed:
        mine = {name: before.get(name) or _checksum(each) for name, each in variables.items() if name in changed}
        for theirs in everyones(mine):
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


def _numbered(kinds: Sequence[str]) -> Iterator[str]:
    """Names that match on two workers only if both have as many of a kind."""
    totals, seen = collections.Counter(kinds), collections.Counter[str]()
    for kind in kinds:
        seen[kind] += 1
        yield kind if totals[kind] == 1 else f"{kind} ({seen[kind]} of {totals[kind]})"


def _take_noted() -> dict[str, tuple[Any, int]]:
    noted = list(_noted.items())
    _noted.clear()
    names = _numbered([f"'{_plain_name(layer)}' with {layer.count_params()} parameters" for layer, _ in noted])
    return dict(zip(names, noted, strict=True))


def _checksum_of_model(model: Any) -> int:
    """Without what `adapt` has computed, which may differ by rounding."""
    norms = (each for each in model._flatten_layers() if isinstance(each, keras.layers.Normalization))
    adapted = {id(weight) for each in norms for weight in each.weights}
    weights = {name: each for name, each in _weights_of(model).items() if id(each) not in adapted}
    return hash(tuple(value for _, value in Store(communicator()).fingerprints_of(weights).values()))


def check_start(models: Iterable[Any]) -> Named:
    """Before a first update. Refuses what differs and is past mending, and returns weights that are not."""
    noted = _take_noted()
    states = preprocessing.states([*models, *(layer for layer, _ in noted.values())])
    remedy = "give `adapt` the same data on every worker, or every worker the same vocabulary or statistics"
    mine = {name: ([value], remedy) for name, (_, value) in zip(_numbered([k for k, _ in states]), states, strict=True)}
    if tf.executing_eagerly():
        remedy = (
            "it was called outside the tape, so load it from one file, or make it after `keras.utils.set_random_seed`"
        )
        # Either will do: a call may have moved its statistics, and the script may have loaded it after a trial call.
        for name, (layer, before) in noted.items():
            mine[f"the model {name}"] = [before, _checksum_of_model(layer)], remedy
    communicator().settled()
    everyones = meet(communicator(), Stage.start, {name: value for name, (value, _) in mine.items()})
    (first, expected), *others = everyones.items()
    for name, (_, remedy) in mine.items():
        if all(name in theirs for theirs in everyones.values()):
            for worker in (
                k for k, theirs in others if not any(map(preprocessing.are_alike, expected[name], theirs[name]))
            ):
                between = " and ".join(map(communicator().native.worker_name, (first, worker)))
                raise Error(f"{name} differs between {between}: {remedy}")
    weights = {f"{name}, {k}": each for name, (layer, _) in noted.items() for k, each in _weights_of(layer).items()}
    return {} if tf.executing_eagerly() else weights


def _is_in_eager_step() -> bool:
    return bool(tf.executing_eagerly() and (record.could_possibly_record() or combined.now.step))


def _before_call(call: Function, layer: Any, args: Any, kwargs: Any) -> None:
    global is_building
    is_in_step = _is_in_eager_step()
    if is_in_step and not layer.built:
        is_building = True
        try:
            with keras.StatelessScope():  # It makes the weights, and changes nothing else.
                call(layer, *args, **kwargs)
        finally:
            is_building = False
    if not layer.built or all(id(weight) in _offered for weight in layer.weights):
        return
    if is_in_step:
        _offered.update({id(weight): weight for weight in layer.weights})
        for noted in [each for each in _noted if all(id(weight) in _offered for weight in each.weights)]:
            del _noted[noted]
        communicator().settled()
        weights = without_passing_changes(
            _weights_of(layer), lambda word: meet(communicator(), Stage.changes, word).values()
        )
        Store(communicator()).offer(weights)
        preprocessing.refresh(layer)
    elif layer not in _noted and not (layer in own and tf.executing_eagerly()):
        if not any(map(keras.backend.is_keras_tensor, keras.tree.flatten((args, kwargs)))):
            _noted[layer] = _checksum_of_model(layer)


def install() -> None:
    def note_adding(add: Function, variable: Variable, /, *args: Any, **kwargs: Any) -> Any:
        if waiting and variable.trainable and tf.executing_eagerly() and writes.is_the_scripts():
            inner = plain(variable)
            if not combined.now.is_alone and _before_adding(inner) is None:
                _added_to[id(inner)] = weakref.ref(inner), _checksum(inner)
        return add(variable, *args, **kwargs)

    for owner, name in itertools.product((keras.Variable, ResourceVariable), ("assign_add", "assign_sub")):
        around(owner, name)(note_adding)

    @around(keras.Layer, "__call__")
    def _(call: Function, layer: Any, /, *args: Any, **kwargs: Any) -> Any:
        global _depth
        if not waiting or is_building or combined.now.is_alone:
            return call(layer, *args, **kwargs)
        # A layer may open a tape of its own round its parts.
        if not _depth or _is_in_eager_step():
            _before_call(call, layer, args, kwargs)
        _depth += 1
        try:
            return call(layer, *args, **kwargs)
        finally:
            _depth -= 1
