"""Under `psd_run --replace_ddp`, Python imports this as it starts, because of poseidon_startup.pth.

It imports neither PyTorch nor Poseidon, so a script finds the process as it would without it. Once the script has
imported DistributedDataParallel, the one method that makes DDP's reducer is replaced by a call to Poseidon.
"""

import sys
from collections.abc import Sequence
from importlib.machinery import ModuleSpec, PathFinder
from types import ModuleType
from typing import Any


def _divert(ddp: Any) -> None:
    make_reducer = ddp._ddp_init_helper

    def _ddp_init_helper(self: Any, *args: Any, **kwargs: Any) -> None:
        from poseidon.torch._replace_ddp import take_over

        take_over(self, lambda wrapper: make_reducer(wrapper, *args, **kwargs))

    ddp._ddp_init_helper = _ddp_init_helper


class _Finder:
    def find_spec(self, name: str, path: Sequence[str] | None, target: object = None) -> ModuleSpec | None:
        spec = PathFinder.find_spec(name, path) if name == "torch.nn.parallel.distributed" else None
        if spec is None or spec.loader is None:
            return None
        execute = spec.loader.exec_module

        def exec_module(module: ModuleType) -> None:
            execute(module)
            _divert(module.DistributedDataParallel)

        spec.loader.exec_module = exec_module  # type: ignore[method-assign]
        return spec


sys.meta_path.insert(0, _Finder())
