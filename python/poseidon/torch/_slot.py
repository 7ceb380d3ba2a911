"""One parameter's gradient, on its way from autograd through the exchange and into `.grad`.

During a backward that synchronises, `.grad` keeps its old value, the *base*. What autograd brings is set aside and
sent, and at the end its mean is added to the base. The base itself travels only if it differs between the workers, as
it does after `no_sync`. So `.grad` ends as the mean of what each worker's would have been.
"""

from typing import Any, Protocol

import torch
from torch import Tensor

from poseidon import _native
from poseidon._lease import Reusable
from poseidon._native import FactorKind
from poseidon._rows import RowHistory
from poseidon.torch import _engine
from poseidon.torch._tensors import checksum, export, packed, real, type_name

Factors = list[tuple[Tensor, Tensor]]

_slots: dict[int, "Slot"] = {}


def slot_of(parameter: Tensor) -> "Slot | None":
    return _slots.get(id(parameter))


class Owner(Protocol):
    syncs: bool

    @property
    def is_training(self) -> bool: ...

    def enter_backward(self) -> None: ...


class _WithValue(torch.autograd.Function):
    """After `backward(create_graph=True)`, `.grad` has the mean's value, and the graph of this worker's part."""

    @staticmethod
    def forward(ctx: Any, part: Tensor, mean: Tensor) -> Tensor:
        return mean.clone()

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor, None]:  # type: ignore[override]
        return dy, None


def _plus(total: Tensor | None, more: Tensor) -> Tensor:
    """`total` must be ours to change."""
    return more if total is None else total.add_(more)


