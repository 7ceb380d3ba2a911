"""Puts the session's collectives into autograd's graph. `poseidon._collectives` has the rule."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from poseidon._collectives import Allreduce, Collective
from poseidon._stores import together
from poseidon.torch._base import engine


def weighted(gradient: Tensor, samples: int | None) -> Tensor:
    """A worker's share in a total. With no samples it has none, even if its gradient is NaN."""
    if samples is None:
        return gradient
    return gradient * samples if samples else gradient.where(torch.zeros_like(gradient, dtype=torch.bool), 0)


def unweighted(total: Tensor, samples: int | None) -> Tensor:
    """The exchange multiplies whatever flows on from here by this worker's count again."""
    return total / samples if samples else total


class _Carried(torch.autograd.Function):
    @staticmethod
    def forward(value: Tensor, collective: Collective) -> Tensor:
        return collective.run(value)  # type: ignore[no-any-return]

    @staticmethod
    def setup_context(ctx: Any, inputs: Sequence[Any], output: Tensor) -> None:
        value, ctx.collective = inputs
        selects = isinstance(ctx.collective, Allreduce) and ctx.collective.selects
        ctx.is_selected = value == output if selects else None
        ctx.number = ctx.collective.comm.collectives_made

    @staticmethod
    @engine.uncompiled
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, None]:  # type: ignore[override]
        comm = ctx.collective.comm
        samples, add = comm.samples.use(), Allreduce(comm, "sum")
        together(comm)
        # Gradients of one shape must not be taken for one another.
        comm.allgather(f"the backward of {type(ctx.collective).__name__.lower()}(), collective {ctx.number}", None)
        mine = weighted(dy.to(torch.promote_types(dy.dtype, torch.float32)), samples)
        total = torch.view_as_complex(add(torch.view_as_real(mine.resolve_conj()))) if dy.is_complex() else add(mine)
        part = ctx.collective.part_of(unweighted(total, samples))
        if ctx.is_selected is not None:
            part = part * ctx.is_selected / _Carried.apply(ctx.is_selected, add)
        return None if part is None else part.to(dy.dtype), None


@engine.uncompiled
def carry(collective: Collective, value: Tensor) -> Tensor:
    """A broadcast's placeholder gets no gradient, but its worker must take part in backward."""
    value = torch.as_tensor(value)
    return _Carried.apply(value if value.requires_grad else value.detach().requires_grad_(), collective)  # type: ignore[no-any-return]
