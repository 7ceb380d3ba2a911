"""The entry point of the programs, which lie inside the package."""

import os
import signal
import sys
from pathlib import Path
from typing import NoReturn

from poseidon import _native


def run() -> NoReturn:
    become(Path(sys.argv[0]).name, sys.argv[1:])


def become(name: str, arguments: list[str]) -> NoReturn:
    program = Path(_native.__file__).with_name("bin") / name
    for ignored_by_python in (signal.SIGPIPE, signal.SIGXFSZ):
        signal.signal(ignored_by_python, signal.SIG_DFL)
    os.execv(program, [str(program), *arguments])
