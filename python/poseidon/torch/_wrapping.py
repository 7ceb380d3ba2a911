"""What both kinds of wrapper do to make a module's gradients Poseidon's."""

import weakref

from torch import nn

from poseidon.torch import _batch_norm
from poseidon.torch._base import cuda, ddp
from poseidon.torch._gradients.syncing import DdpRule, SyncRule
from poseidon.torch._step import updates
from poseidon.torch._step.reducer import reducer
from poseidon.torch._step.replica import Replica


def attach(holder: object, module: nn.Module, rule: SyncRule | DdpRule, shares_buffers: bool) -> Replica:
    """The module stays attached for as long as the `holder` lives."""
    ddp.notice(module.modules())
    if reducer().comm.size > 1:
        _batch_norm.take_over()
        updates.watch()
    replica = Replica(module, reducer().comm, reducer().on_forward, reducer().on_backward, shares_buffers, rule)
    weakref.finalize(holder, replica.detach).atexit = False
    return replica


def open_gpus(replica: Replica) -> None:
    """A collective. NCCL takes its memory now, and not at the end of the first backward, when PyTorch holds most."""
    gpu = cuda.common_index({name: each for name, each in replica.parameters().items() if each.requires_grad})
    if all(replica.comm.allgather("DataParallel()", gpu is not None)) and gpu is not None:
        cuda.make_room()
        replica.comm.native.open_gpus(gpu)
