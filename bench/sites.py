"""Where psd_run starts the benchmarks' jobs: on test hosts, on this machine, or on the user's cluster."""

import contextlib
import json
import os
import re
import subprocess
import sys
import tempfile
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from bench.lab import Lab, make_lab
from bench.options import LINKS, Options

ROOT = Path(__file__).resolve().parents[1]
PROGRAMS = Path(sys.executable).parent
CROWDED = "more workers than cores"
VARIABLES = {"OMP_NUM_THREADS": "1", "NCCL_IB_DISABLE": "1"}


class BenchError(Exception):
    """A job has failed, or its figures cannot be trusted."""


def _rate_name(bits_per_s: float) -> str:
    return f"{bits_per_s / 1e9:g} Gbit/s" if bits_per_s >= 1e9 else f"{bits_per_s / 1e6:g} Mbit/s"


@dataclass(frozen=True)
class Site:
    name: str
    bits_per_s: float | None
    hosts: Sequence[str]
    """Each worker's."""
    is_crowded: bool
    workers_flags: Sequence[object]
    servers_flags: Sequence[object]
    folder: Path
    enter: Sequence[str] = ()
    variables: Mapping[str, str] = field(default_factory=dict)

    @property
    def crosses_link(self) -> bool:
        return len(set(self.hosts)) > 1

    @property
    def note(self) -> str | None:
        return CROWDED if self.is_crowded else None

    def start(self, argv: Sequence[object], **variables: str) -> list[dict[str, Any]]:
        """Runs a launcher on the first host. Returns the lines of JSON that it prints, less any tag of the rank."""
        env = os.environ | {"PYTHONPATH": str(ROOT), "PATH": f"{PROGRAMS}:{os.environ['PATH']}"}
        env |= {**self.variables, **variables}
        words = list(map(str, argv))
        result = subprocess.run(
            [*self.enter, *words], cwd=self.folder, env=env, stdin=subprocess.DEVNULL, capture_output=True, text=True
        )
        if result.returncode != 0:
            raise BenchError(f"`{' '.join(words)}` failed:\n{result.stderr[-4000:]}")
        return [json.loads(line) for line in re.findall(r'\{".*\}', result.stdout)]

    def run(self, *command: object, servers: bool = True, settings: Sequence[object] = ()) -> list[dict[str, Any]]:
        """psd_run starts the peers too: it sets the variables that they read."""
        no_servers = ["--server_nodes", ""]
        flags = [*self.workers_flags, *(self.servers_flags if servers else no_servers), *settings]
        return self.start([PROGRAMS / "psd_run", *flags, "--", *command])


def _cluster(config: Path, options: Options) -> Site:
    flags = ["-c", config.resolve(), "-o", options.out.resolve()]
    site = Site(config.name, options.gbit and options.gbit * 1e9, [], False, flags, [], ROOT)
    (survey,) = site.run("python", "-m", "bench.workers.survey_job")
    workers = Counter((worker["machine"], worker["cores"]) for worker in survey["workers"])
    return replace(
        site,
        hosts=[worker["host"] for worker in survey["workers"]],
        is_crowded=any(count > cores for (_, cores), count in workers.items()),
    )


@contextlib.contextmanager
def lone_worker() -> Iterator[Site]:
    with tempfile.TemporaryDirectory() as folder:
        yield Site("none", None, ["localhost"], False, ["-n", 1], ["--servers", 0], Path(folder), (), VARIABLES)


def on_lab(lab: Lab, bits_per_s: float) -> Site:
    flags = (["--worker_nodes", ",".join(lab.names)], ["--server_nodes", ",".join(lab.names)])
    is_crowded = len(lab.names) > len(os.sched_getaffinity(0))
    enter = lab.enter(0, lab.folder)
    return Site(_rate_name(bits_per_s), bits_per_s, lab.names, is_crowded, *flags, lab.folder, enter, VARIABLES)


def sites(options: Options, default_links: Sequence[str]) -> Iterator[Site]:
    """Each lasts until the next is asked for. On this machine, a worker has one thread, and a server beside it."""
    if options.cluster_config:
        yield _cluster(options.cluster_config, options)
        return
    count = options.hosts
    is_crowded = count > len(os.sched_getaffinity(0))
    for link in options.links or default_links:
        if (rate := LINKS[link]) is None:
            hosts, flags = ["localhost"] * count, (["-n", count], ["--servers", count])
            with tempfile.TemporaryDirectory() as folder:
                yield Site("shared memory", None, hosts, is_crowded, *flags, Path(folder), (), VARIABLES)
            continue
        with make_lab(count) as lab:
            lab.links.set_rate(rate)
            yield on_lab(lab, rate)
