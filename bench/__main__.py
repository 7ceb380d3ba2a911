"""Runs Poseidon's benchmarks, and writes each suite's JSON, table and plot. Nothing else should run meanwhile."""

import argparse
import importlib.util
import json
import os
import re
import shutil
import signal
import sys
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

from bench.elastic.resizing import joins, resize, saving
from bench.elastic.restart import restart
from bench.elastic.soak import soak
from bench.exchanges import exchanges, link
from bench.far_apart import long_links, stream, two_sites
from bench.fine_tuning import fine_tuning
from bench.footprint import memory, ranks, scaling
from bench.kernels import kernels
from bench.launch import launch
from bench.loss import loss
from bench.options import GPU_MODELS, LINKS, MODELS, SPARSE_MODELS, Options
from bench.prediction import prediction
from bench.sites import BenchError
from bench.steps import ablation, adapter, pytorch_memory, steps
from bench.stragglers import stragglers
from bench.table import Row, format_cell, format_table
from bench.tensorflow_steps import tensorflow
from bench.training import schemes

Suite = Callable[[Options], Iterator[Row]]

USUAL: list[Suite] = [kernels, exchanges, steps, fine_tuning, ablation, prediction, scaling]
FURTHER: list[Suite] = [loss, link, schemes, memory, pytorch_memory, tensorflow, launch, stragglers, restart, soak]
FURTHER += [long_links, stream, two_sites, ranks, joins, resize, saving]
ON_CLUSTERS: list[Suite] = [exchanges, steps, loss, ablation, pytorch_memory, tensorflow]
ON_GPUS: list[Suite] = [exchanges, link, steps, adapter]
WITHOUT_HOSTS: list[Suite] = [kernels, prediction, scaling, ranks, memory, stragglers, adapter, joins, saving]
PLOTTED: list[Suite] = [exchanges, steps, loss, ablation, prediction]


def names_of(suites: Sequence[Suite]) -> str:
    return ", ".join(suite.__name__ for suite in suites)


def some_of(choices: Sequence[str]) -> Callable[[str], list[str]]:
    def parse(text: str) -> list[str]:
        names = [name.strip() for name in text.split(",")]
        if unknown := [name for name in names if name not in choices]:
            raise argparse.ArgumentTypeError(f"'{unknown[0]}' is not one of {', '.join(choices)}")
        return names

    return parse


def make_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="./dev bench", description=__doc__)
    add, models = (
        parser.add_argument,
        list(dict.fromkeys([*MODELS, *SPARSE_MODELS, *GPU_MODELS, "small-tensors", "lm"])),
    )
    add("suites", nargs="*", metavar="SUITE", help=f"by default {names_of(USUAL)}; also {names_of(FURTHER)}")
    add("--quick", action="store_true", help="small sizes, only to see that everything runs")
    add("--keep_memory", action="store_true", help="malloc keeps what PyTorch frees, which spares DDP page faults")
    add("--links", type=some_of(list(LINKS)), help=f"some of {','.join(LINKS)}; all but the last need root")
    add("--models", type=some_of(models), help=f"some of {','.join(models)}")
    add("--round_trips", type=float, nargs="+", metavar="MS", help="for `long_links` and `stream`")
    add(
        "--hosts", type=int, default=2, metavar="N", help="the test hosts, with a worker and a server each (default: 2)"
    )
    add("--seeds", type=int, default=1, metavar="N", help="for `loss`: the runs of each contender (default: 1)")
    add("-c", "--cluster_config", type=Path, metavar="FILE", help="your own cluster, in place of the test hosts")
    add("--gbit", type=float, metavar="RATE", help="that cluster's links, for the limit and the prediction")
    add("--device", choices=["cpu", "cuda"], default="cpu", help="where the tensors lie")
    add(
        "--horovod",
        type=Path,
        metavar="FILE",
        default=shutil.which("horovodrun"),
        help="horovodrun, if not on the PATH",
    )
    add("-o", "--out", type=Path, default=Path("bench-results"), metavar="DIR", help="default: bench-results")
    return parser


