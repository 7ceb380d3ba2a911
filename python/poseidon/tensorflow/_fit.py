"""Wraps `compile`, `fit`, `evaluate` and `predict`, since Keras does not tell an optimizer its model."""

import contextlib
import inspect
from collections.abc import Sequence
from typing import Any

import keras
import tensorflow as tf

from poseidon._native import Error
from poseidon._start import communicator
from poseidon._stores import stores_of
from poseidon.tensorflow._base import xla
from poseidon.tensorflow._base.context import Batch, TrainStep, now
from poseidon.tensorflow._base.models import all_instances, optimizers_of
from poseidon.tensorflow._base.patching import Function, around, replaced
from poseidon.tensorflow._batch import metrics
from poseidon.tensorflow._callbacks import files
from poseidon.tensorflow._callbacks.logs import SameLogs
from poseidon.tensorflow._callbacks.weights import SameWeights
from poseidon.tensorflow._checkpoint.callback import Checkpoint
from poseidon.tensorflow._checkpoint.elastic import DealEachEpoch, ElasticDataset
from poseidon.tensorflow._optimizer import DistributedOptimizer, distribute_at_first_use
from poseidon.tensorflow._step.distribution import DistributedApply, distributions_of
from poseidon.tensorflow._step.updates import Updates
from poseidon.tensorflow._weights import first_call, replicated

_ON_SOME = (
    "A model that was loaded, or that has had a DistributedOptimizer, is trained by all workers together. To train a "
    "copy on one worker, build a new model and give it the weights"
)

_fitting: dict[int, SameLogs] = {}  # By the model's id.


def _distributions_for(model: Any) -> list[DistributedApply]:
    """A replicated model that has lost its DistributedOptimizer, in a file or by a new `compile`, gets one back."""
    if not distributions_of(model) and replicated.includes(model):
        for optimizer in optimizers_of(model):
            DistributedOptimizer(optimizer)
    distributions = distributions_of(model)
    if distributions:
        replicated.add(model)
    return distributions


def _batch_size(data: Any) -> Any:
    tensors = (each for each in tf.nest.flatten(data) if tf.is_tensor(each) and each.shape.rank)
    return next((tf.shape(each)[0] for each in tensors), 1)


class _StepFunction:
    """Stands for a model's `train_function` or `test_function`, and makes each step part of the combined batch's."""

    def __init__(self, model: Any, kind: str, make: Function, distributions: Sequence[DistributedApply]) -> None:
        self.distributions = distributions
        self.validation: _StepFunction | None = None
        self._model_id = id(model)
        self._is_training = kind == "train"
        self._is_combined = not (self._is_training and communicator().is_asynchronous)
        self._count = self._samples = 0
        self._run = self._make(model, kind, make, is_own=False)
        # Neither is traced before its first call.
        has_own = self._is_training and communicator().compresses
        self._run_own = self._make(model, kind, make, is_own=True) if has_own else self._run

    def _make(self, model: Any, kind: str, make: Function, is_own: bool) -> Any:
        models_step = getattr(model, f"{kind}_step")

        def step(data: Any) -> Any:
            metrics.watch_users_classes()
            starting = [each for each in self.distributions if not each.has_applied]
            first_call.unused_optimizers.update(starting)
            try:
                # Not by a tensor: the step may be a `tf.function`, whose trace outlives this one.
                with (
                    tf.control_dependencies([tf.numpy_function(self._begin, [_batch_size(data)], tf.bool)]),
                    replaced(now, "model", model if self._is_combined else None),
                    replaced(now, "train_step", TrainStep(tf.compat.v1.get_default_graph(), is_own)),
                ):
                    return models_step(data)
            finally:
                first_call.unused_optimizers.difference_update(starting)

        with replaced(model, "_jit_compile", False), replaced(model, f"{kind}_step", step):
            before = getattr(model, f"{kind}_function")
            make(model, force=True)
            made = getattr(model, f"{kind}_function")
            setattr(model, f"{kind}_function", before)
        return made

    def _begin(self, samples: int) -> bool:
        self._count, self._samples = self._count + 1, int(samples)
        now.batch = Batch(self._samples) if self._is_combined else None
        return True

    def __call__(self, iterator: Any) -> Any:
        self._count = 0
        updates = now.updates if now.updates and now.updates.is_in_own_step else None
        try:
            with replaced(now, "batch", None), replaced(now, "is_alone", False):
                logs = (self._run_own if updates else self._run)(iterator)
        finally:
            if updates:
                updates.is_in_own_step = False
        if updates and self._count:
            updates.end_own_step(self._samples)
        if (same_logs := _fitting.get(self._model_id)) is None:
            return logs
        same_logs.count(self._count, self._samples, logs)
        return same_logs.of_batch(logs) if self._is_training else logs


def _validating_together(model: Any) -> Function:
    """Only the validation within `fit` is of combined batches. A callback may call `evaluate` on the chief alone."""
    evaluate = model.evaluate

    def validate(*args: Any, **kwargs: Any) -> Any:
        if not kwargs.get("_use_cached_eval_dataset"):
            is_within = isinstance(model.test_function, _StepFunction)
            with replaced(model, "test_function", None) if is_within else contextlib.nullcontext():
                return evaluate(*args, **kwargs)
        training = model.make_train_function()
        training.validation = training.validation or _StepFunction(model, "test", type(model).make_test_function, [])
        with replaced(model, "test_function", training.validation):
            return evaluate(*args, **kwargs)

    return validate


