"""psd_torchrun: reads torchrun's command line with torchrun's own parser, and becomes `psd_run --replace_ddp`."""

import os
import sys
from argparse import Namespace
from collections.abc import Sequence
from typing import NoReturn
from unittest import mock

from poseidon._programs import become

_TRANSLATED = {
    *("nnodes", "nproc_per_node", "node_rank", "master_addr", "master_port", "standalone"),
    *("rdzv_backend", "rdzv_endpoint", "rdzv_id", "max_restarts", "shutdown_timeout", "role"),
    *("log_dir", "tee", "redirects", "local_ranks_filter"),
    *("module", "no_python", "run_path", "training_script", "training_script_args"),
}
_NEEDLESS = {"monitor_interval", "start_method"}
"""psd_run hears of a worker's end at once, and starts each as a program."""


def _refuse(flag: str, why: str) -> NoReturn:
    raise ValueError(f"--{flag.replace('_', '-')}: {why}")


def _node_counts(nnodes: str) -> tuple[int, int]:
    """The least and the most."""
    counts = nnodes.split(":")
    if len(counts) > 2 or not all(each.isdecimal() and 0 < int(each) <= int(counts[-1]) for each in counts[::-1]):
        _refuse("nnodes", f"'{nnodes}' is neither a number of nodes, nor a range such as 1:4")
    return int(counts[0]), int(counts[-1])


def _placing(args: Namespace, workers: int) -> list[str]:
    least, nodes = _node_counts(args.nnodes)
    if args.rdzv_backend not in ("static", "c10d"):
        _refuse("rdzv_backend", f"the nodes meet at the first one, and not at {args.rdzv_backend}; use c10d or static")
    if args.standalone and nodes > 1:
        _refuse("standalone", "it is for one node")
    if nodes == 1:
        has_port = args.master_port and args.rdzv_backend == "static" and not args.standalone
        return ["-n", str(workers), *(["-x", f"MASTER_PORT={args.master_port}"] if has_port else [])]
    if args.rdzv_backend == "c10d" and not args.rdzv_endpoint:
        _refuse("rdzv_backend", "c10d needs --rdzv-endpoint")
    address = args.rdzv_endpoint.strip() or f"{args.master_addr}:{args.master_port or 29500}"
    address += "" if address.rpartition(":")[2].isdecimal() else ":29400"
    index = "any" if args.rdzv_backend == "c10d" else str(args.node_rank)
    tasks = ["--tasks", str(nodes), "--task_index", index, "--task_workers", str(workers), "--meet", f"tcp://{address}"]
    return tasks + (["--min_workers", str(least * workers)] if least < nodes else [])


def _shown(args: Namespace) -> str:
    for flag in ("tee", "redirects"):
        if getattr(args, flag) not in ("0", "3"):
            _refuse(flag, "it can be only 0 or 3. Every worker's output goes to a log anyway")
    if args.local_ranks_filter not in ("", "0"):
        _refuse("local_ranks_filter", "it can be only 0, which shows the chief alone")
    if args.local_ranks_filter:
        return "chief"
    if args.redirects == "3" and args.tee == "0":
        _refuse("redirects", "the chief's output is always shown; --local-ranks-filter 0 hides that of the others")
    return "all" if args.tee == "3" else "host"


def _command(args: Namespace) -> list[str]:
    if args.no_python and args.module:
        _refuse("no_python", "it does not go with --module")
    python = [os.environ.get("PYTHON_EXEC", sys.executable), "-u", *["-m"] * bool(args.module and not args.run_path)]
    return [*([] if args.no_python and not args.run_path else python), args.training_script, *args.training_script_args]


def translate(arguments: Sequence[str]) -> list[str]:
    """To psd_run's arguments. Raises ValueError, with the flag's name, for what cannot be honoured."""
    from torch.distributed import run as torchrun

    parser = torchrun.get_args_parser()
    parser.prog = "psd_torchrun"
    args = parser.parse_args(arguments)
    with mock.patch.dict(os.environ, clear=True):  # A variable such as PET_NNODES stands for its flag.
        defaults = vars(torchrun.get_args_parser().parse_args(["script"]))
    for flag in sorted(defaults.keys() - _TRANSLATED - _NEEDLESS):
        if getattr(args, flag) != defaults[flag]:
            _refuse(flag, "Poseidon has nothing that stands for it")
    try:
        workers = torchrun.determine_local_world_size(args.nproc_per_node)
    except ValueError as error:
        _refuse("nproc_per_node", str(error))
    flags = [
        "--replace_ddp",
        *_placing(args, workers),
        "--show",
        _shown(args),
        "--max_restarts",
        str(args.max_restarts),
    ]
    flags += ["-x", f"ROLE_NAME={args.role}"]
    flags += ["-x", f"TORCHELASTIC_RUN_ID={args.rdzv_id}"] if args.rdzv_id != "none" else []
    flags += ["--out", args.log_dir] if args.log_dir else []
    flags += ["--grace", str(args.shutdown_timeout)] if getattr(args, "shutdown_timeout", None) is not None else []
    return [*flags, "--", *_command(args)]


def main() -> NoReturn:
    try:
        arguments = translate(sys.argv[1:])
    except (ValueError, ImportError) as error:
        print(f"psd_torchrun: error: {error}", file=sys.stderr)
        sys.exit(2)
    become("psd_run", arguments)
