"""One parameter's gradient, on its way from autograd through the exchange and into `.grad`.

During a backward that synchronises, `.grad` keeps its old value, the *base*. What autograd brings is set aside and
sent, and at the end its mean is added to the base. The base itself travels only if it differs between the workers, as
it does after `no_sync`. So `.grad` ends as the mean of what each worker's would have been.
"""

import itertools
import weakref
from collections.abc import Callable
from typing import Protocol

import torch
from torch import Tensor

from poseidon import _native
from poseidon._native import FactorKind
from poseidon._rows import RowHistory
from poseidon.torch._base import cuda, ddp, engine
from poseidon.torch._base.tensors import export, gradient_type, is_plain, real, type_name
from poseidon.torch._gradients.accumulation import Factors, KeptFactors
from poseidon.torch._gradients.delivery import put_mean
from poseidon.torch._gradients.hooks import UserHooks
from poseidon.torch._gradients.sums import DenseSums, plus

_slots: dict[int, "Slot"] = {}


def slot_of(parameter: Tensor) -> "Slot | None":
    return _slots.get(id(parameter))


class Owner(Protocol):
    overlaps: bool

    @property
    def syncs(self) -> bool: ...

    @property
    def is_training(self) -> bool: ...

    def enter_backward(self, syncs: bool) -> None: ...


def _copy_of(factor: Tensor) -> Tensor:
    return factor.detach().clone(memory_format=torch.contiguous_format)


