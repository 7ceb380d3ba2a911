"""Keeps a DataLoader's processes alive when the whole job gets SIGTERM. Their death would raise in the script."""

import signal

from torch.utils.data._utils import signal_handling

from poseidon import _native


def spare_loaders() -> None:
    """Each of those processes sets a handler of PyTorch's when it starts, in place of the one that it has inherited."""
    set_pytorchs_handlers = signal_handling._set_worker_signal_handlers  # type: ignore[attr-defined]

    def set_handlers() -> None:
        set_pytorchs_handlers()
        _native.intercept_stop_signal(signal.SIGTERM)

    signal_handling._set_worker_signal_handlers = set_handlers  # type: ignore[attr-defined,assignment]
