"""A process whose output a benchmark follows as it comes."""

import contextlib
import re
import subprocess
import threading
import time
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import TypeVar

from bench.sites import BenchError

PATIENCE_S = 300

Value = TypeVar("Value")


def wait_until(condition: Callable[[], Value], explain: Callable[[], str], patience_s: float = PATIENCE_S) -> Value:
    deadline = time.monotonic() + patience_s
    while not (value := condition()):
        if time.monotonic() > deadline:
            raise BenchError(f"waited in vain for {explain()}")
        time.sleep(0.02)
    return value


class Watched:
    def __init__(
        self,
        argv: Sequence[object],
        cleanup: contextlib.ExitStack,
        env: Mapping[str, str] | None = None,
        cwd: Path | None = None,
    ) -> None:
        self.lines: list[tuple[float, str]] = []
        """Of both streams, each with the time at which it came."""
        self.process = subprocess.Popen(
            list(map(str, argv)),
            env=env,
            cwd=cwd,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            errors="replace",
        )
        cleanup.callback(self.process.wait)
        cleanup.callback(self.process.kill)
        self._reader = threading.Thread(target=self._read, daemon=True)
        self._reader.start()

    def _read(self) -> None:
        assert self.process.stdout is not None
        with self.process.stdout as output:
            for line in output:
                self.lines.append((time.monotonic(), line))

    @property
    def output(self) -> str:
        return "".join(line for _, line in self.lines)

    @property
    def runs(self) -> bool:
        return self.process.poll() is None

    def wait_for(self, pattern: str, after: float = 0) -> tuple[float, re.Match[str]]:
        """The first such line since that time."""

        def found() -> list[tuple[float, re.Match[str]]]:
            is_over = not self._reader.is_alive()
            matches = [(at, match) for at, line in self.lines if at > after and (match := re.search(pattern, line))]
            if is_over and not matches:
                raise BenchError(f"the job has ended before '{pattern}':\n{self.output}")
            return matches

        return wait_until(found, lambda: f"'{pattern}':\n{self.output}")[0]

    def wait(self, status: int = 0, patience_s: float = PATIENCE_S) -> None:
        wait_until(lambda: not self.runs, lambda: f"the job's end:\n{self.output}", patience_s)
        self._reader.join(1)
        if self.process.returncode != status:
            raise BenchError(f"the job has ended with {self.process.returncode}, and not {status}:\n{self.output}")
