"""One parameter's gradient, on its way from autograd to the runtime, and back into `.grad`.

During a backward that synchronises, `.grad` keeps its old value, the *base*. What autograd brings is set aside and
sent, and at the end its mean is added to the base. The base itself travels only if it differs between the workers, as
it does after `no_sync`. So `.grad` ends as the mean of what each worker's would have been.

A model may have thousands of small parameters, so the two hooks and `deliver` do as little as they can.
"""

import abc
import weakref
from collections.abc import Callable, Sequence

import torch
from torch import Tensor
from torch.autograd.graph import Node

from poseidon import _replica
from poseidon._native import FactorKind
from poseidon.torch._base import cuda, ddp, engine
from poseidon.torch._base.tensors import export, gradient_type, is_plain, real, type_name
from poseidon.torch._gradients.accumulation import Factors, KeptFactors
from poseidon.torch._gradients.delivery import put_mean
from poseidon.torch._gradients.hooks import UserHooks
from poseidon.torch._gradients.sparse import from_rows, rows_of
from poseidon.torch._gradients.states import (
    COLLECTING,
    DIVERTED,
    IDLE,
    SENT,
    SENT_WITH_BASE,
    UNDISTURBED,
    Accumulator,
    Pending,
)
from poseidon.torch._gradients.sums import DenseSums, plus
from poseidon.torch._gradients.syncing import DdpRule, SyncRule, all_agree

_slots: dict[int, "Slot"] = {}


def slot_of(parameter: Tensor) -> "Slot | None":
    return _slots.get(id(parameter))


class Owner(_replica.Replica):
    """What a slot needs of its model."""

    overlaps = True
    """Whether gradients leave during backward. Only the benchmarks' ablation turns it off."""
    is_attached = True
    keeps_gradients = False
    """Whether the workers exchange updates, so that every backward is as under `no_sync`."""
    needs_all_factors: bool
    """Whether the settings force them, or a trace is to time their products."""
    backwards = 0
    """How many have reached the model."""
    syncing_backward: int | None = None
    """The running backward, once it has entered the model and is known to synchronise it."""
    last_backward: int | None = None
    """The last that has entered the model."""
    module: torch.nn.Module
    rule: SyncRule | DdpRule

    @abc.abstractmethod
    def enter_backward(self, syncs: bool) -> None: ...


def _copy_of(factor: Tensor) -> Tensor:
    return factor.detach().clone(memory_format=torch.contiguous_format)