def _fit(fit: Function, model: Any, call: inspect.BoundArguments, is_distributed: bool) -> Any:
    given: Any = call.arguments.get("callbacks")
    is_list = isinstance(given, keras.callbacks.CallbackList)
    callbacks = given.callbacks if is_list else keras.tree.flatten(given or [])
    checkpoints = [each for each in callbacks if isinstance(each, Checkpoint)]
    if isinstance(data := call.arguments.get("x"), ElasticDataset):
        if call.arguments.get("steps_per_epoch") or model.steps_per_execution != 1:
            raise Error("an ElasticDataset goes with neither `steps_per_epoch` nor `steps_per_execution`")
        call.arguments["shuffle"] = False  # It has an order of its own.
        callbacks = [DealEachEpoch(data), *callbacks]
    elif not (is_distributed or checkpoints):
        return fit(*call.args, **call.kwargs)
    callbacks = [each for each in callbacks if each not in checkpoints]
    with contextlib.ExitStack() as stack:
        if is_distributed:
            stores_of(communicator()).finish()
            with communicator().all_or_nothing(_ON_SOME):
                mine = (int(call.arguments.get("initial_epoch", 0)), len(checkpoints))
                epochs, counts = zip(*communicator().allgather("the start of fit()", mine), strict=True)
            if len(set(counts)) > 1:
                raise Error("only some workers' fit has a Checkpoint; give it to all, and only the chief will write")
            call.arguments["initial_epoch"] = epochs[0]
            same_logs = _fitting[id(model)] = SameLogs()
            stack.callback(_fitting.pop, id(model), None)
            stack.enter_context(replaced(model, "evaluate", _validating_together(model)))
            updates = Updates(call.arguments.get("epochs", 1))
            stack.enter_context(updates.attached())
            stack.enter_context(replaced(now, "updates", updates))
            callbacks = [same_logs, *files.with_one_writer(callbacks, stack), SameWeights(), updates]
        for checkpoint in checkpoints:
            stack.enter_context(checkpoint.attached(model, data, callbacks))
        ordered = [*callbacks, *checkpoints]  # What is saved is what all the others have left.
        if is_list:
            for callback in (each for each in ordered if each not in given.callbacks):
                callback.set_model(model)
            stack.enter_context(replaced(given, "callbacks", ordered))
        else:
            call.arguments["callbacks"] = ordered
        return fit(*call.args, **call.kwargs)


def _replicate_those_loaded_earlier() -> None:
    """Loading builds the optimizer, which otherwise has variables only once it has trained."""
    for model in all_instances(keras.Model):
        if getattr(getattr(model, "optimizer", None), "built", False) and model.train_function is None:
            replicated.add(model)
            distribute_at_first_use(model.optimizer)


def install() -> None:
    _replicate_those_loaded_earlier()

    @around(keras.Model, "compile")
    def _(compile: Function, model: Any, *args: Any, **kwargs: Any) -> None:
        compile(model, *args, **kwargs)
        if distributions_of(model):
            replicated.add(model)
        elif model.optimizer is not None and replicated.includes(model):
            distribute_at_first_use(model.optimizer)

    @around(keras.Model, "make_train_function")
    def _(make: Function, model: Any, force: bool = False) -> Any:
        distributions = _distributions_for(model)
        if not distributions or (getattr(model.train_function, "distributions", None) == distributions and not force):
            return make(model, force)
        if model.jit_compile:
            xla.warn_once()
        model.train_function = _StepFunction(model, "train", make, distributions)
        return model.train_function

    @around(keras.Model, "fit")
    def _(fit: Function, model: Any, *args: Any, **kwargs: Any) -> Any:
        distributions = _distributions_for(model)
        first_call.unused_optimizers.difference_update(distributions)
        (first_call.local_models.discard if distributions else first_call.local_models.add)(model)
        with replaced(now, "is_alone", not distributions), replaced(now, "updates", None):
            return _fit(fit, model, inspect.signature(fit).bind(model, *args, **kwargs), bool(distributions))

    @around(keras.Model, "evaluate", "predict", "save", "save_weights", "get_weights")
    def _(method: Function, model: Any, *args: Any, **kwargs: Any) -> Any:
        if now.updates:
            now.updates.show_for(model)
        return method(model, *args, **kwargs)

    @around(keras.Model, "evaluate")
    def _(evaluate: Function, model: Any, *args: Any, **kwargs: Any) -> Any:
        """No step trains on its results, so the model's weights may differ between the workers."""
        with replaced(now, "is_alone", True):
            return evaluate(model, *args, **kwargs)

    @around(keras.Model, "predict")
    def _(predict: Function, model: Any, *args: Any, **kwargs: Any) -> Any:
        with replaced(now, "is_alone", now.is_alone or model in first_call.local_models):
            return predict(model, *args, **kwargs)
