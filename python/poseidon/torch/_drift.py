"""Notices replicas that have drifted apart, and gives them the chief's weights.

Every step compares a small sample, which catches a different update at once. All weights are compared in step 2, when
most mistakes show, and every 100 steps after it. Hosts with different CPUs drift all the time, by rounding, so the
samples rest after a repair until a full check has found nothing.
"""

from collections.abc import Mapping, Sequence

from torch import Tensor

from poseidon._session import Link
from poseidon.torch._copies import differing, make_equal
from poseidon.torch._tensors import checksum

_PERIOD_STEPS = 100
_SAMPLE_VALUES = 4096


class DriftCheck:
    def __init__(self) -> None:
        self._step = 0
        self._repairs = 0
        self._trusts_samples = True

    def sample(self, parameters: Sequence[Tensor]) -> int:
        if not parameters:
            return 0
        values = parameters[self._step % len(parameters)].detach()
        while values.numel() > _SAMPLE_VALUES:
            values = values[0] if values.dim() > 1 else values[:_SAMPLE_VALUES]
        return checksum(values)

    def run(self, link: Link, parameters: Mapping[str, Tensor], samples: Sequence[int]) -> None:
        """A collective, once a step."""
        self._step += 1
        if self._step % _PERIOD_STEPS != 2 and not (self._trusts_samples and len(set(samples)) > 1):
            return
        prints = make_equal(link, 0, parameters, f"the check of the weights in step {self._step}")
        drifted = differing(prints)
        self._trusts_samples = not drifted
        self._repairs += bool(drifted)
        if drifted and self._repairs.bit_count() == 1:  # Ever more rarely.
            worker = next(k for k, theirs in enumerate(prints) if theirs[drifted[0]] != prints[0][drifted[0]])
            link.warn(
                f"before step {self._step}, the replicas had diverged in {len(drifted)} of {len(parameters)} "
                f"parameters, first in '{drifted[0]}' on {link.native.worker_name(worker)}, and now take the chief's "
                "weights. Hosts with different CPUs do this; otherwise, see that every worker applies the same update, "
                "with the same learning rate"
            )
