"""What the checks in this folder share: the list of the project's sources, and the way to report."""

import os
import sys
from collections.abc import Callable, Iterable
from pathlib import Path

CPP_SUFFIXES = frozenset({".h", ".cc", ".cu", ".cuh"})
PYTHON_SUFFIXES = frozenset({".py", ".pyi"})


def sources(root: Path, suffixes: frozenset[str]) -> list[Path]:
    """Relative to the root. Hidden folders, builds and virtualenvs are left out."""
    found: list[Path] = []
    for folder, children, names in os.walk(root):
        here = Path(folder).relative_to(root)
        if here.parts and (here.match(".*") or here.parts[0].startswith("build") or is_generated(names)):
            children.clear()
        else:
            found += (here / name for name in names if Path(name).suffix in suffixes)
    return sorted(found)


def is_generated(names: list[str]) -> bool:
    return "CMakeCache.txt" in names or "pyvenv.cfg" in names


def run_check(find_problems: Callable[[Path], Iterable[str]]) -> None:
    """Checks the tree that the command line names, or this one. The exit status is 1 if there is a problem."""
    root = Path(sys.argv[1]).resolve() if len(sys.argv) > 1 else Path(__file__).resolve().parents[1]
    sys.exit("\n".join(find_problems(root)) or None)
