"""Runs clang-tidy on each file of a build, unless the file has passed before with the same contents.

Usage: tidy.py BUILD_FOLDER CACHE_FOLDER PROCESSES
"""

import hashlib
import json
import re
import shlex
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
SETTINGS = ROOT / ".clang-tidy"


def inputs_of(entry: dict[str, str]) -> list[Path]:
    """The file, and every header that it includes."""
    command = shlex.split(entry["command"])
    del command[command.index("-o") : command.index("-o") + 2]
    rule = subprocess.check_output([*command, "-M"], cwd=entry["directory"], text=True)
    return [Path(entry["directory"], name.replace("\\ ", " ")) for name in re.findall(r"(?:\\ |[^\s\\])+", rule)[1:]]


def checksum_of(entry: dict[str, str]) -> str:
    """Of all that clang-tidy's verdict depends on. A clone in another folder has the same."""
    parts = [subprocess.check_output(["clang-tidy", "--version"]), entry["command"].encode()]
    parts += (path.read_bytes() for path in (SETTINGS, *inputs_of(entry)))
    return hashlib.sha256(b"\0".join(parts).replace(bytes(ROOT), b"")).hexdigest()


def passes(entry: dict[str, str], build: Path, cache: Path) -> bool:
    passed = cache / checksum_of(entry)
    command = ["clang-tidy", "--quiet", f"--config-file={SETTINGS}", f"-p={build}", entry["file"]]
    if passed.exists() or subprocess.run(command).returncode == 0:
        passed.touch()
    return passed.exists()


def main(build: Path, cache: Path, processes: int) -> int:
    cache.mkdir(parents=True, exist_ok=True)
    entries = json.loads((build / "compile_commands.json").read_text())
    # clang-tidy cannot read today's CUDA, so it sees the kernels as the doubles compile them.
    ours = [entry for entry in entries if not entry["file"].endswith(".cu") and "/nanobind/" not in entry["file"]]
    with ThreadPoolExecutor(processes) as pool:
        verdicts = list(pool.map(lambda entry: passes(entry, build, cache), ours))
    return 0 if verdicts and all(verdicts) else 1


if __name__ == "__main__":
    sys.exit(main(Path(sys.argv[1]), Path(sys.argv[2]), int(sys.argv[3])))
