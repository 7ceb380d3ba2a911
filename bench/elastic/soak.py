"""Elastic jobs under random events, which overlap with each other, with saves and with resizes."""

import collections
import contextlib
import os
import random
import re
import signal
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor

from bench.elastic.churn import HOSTS, MOST_AWAY, TIMEOUT_S, ElasticJob, JobOfTasks, JobOnHosts
from bench.elastic.replay import check_weights, newest_checkpoint
from bench.elastic.watched import wait_until
from bench.lab import make_lab
from bench.options import Options
from bench.sites import BenchError
from bench.table import Row

KINDS = ["join", "leave", "kill", "freeze", "cut"]
EVENTS_IN_A_BURST = 5
JOBS_AT_ONCE = 5
LINK_BITS_PER_S = 2e7
"""It sets the pace of the steps, so that several jobs can share the cores."""


def _signal(pid: int, sent: signal.Signals) -> None:
    with contextlib.suppress(ProcessLookupError):
        os.kill(pid, sent)


class _Soak:
    def __init__(self, job: ElasticJob, seed: int) -> None:
        self.counts: collections.Counter[str] = collections.Counter()
        self.diary: list[str] = []
        self._job = job
        self._dice = random.Random(seed)
        self._cut: set[int] = set()
        self._timers: list[threading.Timer] = []

    def _later(self, most_s: float, action: Callable[[], None]) -> None:
        self._timers.append(threading.Timer(self._dice.uniform(0, most_s), action))
        self._timers[-1].start()

    def _prepare(self, kind: str, host: int) -> Callable[[], None] | None:
        """Nothing, if that cannot happen to the host now."""
        job, away = self._job, self._job.away()
        may_go = host not in away and len(away) < MOST_AWAY and (host > 0 or isinstance(job, JobOfTasks))
        if kind == "join":
            return (lambda: job.join(host)) if host in away else None
        if kind == "cut":
            return None if host in self._cut else lambda: self._pull_cable(host)
        workers = job.processes(host, "psd_worker")
        if kind == "leave" and workers and self._dice.random() < 0.25:  # As when a host shuts down.
            return lambda: _signal(workers[0], signal.SIGTERM)
        if kind == "leave":
            return (lambda: job.leave(host)) if may_go else None
        if not (victims := job.victims(host) if kind == "kill" else job.processes(host, "psd_worker", "keeper")):
            return None
        victim = self._dice.choice(victims + workers)
        return (lambda: _signal(victim, signal.SIGKILL)) if kind == "kill" else lambda: self._freeze(victim)

    def _pull_cable(self, host: int) -> None:
        def reconnect() -> None:
            self._job.lab.reconnect(host)
            self._cut.remove(host)

        self._cut.add(host)
        self._job.lab.cut(host)
        self._later(5 * TIMEOUT_S, reconnect)

    def _freeze(self, pid: int) -> None:
        _signal(pid, signal.SIGSTOP)
        self._later(3 * TIMEOUT_S, lambda: _signal(pid, signal.SIGCONT))

    def _await_save(self) -> bool:
        """For a moment. A killed worker may have left a draft."""
        earlier, deadline = self._job.files(".partial-*"), time.monotonic() + 0.3
        while time.monotonic() < deadline:
            if self._job.files(".partial-*") - earlier:
                return True
            time.sleep(0.0005)
        return False

    def suffer(self) -> None:
        time.sleep(self._dice.uniform(0, 1.5))
        while True:
            kind = self._dice.choice(KINDS)
            hosts = self._dice.sample(range(HOSTS), HOSTS)
            host, event = next(((k, each) for k in hosts if (each := self._prepare(kind, k))), (0, None))
            if event:
                break
            time.sleep(0.02)
        self.counts["events during a resize"] += self._job.is_resizing()
        self.counts["events during a save"] += self._dice.random() < 0.5 and self._await_save()
        event()
        self.counts[kind + "s"] += 1
        self.diary.append(f"{time.strftime('%T')} {kind} on node{host}")

    def await_progress(self) -> None:
        """Once all cables are in and nothing is frozen, the job must save again and again."""
        for timer in self._timers:
            timer.join()
        saved, saves = self._job.files("step-*"), 0

        def has_gone_on() -> bool:
            nonlocal saved, saves
            for host in self._job.needed() if time.monotonic() > mends_at else ():
                self._job.join(host)
            now = self._job.files("step-*")
            saved, saves = saved | now, saves + bool(now - saved)
            return saves >= 3

        mends_at = time.monotonic() + 10
        wait_until(has_gone_on, lambda: "the job to go on", 120)

    def finish(self) -> None:
        job = self._job
        job.stop()

        def left() -> dict[int, str]:
            return {pid: name for host in range(HOSTS) for pid, name in job.lab.programs(host).items()}

        wait_until(lambda: not left(), lambda: f"the end of {left()}", 30)
        if "starts anew" in (output := "".join(each.output for each in job.started)):
            raise BenchError("the job has started over")
        check_weights(job.trainer, newest_checkpoint(job.folders))
        self.counts["resizes"] = len(re.findall(r"\] resize \d", job.log))
        self.counts["restarts"] = len(re.findall(r"\] restart \d", job.log))
        self.counts["changes of the chief task"] = output.count("leads the job from now on")
        self.counts["resumes from another host's disk"] = len(re.findall(r"resumed from .* on node", output))
        self.counts["jobs with the right weights"] = 1


def _run_job(seed: int, events: int, options: Options) -> collections.Counter[str]:
    with make_lab(HOSTS, ["KexAlgorithms curve25519-sha256"]) as lab, contextlib.ExitStack() as cleanup:
        lab.links.set_rate(LINK_BITS_PER_S, burst_bytes=16_000)
        meet = "meeting" if seed % 4 == 1 else "tcp://node0:2222"
        job = JobOfTasks(lab, cleanup, meet) if seed % 2 else JobOnHosts(lab, cleanup)
        run = _Soak(job, seed)
        try:
            for event in range(events):
                if event % EVENTS_IN_A_BURST == 0:
                    run.await_progress()
                run.suffer()
            run.await_progress()
            run.finish()
        except BenchError as error:
            path = options.out / f"soak-{seed}.log"
            path.write_text("\n".join([*run.diary, job.log, *(f"-- {k.process.pid}\n{k.output}" for k in job.started)]))
            raise BenchError(f"with seed {seed}, {error}; see {path}") from None
    return run.counts


def soak(options: Options) -> Iterator[Row]:
    """Seeded random events. Every job must go on after each burst, leave no process, and have the right weights."""
    jobs, events = (2, EVENTS_IN_A_BURST) if options.quick else (40, 25)
    with ThreadPoolExecutor(JOBS_AT_ONCE) as pool:
        runs = [pool.submit(_run_job, seed, events, options) for seed in range(jobs)]
    if errors := [str(run.exception()) for run in runs if run.exception()]:
        raise BenchError("\n".join(errors))
    counts = sum((run.result() for run in runs), collections.Counter[str]())
    for what in [*(kind + "s" for kind in KINDS), *sorted(counts.keys() - {kind + "s" for kind in KINDS})]:
        yield {"what": what, "count": counts[what]}
