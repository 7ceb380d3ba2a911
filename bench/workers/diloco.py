"""torchft's DiLoCo, with each worker as a replica group of its own."""

import socket
from collections.abc import Callable

import torch
import torchft
from torch import distributed, nn
from torchft.coordination import LighthouseServer
from torchft.local_sgd import DiLoCo


def begin(module: nn.Module, optimizer: torch.optim.Optimizer, period: int, outer_rate: float) -> Callable[[], str]:
    """The workers have a process group, and equal weights. Returns what ends the training."""
    rank, size, host = distributed.get_rank(), distributed.get_world_size(), socket.gethostname()
    lighthouse = LighthouseServer(bind="0.0.0.0:0", min_replicas=size, quorum_tick_ms=10) if rank == 0 else None
    address = [lighthouse and lighthouse.address()]
    distributed.broadcast_object_list(address)
    store = distributed.TCPStore(host, 0, is_master=True, wait_for_workers=False)  # type: ignore[attr-defined]
    manager = torchft.Manager(
        torchft.ProcessGroupGloo(),
        load_state_dict=None,
        state_dict=None,
        min_replica_size=size,
        use_async_quorum=False,
        rank=0,
        world_size=1,
        store_addr=host,
        store_port=store.port,
        lighthouse_addr=address[0],
        replica_id=f"worker{rank}",
        init_sync=False,
    )
    outer = torch.optim.SGD(module.parameters(), outer_rate, momentum=0.9, nesterov=True)
    DiLoCo(manager, [module], optimizer, outer, sync_every=period, pin_memory=False).__enter__()

    def finish() -> str:
        nonlocal store
        distributed.barrier()
        manager.shutdown()
        del store  # The manager has needed it until now.
        if lighthouse:
            lighthouse.shutdown()
        return ""

    return finish