class Slot:
    def __init__(self, parameter: Tensor, kind: FactorKind, owner: Owner) -> None:
        self._others: weakref.WeakSet[Owner] | None = None
        if (earlier := slot_of(parameter)) is not None:
            for holder in earlier._holders:
                if holder is not owner:
                    self.share_with(holder)
            earlier.detach()
        _slots[id(parameter)] = self
        self.parameter = parameter
        self.shape = parameter.shape
        self.kind = kind
        self.accumulator = engine.accumulator_of(parameter)
        self.history = RowHistory()
        self.route: tuple[_native.Model, int] | None = None
        self.goes_by_factors: bool | None = None
        """Before the first plan, only a checkpoint can tell."""
        self.owner = owner
        self._dtype = gradient_type(parameter)
        self._device = parameter.device
        self._streams = cuda.Streams(cuda.index_of(parameter))
        self._sums = DenseSums(parameter)
        self._handles = [self.accumulator.register_prehook(self._before), self.accumulator.register_hook(self._after)]
        self._hooks = UserHooks(parameter, self._handles)
        self.was_reached = False
        """Whether a backward has reached the model since the parameter's last update."""
        self._last_arrivals = 1
        self._comes_whole = True
        """Whether the gradient has come in one part in every backward so far. A later part costs a second round."""
        self.base_is_local = False
        self._kept = KeptFactors()
        self._hidden_base: tuple[Tensor | None] | None = None
        self._is_announced = False
        self._mixed_steps = 0
        self._rows = 0
        self.forget_backward()

    def forget_backward(self) -> None:
        self.sparse: Tensor | None = None
        self._dense: Tensor | None = None
        self._factors: Factors = []
        self._graph: Tensor | None = None
        self._buffer: Tensor | None = None
        self._mean: Tensor | None = None
        self._arrivals = 0
        self._parts = 0
        self._is_mixed = False
        self._base_has_left = False

    def share_with(self, holder: Owner) -> None:
        self._others = self._others or weakref.WeakSet()
        self._others.add(holder)

    @property
    def _holders(self) -> tuple[Owner, ...]:
        """Every wrapper whose module has the parameter."""
        return (self.owner,) if self._others is None else (self.owner, *self._others)

    @property
    def is_attached(self) -> bool:
        return bool(self._handles)

    @property
    def is_current(self) -> bool:
        """A conversion gives a parameter a new accumulator, even if it is converted back."""
        now = self.parameter
        is_alike = self.is_attached and (gradient_type(now), now.shape) == (self._dtype, self.shape)
        return is_alike and now.device == self._device and engine.accumulator_of(now) is self.accumulator

    def detach(self) -> None:
        if self.is_attached:
            del _slots[id(self.parameter)]
        while self._handles:
            self._handles.pop().remove()

    # The plan

    def describe(self, name: str) -> tuple[str, str, list[int], FactorKind, int]:
        values = real(torch.empty(self.shape, dtype=self._dtype, device="meta"))
        return name, type_name(values.dtype), list(values.shape), self.kind, self.history.plan()

    def follow(self, model: _native.Model, index: int, scheme: str) -> None:
        self.route = (model, index)
        self.goes_by_factors = scheme == "sfb"

    def count_rows(self) -> None:
        """Once a step. A dense part that keeps coming beside the factors, as from an L2 term, makes them a waste."""
        if self._arrivals:
            if self.goes_by_factors:
                self._mixed_steps = self._mixed_steps + 1 if self._is_mixed else 0
            self.history.note(0 if self._is_mixed or self._mixed_steps >= 4 else self._rows)
            self._last_arrivals = self._arrivals
        self._rows = 0

    # Forward and backward

    @property
    def is_under_ddp(self) -> bool:
        return bool(ddp.wrappers_of(self.parameter))

    @property
    def _syncs(self) -> bool:
        syncs = self.owner.syncs if self._others is None else all(holder.syncs for holder in self._holders)
        for each in ddp.wrappers_of(self.parameter):
            syncs = syncs and each.require_backward_grad_sync
        return syncs

    def _enter_backward(self) -> bool:
        """Returns whether this backward synchronises the parameter."""
        syncs = self._syncs
        for holder in self._holders:
            holder.enter_backward(syncs and holder is self.owner)
        return syncs

    def _enter_stream(self) -> int:
        return self._streams.enter((self._dense, self._buffer, self._mean, *itertools.chain(*self._factors)))

    def offer_input(self, x: Tensor) -> None:
        if self.route and self.goes_by_factors and self.owner.is_training and self._syncs and is_plain(x):
            model, index = self.route
            model.push_input(index, export(x.detach()), cuda.stream_handle(self._streams.gpu))

    def take_factors(self, x: Tensor, dy: Tensor) -> bool:
        """Returns False if autograd must multiply them out. Before the first plan, they are kept if they are small."""
        syncs = self._enter_backward()
        if not self.is_attached or self._hooks.need_gradient(syncs):
            return False
        self._rows += len(dy)
        is_wanted = self.goes_by_factors
        if is_wanted is None:
            is_wanted = 2 * sum(a.numel() + b.numel() for a, b in [*self._factors, (x, dy)]) <= self.shape.numel()
        if not (is_wanted or (syncs and self._sums.can_multiply(dy))):
            return False
        # Leaving now, the gradient travels while the layer computes that of its input.
        may_send = self.owner.overlaps and self.route is not None and self._buffer is None
        leaves = may_send and self._comes_whole and syncs
        self._parts += syncs
        self._enter_stream()
        if is_wanted:
            # The user and other nodes may reuse both, so what has to wait is copied.
            x, dy = (each.detach() if leaves and is_plain(each) else _copy_of(each) for each in (x, dy))
            self._factors.append((x, dy))
        else:
            self._dense = self._sums.add_product(self._dense, self.kind, x, dy)
        if leaves:
            self.send()
        return True

    @engine.uncompiled
    def _before(self, gradients: tuple[Tensor | None]) -> None:
        self._is_announced = True
        syncs = self._enter_backward()
        if not self.is_attached:
            return
        self._hooks.hide(syncs)
        self._enter_stream()
        if self.is_under_ddp and not self._factors:
            return
        if syncs:
            self._hidden_base, self.parameter.grad = (self.parameter.grad,), None
        else:
            self._accumulate_locally(has_dense=gradients[0] is not None)

    @engine.uncompiled
    def _after(self, _: object, gradients: tuple[Tensor | None]) -> None:
        was_announced, self._is_announced = self._is_announced, False
        if not was_announced:
            self._recover(gradients[0])
        self._hooks.show()
        if self._hidden_base is None:
            return
        new = self.parameter.grad
        (self.parameter.grad,), self._hidden_base = self._hidden_base, None
        if new is not None and new.requires_grad:
            self._graph = new if self._graph is None else self._graph + new
        # What autograd leaves may share its memory with a gradient that is still in use.
        if new is not None and new.is_sparse:
            self.sparse = plus(self.sparse, new.detach().clone())
        elif new is not None:
            self._dense = self._sums.add(self._dense, new)
        self._parts += new is not None
        self._comes_whole &= self._parts <= 1
        # Reentrant checkpoints that share a weight bring its gradient in parts.
        self._arrivals += 1
        if self._arrivals == self._last_arrivals and self.owner.overlaps:
            self.send()

    def _recover(self, new: Tensor | None) -> None:
        """PyTorch 2.8 drops the first hook if a custom Function saves the parameter under a checkpoint.

        The gradient has then gone into the base, which so becomes this worker's own.
        """
        syncs = self._enter_backward()
        if self.is_attached:
            self._handles[0] = self.accumulator.register_prehook(self._before)
        self.base_is_local = True
        self._enter_stream()
        if not syncs:
            self._accumulate_locally(has_dense=new is not None)
        elif self._base_has_left and new is not None:
            self._dense = self._sums.add(self._dense, new.to_dense())

    @torch.no_grad()
    def _accumulate_locally(self, has_dense: bool) -> None:
        self.base_is_local = True
        factors, self._factors = self._factors, []
        if factors:
            base = gradient = self.parameter.grad
            if gradient is None or gradient.is_sparse:
                zeros = torch.zeros_like(self.parameter, dtype=self._dtype)
                gradient = self.parameter.grad = zeros if base is None else zeros.add_(base)
            self._kept.add(gradient, self.kind, factors, is_new=base is None)
        if has_dense:
            self._kept.forget()

    # The exchange

    @property
    def awaits_mean(self) -> bool:
        """Whether the running backward has brought a gradient that `.grad` does not show yet."""
        return self._arrivals > 0

    @property
    def has_unsent(self) -> bool:
        return self._dense is not None or bool(self._factors)

    def unsent_base(self) -> Tensor | None:
        """A sparse base always travels, so it joins `sparse` here."""
        base = self.parameter.grad
        if base is None or self._base_has_left:
            return None
        if not base.is_sparse:
            return base
        self.sparse = plus(self.sparse, base.detach().clone())
        self._base_has_left = True
        return None

    @torch.no_grad()
    def send(self, with_base: bool | None = None) -> None:
        """Once in each round. By default, the base goes along if it is known to be this worker's own."""
        if self.route is None or self._buffer is not None:
            return
        stream = self._enter_stream()
        dense, factors, base = self._dense, self._factors, self.parameter.grad
        self._dense, self._factors = None, []
        with_base = self.base_is_local if with_base is None else with_base
        if with_base and self.is_attached and base is not None and not base.is_sparse and not self._base_has_left:
            self._base_has_left = True
            if (earlier := self._kept.of(base)) is not None:
                factors = earlier + factors
            else:
                dense = self._sums.add(dense, base)
        self._is_mixed |= dense is not None and bool(self.goes_by_factors)
        model, index = self.route
        buffer = self._sums.lease() if dense is None else dense
        pairs = [(export(x), export(dy)) for x, dy in factors]
        allows_tf32 = self._streams.gpu is not None and cuda.allows_tf32()
        model.push(index, export(buffer), dense is not None, pairs, allows_tf32, stream)
        self._buffer = buffer

    def receive(self) -> None:
        if self.route is None or self._buffer is None:
            return
        model, index = self.route
        if model.wait(index, self._enter_stream()):
            self._mean = plus(self._mean, self._buffer)
        self._buffer = None

    def deliver(self, sparse_mean: Tensor | None) -> list[Callable[[], object]]:
        """Puts the result in `.grad`. Returns the user's hooks that are now due."""
        self._enter_stream()
        mean = self._mean if sparse_mean is None else plus(self._mean, sparse_mean)
        self.base_is_local = False
        self._kept.forget()
        if not self.is_attached:
            return []
        base = self.parameter.grad
        if mean is not None:
            put_mean(self.parameter, mean, self._graph, self._base_has_left)
        elif self._base_has_left and base is not None and not base.is_sparse:
            self.parameter.grad = None  # Only workers without samples had one.
        is_new = mean is not None or (self.is_under_ddp and self.parameter.grad is not None)
        return self._hooks.due() if is_new else []