class Slot:
    def __init__(self, parameter: Tensor, kind: FactorKind, owner: Owner) -> None:
        if (earlier := slot_of(parameter)) is not None:
            earlier.detach()
        _slots[id(parameter)] = self
        self.parameter = parameter
        self.shape = parameter.shape
        self.kind = kind
        self.accumulator = _engine.accumulator_of(parameter)
        self.history = RowHistory()
        self.route: tuple[_native.Model, int] | None = None
        self._goes_by_factors = False
        self.owner = owner
        self._type = (parameter.dtype, parameter.device)
        self._memory = Reusable(parameter.numel() * parameter.element_size())
        self._handles = [self.accumulator.register_prehook(self._before), self.accumulator.register_hook(self._after)]
        self._last_arrivals = 1
        self._base_is_local = False
        self._base_factors: tuple[Factors, int] | None = None  # Whose product the base is, with its checksum.
        self._hidden: tuple[Tensor | None, dict[int, Any]] | None = None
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
        self._is_mixed = False
        self._base_has_left = False

    @property
    def is_attached(self) -> bool:
        return bool(self._handles)

    @property
    def is_current(self) -> bool:
        """A change of type gives a parameter a new accumulator."""
        now = self.parameter
        return self.is_attached and (now.dtype, now.device) == self._type and now.shape == self.shape

    def detach(self) -> None:
        if self.is_attached:
            del _slots[id(self.parameter)]
        while self._handles:
            self._handles.pop().remove()

    # The plan

    def describe(self, name: str) -> tuple[str, str, list[int], FactorKind, int]:
        values = real(self.parameter.detach())
        return name, type_name(values.dtype), list(values.shape), self.kind, self.history.plan()

    def follow(self, model: _native.Model, index: int, scheme: str) -> None:
        self.route = (model, index)
        self._goes_by_factors = scheme == "sfb"

    def count_rows(self) -> None:
        """Once a step. A dense part that keeps coming beside the factors, as from an L2 term, makes them a waste."""
        if self._arrivals:
            if self._goes_by_factors:
                self._mixed_steps = self._mixed_steps + 1 if self._is_mixed else 0
            self.history.note(0 if self._is_mixed or self._mixed_steps >= 4 else self._rows)
            self._last_arrivals = self._arrivals
        self._rows = 0

    # Forward and backward

    @property
    def wants_input(self) -> bool:
        return self._goes_by_factors and self.owner.syncs and self.owner.is_training

    def send_input(self, x: Tensor) -> None:
        assert self.route is not None
        model, index = self.route
        model.push_input(index, export(packed(x)))

    def take_factors(self, x: Tensor, dy: Tensor) -> bool:
        """Returns False if the gradient should go dense. Before the first plan, factors are kept if they are small."""
        self.owner.enter_backward()
        self._rows += len(dy)
        if self.route is not None:
            is_wanted = self._goes_by_factors
        else:
            is_wanted = 2 * sum(a.numel() + b.numel() for a, b in [*self._factors, (x, dy)]) <= self.shape.numel()
        if is_wanted:
            # Copies, since the user and other nodes may reuse both.
            x, dy = (factor.detach().clone(memory_format=torch.contiguous_format) for factor in (x, dy))
            self._factors.append((x, dy))
        return is_wanted

    def _before(self, gradients: tuple[Tensor | None]) -> None:
        self.owner.enter_backward()
        if not self.owner.syncs:
            return self._accumulate_locally(has_dense=gradients[0] is not None)
        # The user's hooks are for a finished gradient, so they wait for the mean.
        hooks = _engine.accumulation_hooks(self.parameter)
        self._hidden = (self.parameter.grad, dict(hooks))
        self.parameter.grad = None
        hooks.clear()

    def _after(self, *_: object) -> None:
        if self._hidden is None:
            return
        new = self.parameter.grad
        (self.parameter.grad, hooks), self._hidden = self._hidden, None
        if hooks:
            self.parameter._post_accumulate_grad_hooks.update(hooks)
        if new is not None and new.requires_grad:
            self._graph = new if self._graph is None else self._graph + new
            new = new.detach().clone()
        if new is not None and new.is_sparse:
            self.sparse = _plus(self.sparse, new)
        elif new is not None:
            self._dense = _plus(self._dense, new)
        # Reentrant checkpoints that share a weight bring its gradient in parts.
        self._arrivals += 1
        if self._arrivals == self._last_arrivals:
            self.send()

    @torch.no_grad()
    def _accumulate_locally(self, has_dense: bool) -> None:
        """Under `no_sync`, `.grad` is what autograd would make it. Its factors are kept too, to travel in its place."""
        self._base_is_local = True
        factors, self._factors = self._factors, []
        if not factors:
            self._base_factors = None
            return
        earlier = self._factors_of_base()
        base = self.parameter.grad
        if base is None or base.is_sparse:
            zeros = torch.zeros_like(self.parameter)
            base = self.parameter.grad = zeros if base is None else zeros.add_(base)
        for x, dy in factors:
            if self.kind == FactorKind.embedding:
                base.index_add_(0, x, dy.to(base.dtype))
            else:
                base.addmm_(dy.t().to(base.dtype), x.to(base.dtype))
        self._base_factors = None if has_dense or earlier is None else (earlier + factors, checksum(base))
        if self._base_factors and sum(x.numel() + dy.numel() for x, dy in self._base_factors[0]) > base.numel():
            self._base_factors = None

    def _factors_of_base(self) -> Factors | None:
        """The user may have changed `.grad` in ways that autograd does not see, so its very bytes are compared."""
        base = self.parameter.grad
        if base is None:
            return []
        if self._base_factors is not None and not base.is_sparse and self._base_factors[1] == checksum(base):
            return self._base_factors[0]
        return None if base.is_sparse or base.count_nonzero() else []

    # The exchange

    @property
    def has_unsent(self) -> bool:
        return self._dense is not None or bool(self._factors)

    def base_checksum(self) -> int | None:
        """Of a base that has not travelled. A sparse one always does, so it joins `sparse` here."""
        base = self.parameter.grad
        if base is None or self._base_has_left:
            return None
        if not base.is_sparse:
            return checksum(base)
        self.sparse = _plus(self.sparse, base.detach().clone())
        self._base_has_left = True
        return None

    @torch.no_grad()
    def send(self, with_base: bool | None = None) -> None:
        """Once in each round. By default, the base goes along if it is known to be this worker's own."""
        if self.route is None or self._buffer is not None:
            return
        dense, factors, base = self._dense, self._factors, self.parameter.grad
        self._dense, self._factors = None, []
        with_base = self._base_is_local if with_base is None else with_base
        if with_base and self.is_attached and base is not None and not base.is_sparse and not self._base_has_left:
            self._base_has_left = True
            if (earlier := self._factors_of_base() if self._base_factors else None) is not None:
                factors = earlier + factors
            else:
                dense = (self._lease().copy_(base) if dense is None else dense.add_(base)).detach()
        self._is_mixed |= dense is not None and self._goes_by_factors
        if dense is not None and not self._goes_by_factors:
            self._memory.release()
        model, index = self.route
        buffer = self._lease() if dense is None else packed(dense)
        model.push(index, export(buffer), dense is not None, [(export(x), export(dy)) for x, dy in factors])
        self._buffer = buffer

    def _lease(self) -> Tensor:
        if self.shape.numel() == 0:
            return torch.empty(self.shape, dtype=self._type[0], device="cpu")
        return torch.from_numpy(self._memory.lease()).view(self._type[0]).view(self.shape).data

    def receive(self) -> None:
        if self.route is None or self._buffer is None:
            return
        model, index = self.route
        if model.wait(index):
            self._mean = _plus(self._mean, self._buffer)
        self._buffer = None

    def deliver(self, sparse_mean: Tensor | None) -> list[Any]:
        """Puts the result in `.grad`. Returns the user's hooks that are now due."""
        mean = self._mean if sparse_mean is None else _plus(self._mean, sparse_mean)
        self._base_is_local, self._base_factors = False, None
        if mean is None or not self.is_attached:
            return []
        parameter, base = self.parameter, self.parameter.grad
        if not mean.is_sparse and not parameter.is_contiguous():
            mean = torch.empty_like(parameter).copy_(mean)
        if self._graph is not None:
            value = mean if base is None or self._base_has_left else base + mean
            with torch.enable_grad():
                graph = self._graph + base if base is not None and base.requires_grad else self._graph
                parameter.grad = _WithValue.apply(graph, value)
        elif base is None or base.is_sparse:
            parameter.grad = mean
        elif self._base_has_left:
            base.copy_(mean)
        else:
            base.add_(mean)
        return list(_engine.accumulation_hooks(parameter).values())
