"""`nn.SyncBatchNorm` by way of the session.

PyTorch's own works on GPUs only, falls back on one worker's statistics if there is no process group, and may deadlock
beside Poseidon's NCCL calls. Under DDP every such layer of the process synchronises, also outside the wrapped model,
so it is the class's `forward` that is replaced.

Forward shares each worker's count, mean and variance, and backward the gradients of two sums. Both take one roll call.
"""

import base64
import functools
from typing import Any

import numpy as np
import torch
from torch import Tensor, distributed, nn

from poseidon.torch._base import engine
from poseidon.torch._collectives import unweighted, weighted
from poseidon.torch._step.reducer import reducer


def _gather(what: str, group: int, mine: Tensor) -> Tensor:
    """The values of the group's workers that still train, on the CPU and in their order."""
    text = base64.b64encode(mine.detach().to("cpu", torch.float64).numpy().tobytes()).decode()
    everyones = reducer().allgather_in_layer(f"{what} of a SyncBatchNorm", (group, text))
    rows = [np.frombuffer(base64.b64decode(text)) for theirs, text in everyones if theirs == group]
    return torch.from_numpy(np.stack(rows)).view(len(rows), *mine.shape)


class _Total(torch.autograd.Function):
    """The sum over a group of workers. In forward it is `known` already."""

    @staticmethod
    def forward(ctx: Any, mine: Tensor, known: Tensor | None, group: int, roll_call: int) -> Tensor:
        ctx.place = group, roll_call
        what = f"the backward, after roll call {roll_call},"
        return (_gather(what, group, mine).sum(0) if known is None else known).to(mine, copy=True)

    @staticmethod
    @engine.uncompiled
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:  # type: ignore[override]
        samples = reducer().comm.samples.use()
        return unweighted(_Total.apply(weighted(dy, samples), None, *ctx.place), samples), None, None, None


def _group_of(layer: nn.SyncBatchNorm) -> int:
    """Its first rank."""
    return 0 if layer.process_group is None else min(distributed.get_process_group_ranks(layer.process_group))


def _statistics(x: Tensor, axes: list[int], group: int) -> tuple[float, Tensor, Tensor]:
    """The count, mean and variance of all workers' values."""
    count = x.numel() // x.shape[1]
    variance, mean = torch.var_mean(x, axes, correction=0) if count else x.new_zeros(2, x.shape[1])
    mine = torch.stack([torch.full_like(mean, count, dtype=torch.float64), mean, variance])
    counts, means, variances = _gather(f"the forward, with {x.shape[1]} features,", group, mine).unbind(1)
    total = counts[:, 0].sum().item()
    shares = counts / max(total, 1)
    mean = (shares * means).sum(0)
    return total, mean, (shares * (variances + (means - mean).square())).sum(0)


def _track(layer: nn.SyncBatchNorm, count: float, mean: Tensor, variance: Tensor) -> None:
    assert layer.num_batches_tracked is not None
    batches = layer.num_batches_tracked.add_(1)
    rate = 1 / batches.item() if layer.momentum is None else layer.momentum
    for running, new in ((layer.running_mean, mean), (layer.running_var, variance * count / (count - 1))):
        if running is not None and count:
            running.data.lerp_(new.to(running), rate)


@engine.uncompiled
def _normalise(layer: nn.SyncBatchNorm, input: Tensor) -> Tensor:
    if input.dim() < 2 or input.shape[1] != layer.num_features:
        raise ValueError(f"SyncBatchNorm({layer.num_features}) cannot take an input of shape {list(input.shape)}")
    x, group = input.to(torch.promote_types(input.dtype, torch.float32)), _group_of(layer)
    axes, per_feature = [0, *range(2, x.dim())], [-1, *[1] * (x.dim() - 2)]
    count, mean, variance = _statistics(x.detach(), axes, group)
    if count == 1:
        raise ValueError("SyncBatchNorm needs more than 1 value a feature, on all workers together, when it trains")
    if layer.track_running_stats:
        _track(layer, count, mean, variance)

    # Taking off a constant first keeps the sums small, and changes no derivative.
    centre = mean.to(x)
    x = x - centre.view(per_feature)
    offset = mean - centre.to(mean)
    moments = torch.stack([offset, variance + offset.square()])
    if x.requires_grad:
        mine = torch.stack([x.sum(axes), x.square().sum(axes)]) / max(count, 1)
        moments = _Total.apply(mine, moments, group, reducer().roll_calls)
    offset, square = moments.to(x)
    scale = (square - offset.square() + layer.eps).rsqrt()
    scale = scale if layer.weight is None else scale * layer.weight
    shift = -offset * scale if layer.bias is None else layer.bias - offset * scale
    return torch.addcmul(shift.view(per_feature), x, scale.view(per_feature)).to(input.dtype)


@functools.cache
def take_over() -> None:
    pytorchs = nn.SyncBatchNorm.forward

    def forward(self: nn.SyncBatchNorm, input: Tensor) -> Tensor:
        if not self.training or input.is_meta or (not torch.compiler.is_dynamo_compiling() and engine.is_recording()):
            return pytorchs(self, input)
        return _normalise(self, input)

    nn.SyncBatchNorm.forward = forward  # type: ignore[method-assign]
