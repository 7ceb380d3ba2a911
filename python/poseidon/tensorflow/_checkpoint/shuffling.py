"""Saves and restores what decides the order of a generator's or a PyDataset's batches, as it is when `fit` starts.

That is the state of Python's and NumPy's generators, and a PyDataset's own generators and permutations.
"""

import random
from typing import Any

import keras
import numpy as np

from poseidon.tensorflow._base.packing import packed, unpacked


def _is_permutation(value: Any) -> bool:
    is_list = isinstance(value, list) or (isinstance(value, np.ndarray) and value.ndim == 1 and value.flags.writeable)
    is_whole = is_list and all(isinstance(each, int | np.integer) for each in value)
    return is_whole and np.array_equal(np.sort(value), np.arange(len(value)))


def _for_json(state: Any) -> Any:
    return (
        {key: _for_json(each) for key, each in state.items()} if isinstance(state, dict) else np.asarray(state).tolist()
    )


def _sources(data: Any) -> dict[str, Any]:
    own = vars(data) if isinstance(data, keras.utils.PyDataset) else {}
    return {"Python's generator": random, "NumPy's generator": np.random, **own}


def state_of(data: Any) -> dict[str, Any]:
    state: dict[str, Any] = {}
    for name, source in _sources(data).items():
        if source is random or isinstance(source, random.Random):
            state[name] = source.getstate()
        elif source is np.random or isinstance(source, np.random.RandomState):
            state[name] = _for_json(source.get_state(legacy=False))
        elif isinstance(source, np.random.Generator):
            state[name] = _for_json(source.bit_generator.state)
        elif _is_permutation(source):
            state[name] = packed(source)
    return state


def restore(data: Any, state: dict[str, Any]) -> None:
    for name, source in _sources(data).items():
        if name not in state:
            continue
        if source is random or isinstance(source, random.Random):
            version, words, gauss = state[name]
            source.setstate((version, tuple(words), gauss))
        elif source is np.random or isinstance(source, np.random.RandomState):
            source.set_state(state[name])
        elif isinstance(source, np.random.Generator):
            source.bit_generator.state = state[name]
        elif _is_permutation(source) and len(order := unpacked(state[name])) == len(source):
            source[:] = order.tolist()
