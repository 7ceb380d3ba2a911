"""What DDP's own code and the trainer libraries find as a wrapper's `reducer` and `logger`, in place of PyTorch's."""

import abc
import sys
import types
from collections.abc import Callable
from typing import Any

import torch
from torch import distributed

from poseidon.torch._base import ddp, engine


def say_stepping_aside(reason: str, group: Any) -> None:
    if distributed.get_rank(group) == 0:
        text = f"Poseidon steps aside, and DDP itself averages this model's gradients: {reason}"
        print(f"poseidon: warning: {text}", file=sys.stderr, flush=True)


class ReducerStandIn(ddp.StandIn, abc.ABC):
    """A call that only PyTorch's reducer can honour makes Poseidon *step aside*: it hands the model back to DDP."""

    @abc.abstractmethod
    def prepare_for_backward(self, outputs: object) -> None: ...

    @abc.abstractmethod
    def step_aside(self, reason: str) -> Any:
        """Returns the wrapper, which now has PyTorch's reducer and logger."""

    def _needless(self, *_: object) -> bool:
        """It has to do with DDP's buckets or statistics."""
        return False

    _delay_all_reduce = _push_all_rebuilt_params = _check_reducer_finalized = _needless
    _set_forward_pass_work_handle = _set_ddp_runtime_logging_sample_rate = _needless
    set_runtime_stats_and_log = _needless
    _error: str | None = None
    _iteration = 0

    def prepare_for_forward(self) -> None:
        """Before a forward whose backward is to synchronise."""
        self._iteration += 1

    def _set_static_graph(self) -> None:
        if self._iteration > 0:  # Poseidon needs no such promise, but PyTorch's reducer would refuse it now.
            self.set_error_and_log(text := "_set_static_graph() should be called before training loop starts")
            raise RuntimeError(text)

    def set_error_and_log(self, text: str) -> None:
        self._error = text

    def _rebuild_buckets(self) -> bool:
        """Before every forward that has gradients enabled."""
        return False

    def _get_ddp_logging_data(self) -> object:
        texts = {} if self._error is None else {"error": self._error}
        return types.SimpleNamespace(strs_map=texts, ints_map={"iteration": self._iteration, "has_error": len(texts)})

    def _set_comm_hook_name(self, name: str) -> None:
        """DDP calls this just before it gives its reducer the hook."""
        self.step_aside("it has a communication hook").logger._set_comm_hook_name(name)

    def __getattr__(self, name: str) -> Callable[..., Any]:
        if name.startswith("__") or not hasattr(torch._C._distributed_c10d.Reducer, name):
            raise AttributeError(f"Poseidon's reducer has no attribute '{name}'")

        @engine.uncompiled
        def call(*args: Any) -> Any:
            return getattr(self.step_aside(f"its reducer's {name} has been called").reducer, name)(*args)

        return call
