"""Checks that includes point one way: down the layers within a top folder, and down the top folders.

Usage: check_includes.py [ROOT]
"""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from sources import CPP_SUFFIXES, run_check, sources

SCHEME_LIST = Path(__file__).resolve().parents[1] / "core/settings/scheme_list.h"
SCHEMES = frozenset(re.findall(r" X\((\w+)\)", SCHEME_LIST.read_text(encoding="utf-8")))
LIBRARY = SCHEMES | {"core", "runtime"}

# The folders within each top folder, from the lowest layer to the highest. "." holds the top folder's own files.
# A file may include from its own layer and from lower ones.
LAYERS: dict[str, tuple[str, ...]] = {
    "core": ("include", "base", "settings", "keeper", "math", "code", "transport", "scheme", "device", "gpu", "cuda"),
    **dict.fromkeys(SCHEMES, (".",)),
    "runtime": ("include", "progress", "plan", "trace", "checkpoint", "job", "updates", "async", "sync", "step", "."),
    "launcher": (
        *("preload", "os", "job", "net", "master", "describe"),
        *("preflight", "ship", "members", "tasks", "rank", "supervise", "."),
    ),
    "worker": ("base", "data", "network", "."),
    "server": (".",),
    "predict": (".",),
    "python": ("native",),
    "bench": ("programs",),
    "examples": ("cpp",),
}
# The other top folders that each may include. The runtime knows a scheme only by its SchemeType.
MAY_INCLUDE: dict[str, frozenset[str]] = {
    "core": frozenset(),
    **dict.fromkeys((*SCHEMES, "runtime", "launcher"), frozenset({"core"})),
    **dict.fromkeys(("python", "bench", "predict"), LIBRARY),
}
PUBLIC_FOLDERS = (Path("core/include"), Path("runtime/include"))
# These see the library as a user's program does.
PROGRAMS = frozenset({"worker", "server", "examples"})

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


def layer_of(path: Path) -> str:
    return path.parts[1] if len(path.parts) > 2 else "."


def has_layer(path: Path) -> bool:
    return layer_of(path) in LAYERS.get(path.parts[0], ())


def read_includes(root: Path, files: list[Path]) -> Iterator[Include]:
    for source in files:
        for line, text in enumerate((root / source).read_text(encoding="utf-8").splitlines(), start=1):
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
    here, there = source.parts[0], target.parts[0]
    if here == there:
        lower = LAYERS[here][: LAYERS[here].index(layer_of(source)) + 1]
        return None if layer_of(target) in lower else f"{source.parent}/ may not include {target.parent}/"
    if here in PROGRAMS:
        return None if is_public(target) else f"{here}/ must use the public API"
    return None if there in MAY_INCLUDE[here] else f"{here}/ may not include {there}/"


def problems(root: Path) -> Iterator[str]:
    files = [path for path in sources(root, CPP_SUFFIXES) if path.parts[0] != "tests"]
    for folder in sorted({path.parent for path in files if not has_layer(path)}):
        yield f"{folder}/ has no layer; give it its place in LAYERS, in .ci/check_includes.py"
    includes = list(read_includes(root, list(filter(has_layer, files))))
    yield from (f"{each.source}:{each.line}: {each.name}: {rule}" for each in includes if (rule := broken_rule(each)))


if __name__ == "__main__":
    run_check(problems)
