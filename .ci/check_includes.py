"""Checks that includes point one way: worker, python, predict, bench -> runtime -> ps, allreduce, sfb -> core.

Usage: check_includes.py [ROOT]
"""

import re
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

SCHEMES = frozenset({"ps", "allreduce", "sfb"})
LIBRARY = SCHEMES | {"core", "runtime"}

# What each top folder may include besides itself. Tests may include anything.
MAY_INCLUDE: dict[str, frozenset[str]] = {
    "core": frozenset(),
    **dict.fromkeys(SCHEMES, frozenset({"core"})),
    "launcher": frozenset({"core"}),
    **dict.fromkeys(("runtime", "python", "bench", "predict", "worker", "examples"), LIBRARY),
}
PUBLIC_FOLDERS = (Path("core/include"), Path("runtime/include"))
PROGRAMS = (Path("worker"), Path("examples"), Path("server/main.cc"))
SUFFIXES = {".h", ".cc", ".cu", ".cuh"}

INCLUDE = re.compile(r'\s*#\s*include\s*([<"])([^>"]+)[>"]')
STANDARD_HEADER = re.compile(r"[a-z_]+")


@dataclass(frozen=True)
class Include:
    """Paths are relative to the root. A header from outside the project has no target."""

    source: Path
    line: int
    name: str
    target: Path | None


def is_public(path: Path) -> bool:
    return any(path.is_relative_to(folder) for folder in PUBLIC_FOLDERS)


def resolve(root: Path, name: str, folders: list[Path]) -> Path | None:
    for folder in folders:
        path = (root / folder / name).resolve()
        if path.is_file() and path.is_relative_to(root):
            return path.relative_to(root)
    return None


def read_includes(root: Path) -> Iterator[Include]:
    paths = (path for folder in MAY_INCLUDE for path in (root / folder).rglob("*") if path.suffix in SUFFIXES)
    for path in sorted(paths):
        source = path.relative_to(root)
        for line, text in enumerate(path.read_text(encoding="utf-8").splitlines(), start=1):
            if match := INCLUDE.match(text):
                quote, name = match.groups()
                beside = [source.parent] if quote == '"' else []
                yield Include(source, line, name, resolve(root, name, [*beside, Path(), *PUBLIC_FOLDERS]))


def broken_rule(include: Include) -> str | None:
    source, target = include.source, include.target
    if is_public(source) and not (is_public(target) if target else STANDARD_HEADER.fullmatch(include.name)):
        return "a public header may include only public and standard headers"
    if target is None:
        return None
    for program in PROGRAMS:
        if source.is_relative_to(program):
            return None if is_public(target) or target.is_relative_to(program) else f"{program} must use the public API"
    here, there = source.parts[0], target.parts[0]
    return None if there == here or there in MAY_INCLUDE[here] else f"{here}/ may not include {there}/"


def check_scheme_choice(includes: list[Include]) -> Iterator[str]:
    """One file in runtime/ names all three schemes, and no other file there names any."""
    named: dict[Path, set[str]] = {}
    for include in includes:
        if include.source.parts[0] == "runtime" and include.target and include.target.parts[0] in SCHEMES:
            named.setdefault(include.source, set()).add(include.target.parts[0])
    if list(named.values()) != [SCHEMES]:
        found = "; ".join(f"{path} includes {', '.join(sorted(schemes))}" for path, schemes in named.items())
        yield f"runtime/: exactly one file must include schemes, and all three, but {found or 'none does'}"


def main(arguments: list[str]) -> int:
    root = Path(arguments[0]).resolve() if arguments else Path(__file__).resolve().parents[1]
    includes = list(read_includes(root))
    problems = [f"{each.source}:{each.line}: {each.name}: {rule}" for each in includes if (rule := broken_rule(each))]
    problems += check_scheme_choice(includes)
    for problem in problems:
        print(problem, file=sys.stderr)
    return 1 if problems else 0


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