def choose_suites(names: Sequence[str], options: Options) -> list[Suite]:
    offered, usual = USUAL + FURTHER, USUAL
    if options.cluster_config:
        offered, usual = ON_CLUSTERS, [exchanges, steps]
    if options.device == "cuda":
        offered = usual = [steps] if options.cluster_config else ON_GPUS
    by_name = {suite.__name__: suite for suite in offered}
    if unknown := [name for name in names if name not in by_name]:
        raise BenchError(f"there is no suite '{unknown[0]}' for these options; choose from {names_of(offered)}")
    chosen = [by_name[name] for name in names] or usual
    if "lm" in (options.models or []) and chosen != [long_links]:
        raise BenchError("the model 'lm' is only for the suite long_links")
    takes_links = [*ON_CLUSTERS, schemes, fine_tuning]
    stays_here = WITHOUT_HOSTS + (takes_links if options.cluster_config or options.links == ["shared"] else [])
    if os.geteuid() != 0 and (refused := [suite for suite in chosen if suite not in stays_here]):
        raise BenchError(f"only root can make the test hosts for {names_of(refused)}; see --links and --cluster_config")
    return chosen


def check_options(options: Options) -> None:
    if not 2 <= options.hosts <= 200:
        raise BenchError("--hosts must be from 2 to 200")
    if not all(0 <= round_trip_ms <= 1000 for round_trip_ms in options.round_trips or []):
        raise BenchError("--round_trips must be from 0 to 1000")
    if options.seeds < 1:
        raise BenchError("--seeds must be at least 1")
    if options.cluster_config and (options.links or options.hosts != 2):
        raise BenchError("--links and --hosts are for the test hosts, so they do not go with --cluster_config")
    if options.gbit is not None and not (options.cluster_config and 1e-3 <= options.gbit <= 1e4):
        raise BenchError("--gbit must be from 0.001 to 10000, and goes with --cluster_config")
    if options.horovod and not options.horovod.is_file():
        raise BenchError(f"--horovod takes the program horovodrun, and {options.horovod} is no file")


def describe_machine() -> str:
    cpu = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    return f"{len(os.sched_getaffinity(0))} cores of {cpu[1] if cpu else os.uname().machine}"


def run(suite: Suite, options: Options) -> None:
    """The files are written after each row, so a run that is cut short keeps what it has."""
    name, machine, rows = suite.__name__, describe_machine(), []
    heading = f"## {name}\n\n{suite.__doc__}\n\nStarted on {machine}.\n\n"
    print(f"\n{heading}", end="", flush=True)
    for row in suite(options):
        rows.append(row)
        record = {"machine": machine, "quick": options.quick, "rows": rows}
        (options.out / f"{name}.json").write_text(json.dumps(record, indent=2) + "\n")
        (options.out / f"{name}.md").write_text(f"{heading}{format_table(rows)}\n")
        print("done:", *map(format_cell, list(row.values())[:2]), file=sys.stderr, flush=True)
    print(format_table(rows), flush=True)
    if suite in PLOTTED and options.device == "cpu" and importlib.util.find_spec("matplotlib"):  # The GPU kit has none.
        from bench.plots import PLOTS, save  # Importing Matplotlib takes a second.

        save(PLOTS[name], rows, options.out / f"{name}.svg")


def main() -> None:
    parser = make_parser()
    arguments = vars(parser.parse_args())
    names = arguments.pop("suites")
    options = Options(**arguments | {"horovod": arguments["horovod"] and arguments["horovod"].absolute()})
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):  # Unwinding removes the test hosts.
        signal.signal(number, lambda received, _: sys.exit(128 + received))
    try:
        check_options(options)
        suites = choose_suites(names, options)
        options.out.mkdir(parents=True, exist_ok=True)
        for suite in suites:
            run(suite, options)
    except (BenchError, OSError) as error:
        sys.exit(f"bench: {error}")
    print(f"\nThe results are in {options.out.resolve()}")


if __name__ == "__main__":
    main()