class Slot(_replica.Slot):
    def __init__(self, parameter: Tensor, kind: FactorKind, reason: str, owner: Owner) -> None:
        super().__init__()
        self._others: weakref.WeakSet[Owner] | None = None
        if (earlier := slot_of(parameter)) is not None:
            for holder in earlier._holders:
                if holder is not owner:
                    self.share_with(holder)
            earlier.detach()
        _slots[id(parameter)] = self
        self.parameter = parameter
        self.kind = kind
        self.why_no_factors = f"no factors: {reason}"
        self.owner = owner
        self.sums = DenseSums(parameter)
        self._streams = cuda.Streams(cuda.index_of(parameter))
        self.accumulator = engine.accumulator_of(parameter)
        self._handles = [self.accumulator.register_prehook(self._before), self.accumulator.register_hook(self._after)]
        self._hooks = UserHooks(parameter, self._handles)

        # What earlier steps have shown.
        self.updated_at = owner.backwards
        self._last_arrivals = 0
        """A gradient leaves with as many arrivals as the last one had. The first waits for the end of backward."""
        self._comes_whole = True
        """Whether the gradient has come in one part in every backward, so that it can leave with its first."""
        self.base_is_local = False
        self._kept = KeptFactors()
        self._precision: tuple[torch.dtype, bool] | None = None
        """The factors' type, and whether TF32 may multiply them."""

        # The running backward.
        self.pending: Pending | None = None
        self._state = IDLE
        self._hidden_base: Tensor | None = None

    def share_with(self, holder: Owner) -> None:
        self._others = self._others or weakref.WeakSet()
        self._others.add(holder)

    @property
    def _holders(self) -> tuple[Owner, ...]:
        """Every wrapper whose module has the parameter."""
        return (
            (self.owner,)
            if self._others is None
            else (self.owner, *(each for each in self._others if each.is_attached))
        )

    @property
    def is_attached(self) -> bool:
        return bool(self._handles)

    def is_current(self, accumulator: Node | None) -> bool:
        """Takes the parameter's present accumulator, unless it is frozen. Any conversion makes a new one."""
        now, sums = self.parameter, self.sums
        is_same = now.device == sums.device if accumulator is None else accumulator is self.accumulator
        return is_same and bool(self._handles) and gradient_type(now) is sums.dtype and now.shape == sums.shape

    def detach(self) -> None:
        if self.is_attached:
            del _slots[id(self.parameter)]
        while self._handles:
            self._handles.pop().remove()

    def describe(self) -> tuple[str, list[int], FactorKind]:
        values = real(torch.empty(self.sums.shape, dtype=self.sums.dtype, device="meta"))
        return type_name(values.dtype), list(values.shape), self.kind

    @property
    def was_reached(self) -> bool:
        """Whether a backward has reached the model since the parameter's last update."""
        return self.owner.backwards > self.updated_at

    @property
    def awaits_mean(self) -> bool:
        """Whether the running backward has brought a gradient that `.grad` does not show yet."""
        return self.pending is not None and self.pending.arrivals > 0

    @property
    def is_under_ddp(self) -> bool:
        return bool(ddp.wrappers_of(self.parameter))

    # From autograd

    def _syncs(self) -> bool:
        syncs = all_agree([holder.rule for holder in self._holders])
        for each in ddp.wrappers_of(self.parameter):
            syncs = syncs and each.require_backward_grad_sync
        return syncs

    def _will_sync(self) -> bool:
        rule = self.owner.rule
        return rule.is_in_forward if isinstance(rule, DdpRule) else self._syncs()

    def _enter_backward(self) -> bool:
        """Returns whether this backward synchronises the parameter."""
        has_one_wrapper = self._others is None and id(self.parameter) not in ddp.wrappers
        if has_one_wrapper and self.owner.syncing_backward == engine.backward_id():
            return True
        syncs = self._syncs()
        self.owner.enter_backward(syncs)
        for holder in self._holders[1:]:
            holder.enter_backward(False)
        return syncs and not self.owner.keeps_gradients

    def _enter(self) -> tuple[Pending, int | None]:
        """Returns the running backward's state, which the current stream may then use, and that stream's handle."""
        if (pending := self.pending) is None:
            pending = self.pending = Pending()
        if self._streams.gpu is None:
            return pending, None
        return pending, self._streams.enter(pending.dense_tensors)

    def offer_input(self, x: Tensor) -> None:
        if self.scheme and self.goes_by_factors and self.owner.module.training and self._will_sync() and is_plain(x):
            self.owner.add_input(self.key, export(x.detach()), cuda.stream_handle(self._streams.gpu))

    def take_factors(self, x: Tensor, dy: Tensor) -> bool:
        """Returns False if autograd must multiply them out. Before the first plan, they are kept if they are small."""
        syncs = self._enter_backward()
        if not self.is_attached or self._hooks.need_gradient(syncs):
            return False
        is_lookup_of_tied = self.kind == FactorKind.tied and not x.is_floating_point()
        self.owner.count_rows(self.key, -(-dy.numel() // sum(self.sums.shape)) if is_lookup_of_tied else len(dy))
        pending, stream = self._enter()
        if (
            not is_lookup_of_tied
            and (precision := (dy.dtype, stream is not None and cuda.allows_tf32())) != self._precision
        ):
            self._precision = precision
            self.owner.expect_factors(self.key, type_name(dy.dtype), precision[1])
        is_wanted = False if self.owner.keeps_gradients else self.goes_by_factors
        if is_wanted is None:
            is_wanted = (
                2 * sum(a.numel() + b.numel() for a, b in [*pending.factors, (x, dy)]) <= self.sums.shape.numel()
            )
        if not (is_wanted or syncs):
            return False
        # Leaving now, the gradient travels while the layer computes that of its input.
        leaves = syncs and self._comes_whole and self.scheme is not None and self._may_leave(pending)
        pending.parts += syncs
        if is_wanted:
            # The user and other nodes may reuse both, so what has to wait is copied.
            x, dy = (each.detach() if leaves and is_plain(each) else _copy_of(each) for each in (x, dy))
            pending.factors += ((x, dy),)
        else:
            pending.dense = self.sums.add_product(pending.dense, x, dy)
        if leaves:
            self._send(self.base_is_local)
        return True

    def _may_leave(self, pending: Pending) -> bool:
        return pending.progress is COLLECTING and self.owner.overlaps

    @engine.uncompiled_hook
    def _before(self, gradients: tuple[Tensor | None]) -> tuple[None] | None:
        self._state = UNDISTURBED
        if self.owner.keeps_gradients and self.owner.last_backward == engine.backward_id():
            return None
        syncs = self._enter_backward()
        if not self._handles:
            return None
        self._hooks.hide(syncs)
        pending, _ = self._enter()
        if id(self.parameter) in ddp.wrappers and self.is_under_ddp and not pending.factors:
            return None
        if not syncs:
            self._accumulate_locally(pending, has_dense=gradients[0] is not None)
        elif self._hooks.may_change_gradient():
            self._state, self._hidden_base, self.parameter.grad = DIVERTED, self.parameter.grad, None
        else:
            self._take(pending, gradients[0] if self.parameter.requires_grad else None)
            return (None,)
        return None

    @engine.uncompiled_frame
    def _after(self, _: object, gradients: tuple[Tensor | None]) -> None:
        state, self._state = self._state, IDLE
        if state is not UNDISTURBED or self._hooks.hidden:
            self._clean_up(state, gradients[0])

    @engine.uncompiled
    def _clean_up(self, state: Accumulator, new: Tensor | None) -> None:
        self._hooks.show()
        if state is IDLE:
            self._recover(new)
        elif state is DIVERTED:
            new, self.parameter.grad, self._hidden_base = self.parameter.grad, self._hidden_base, None
            self._take(self._enter()[0], new)

    def _take(self, pending: Pending, new: Tensor | None) -> None:
        """What autograd brings may share its memory with a gradient that is still in use, so it is copied."""
        if new is not None:
            if new.requires_grad:
                pending.graph, new = new if pending.graph is None else pending.graph + new, new.detach()
            if new.is_sparse:
                pending.sparse = plus(pending.sparse, new.clone())
            else:
                pending.dense = self.sums.add(pending.dense, new)
            pending.parts += 1
        self._comes_whole &= pending.parts <= 1
        pending.arrivals += 1
        if pending.arrivals == self._last_arrivals and self._may_leave(pending):
            self._send(self.base_is_local)

    def _recover(self, new: Tensor | None) -> None:
        """PyTorch 2.8 drops the first hook if a custom Function saves the parameter under a checkpoint.

        The gradient has then gone into the base, which so becomes this worker's own.
        """
        syncs = self._enter_backward()
        if self.is_attached:
            self._handles[0] = self.accumulator.register_prehook(self._before)
        self.base_is_local = True
        pending, _ = self._enter()
        if not syncs:
            self._accumulate_locally(pending, has_dense=new is not None)
        elif pending.progress is SENT_WITH_BASE and new is not None:
            pending.dense = self.sums.add(pending.dense, new.detach().to_dense())

    @torch.no_grad()
    def _accumulate_locally(self, pending: Pending, has_dense: bool) -> None:
        self.base_is_local = True
        factors, pending.factors = pending.factors, ()
        if factors:
            base = gradient = self.parameter.grad
            if gradient is None or gradient.is_sparse:
                zeros = torch.zeros_like(self.parameter, dtype=self.sums.dtype)
                gradient = self.parameter.grad = zeros if base is None else zeros.add_(base)
            self._kept.add(gradient, factors, is_new=base is None)
        if has_dense:
            self._kept.forget()

    # To the runtime

    def _send(self, with_base: bool) -> None:
        """Adds all that has not left. A sparse base always goes along."""
        pending, stream = self._enter()
        dense, factors, sparse, base = pending.dense, pending.factors, pending.sparse, self.parameter.grad
        pending.dense, pending.factors, pending.sparse = None, (), None
        if pending.progress is not SENT_WITH_BASE:
            pending.progress = SENT
            if base is not None and self.is_attached and (with_base or base.is_sparse):
                pending.progress = SENT_WITH_BASE
                if base.is_sparse:
                    sparse = plus(sparse, base.detach().clone())
                elif (earlier := self._kept.of(base)) is not None:
                    factors = earlier + factors
                else:
                    dense = self.sums.add(dense, base.detach())
        if sparse is not None:
            places, values = rows_of(sparse)
            self.owner.add_rows(self.key, sparse.sparse_dim(), export(places), export(values), stream)
        if dense is not None or factors:
            self._add(pending, dense, factors, stream)

    def _add(self, pending: Pending, dense: Tensor | None, factors: Factors, stream: int | None) -> None:
        buffer = pending.buffer = self.sums.lease() if dense is None else dense
        pairs = [(export(x), export(dy)) for x, dy in factors] if factors else ()
        allows_tf32 = bool(factors) and stream is not None and cuda.allows_tf32()
        self.owner.add_dense(self.key, buffer, buffer.data_ptr(), dense is not None, pairs, allows_tf32, stream)

    def send_rest(self, expects_dense: bool) -> Tensor | None:
        """At the end of backward. Returns the base if that has not left, since it may be common to all workers."""
        pending, base = self.pending, self.parameter.grad
        if pending is not None and pending.arrivals:
            self._last_arrivals = pending.arrivals
        has_parts = pending is not None and (pending.dense is not None or pending.sparse is not None or pending.factors)
        if has_parts or (base is not None and (self.base_is_local or base.is_sparse)):
            self._send(self.base_is_local)
        # A parameter that may have a gradient in a later step is planned with the first.
        needs_plan = self.scheme is None and expects_dense and self.parameter.requires_grad and not self.is_under_ddp
        if needs_plan and self._enter()[0].buffer is None:
            self.add_empty()
        return None if base is None or self._enter()[0].progress is SENT_WITH_BASE else base

    def add_empty(self) -> None:
        pending, stream = self._enter()
        self._add(pending, None, (), stream)

    def add_common(self) -> None:
        self._send(with_base=True)

    # From the runtime

    def receive(self, buffer: Tensor) -> None:
        pending, _ = self._enter()
        pending.mean = buffer if pending.mean is None else pending.mean.add_(buffer)

    def receive_rows(self, sparse_dims: int, count: int) -> None:
        pending, stream = self._enter()

        def fill(places: Tensor, values: Tensor) -> None:
            self.owner.copy_rows(self.key, sparse_dims, export(places), export(values), stream)

        like = torch.empty((), dtype=self.sums.dtype, device=self.sums.device).expand(self.sums.shape)
        pending.sparse_mean = plus(pending.sparse_mean, from_rows(like, sparse_dims, count, fill))

    def drop_mean(self) -> None:
        """The current stream may still be writing it, so no other stream may have its memory yet."""
        self._enter()

    def deliver(self) -> Sequence[Callable[[], object]]:
        """Puts the mean in `.grad`. Returns the user's hooks that are now due."""
        pending, _ = self._enter()
        mean = pending.mean if pending.sparse_mean is None else plus(pending.mean, pending.sparse_mean.coalesce())
        self.base_is_local = False
        self._kept.forget()
        if not self._handles:
            return ()
        if mean is not None:
            put_mean(self.parameter, mean, pending.graph, pending.progress is SENT_WITH_BASE)
        elif pending.progress is SENT_WITH_BASE:
            self.parameter.grad = None  # Only workers without samples had one.
        is_new = mean is not None or (self.is_under_ddp and self.parameter.grad is not None)
        return self._hooks.due() if is_new else ()
