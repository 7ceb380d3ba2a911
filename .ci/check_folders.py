"""Checks that no folder holds more source files than a reader can take in.

Usage: check_folders.py [ROOT]
"""

from collections import Counter
from collections.abc import Iterator
from pathlib import Path

from sources import CPP_SUFFIXES, PYTHON_SUFFIXES, run_check, sources

MOST_FILES = 25


def problems(root: Path) -> Iterator[str]:
    for folder, count in Counter(path.parent for path in sources(root, CPP_SUFFIXES | PYTHON_SUFFIXES)).items():
        if count > MOST_FILES:
            yield f"{folder}/ holds {count} source files, and the limit is {MOST_FILES}; give a job a folder of its own"


if __name__ == "__main__":
    run_check(problems)
