"""Under `no_sync`, `.grad` is what autograd would make it. Its factors are kept too, to travel in its place."""

from torch import Tensor

from poseidon.torch._base.tensors import checksum

Factors = tuple[tuple[Tensor, Tensor], ...]


class KeptFactors:
    def __init__(self) -> None:
        self._factors: Factors | None = None
        self._checksum = 0

    def forget(self) -> None:
        self._factors = None

    def of(self, gradient: Tensor) -> Factors | None:
        """The user may have changed `.grad` in ways that autograd does not see, so its very bytes are compared."""
        return self._factors if self._factors is not None and checksum(gradient) == self._checksum else None

    def add(self, gradient: Tensor, factors: Factors, is_new: bool) -> None:
        """Adds the factors' product to a dense gradient. `is_new` says that it is known to be all zeros."""
        earlier = () if is_new else self.of(gradient)
        if earlier is None and not gradient.count_nonzero():
            earlier = ()
        for x, dy in factors:
            if x.is_floating_point():
                gradient.addmm_(dy.t().to(gradient.dtype), x.to(gradient.dtype))
            elif gradient.is_cuda:  # There, `index_add_` adds in any order.
                gradient.index_put_((x,), dy.to(gradient.dtype), accumulate=True)
            else:
                gradient.index_add_(0, x, dy.to(gradient.dtype))
        self.forget()
        if earlier is not None and sum(x.numel() + dy.numel() for x, dy in earlier + factors) <= gradient.numel():
            self._factors, self._checksum = earlier + factors, checksum(gradient)
