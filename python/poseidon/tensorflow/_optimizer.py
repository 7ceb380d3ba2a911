"""`DistributedOptimizer`, which every script calls."""

import functools
from typing import Any, TypeVar

import keras
import tensorflow as tf

from poseidon._native import Error
from poseidon._start import communicator
from poseidon.tensorflow._base import writes
from poseidon.tensorflow._base.models import inner_of
from poseidon.tensorflow._base.patching import Function, around
from poseidon.tensorflow._batch import batch_norm, losses, metrics
from poseidon.tensorflow._step.distribution import DistributedApply
from poseidon.tensorflow._weights import first_call

Optimizer = TypeVar("Optimizer")


def DistributedOptimizer(optimizer: Optimizer) -> Optimizer:
    """Makes the optimizer apply the mean of the workers' gradients, and returns it.

    It takes one of Keras or of `tf.compat.v1.train`, and serves `model.fit`, a `GradientTape` loop or a Session. The
    workers start from the chief's weights. The session starts here if `poseidon.init` has not been called.
    """
    if not callable(getattr(optimizer, "apply_gradients", None)) or isinstance(optimizer, type):
        raise Error(f"DistributedOptimizer takes an optimizer, as in keras.optimizers.SGD(), but got {optimizer!r:.80}")
    comm = communicator()
    inner = inner_of(optimizer)
    for each in (optimizer, inner):
        if isinstance(getattr(each, "apply", None), _FirstUse):
            del each.apply  # type: ignore[union-attr]
    if not comm.is_asynchronous and isinstance(inner, keras.Optimizer):
        comm.count_steps = functools.partial(int, inner._iterations)
    if not (comm.exchanges and comm.can_talk):
        return optimizer
    if isinstance(optimizer, keras.Optimizer) and keras.backend.backend() != "tensorflow":
        raise Error(f"Keras runs on {keras.backend.backend()} here; set KERAS_BACKEND=tensorflow")
    _install()
    if DistributedApply.of(optimizer) is None:
        DistributedApply(optimizer)
    return optimizer


class _FirstUse:
    """Takes the place of an optimizer's `apply`, and distributes the optimizer when it is first called."""

    def __init__(self, optimizer: Any) -> None:
        self._optimizer = optimizer

    @tf.autograph.experimental.do_not_convert  # type: ignore[misc]
    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return DistributedOptimizer(self._optimizer).apply(*args, **kwargs)


def distribute_at_first_use(optimizer: Any) -> None:
    """A model that is loaded only to predict must neither start the session nor count its steps."""
    optimizer.apply = _FirstUse(optimizer)


@functools.cache
def _install() -> None:
    for module in (batch_norm, first_call, losses, metrics, writes):
        module.install()

    @around(keras.optimizers.LossScaleOptimizer, "__init__")
    def _(build: Function, optimizer: Any, *args: Any, **kwargs: Any) -> None:
        """One may be put round a distributed optimizer later, as `compile` does under mixed_float16."""
        build(optimizer, *args, **kwargs)
        if isinstance(optimizer.inner_optimizer.apply, _FirstUse):
            distribute_at_first_use(optimizer)
        DistributedApply.of(optimizer)

    @around(tf.compat.v1.mixed_precision.MixedPrecisionLossScaleOptimizer, "__init__")
    def _(build: Function, optimizer: Any, opt: Any, *args: Any, **kwargs: Any) -> None:
        if DistributedApply.of(opt):
            raise Error("a worker would skip steps alone; put DistributedOptimizer outside the loss-scaling optimizer")
        build(optimizer, opt, *args, **kwargs)
