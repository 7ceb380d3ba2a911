"""Checks that the Python package's modules import each other in one direction only.

Every import counts: those inside functions, those for type annotations, and `import_module` with a literal name.

Usage: check_imports.py [ROOT]
"""

import ast
import graphlib
from collections.abc import Container, Iterator
from importlib.util import resolve_name
from pathlib import Path

from sources import PYTHON_SUFFIXES, run_check, sources

EXTENSION = "poseidon._native"  # A module without a source in Python.


def imports_of(code: str, package: str, modules: Container[str]) -> Iterator[str]:
    for node in ast.walk(ast.parse(code)):
        match node:
            case ast.Import(names):
                yield from (alias.name for alias in names)
            case ast.ImportFrom(module, names, level):
                base = resolve_name("." * level + (module or ""), package)
                yield from (f"{base}.{alias.name}" if f"{base}.{alias.name}" in modules else base for alias in names)
            case ast.Call(ast.Attribute(attr="import_module") | ast.Name("import_module"), [ast.Constant(str(name))]):
                yield name


def problems(root: Path) -> Iterator[str]:
    top = root / "python"
    files = {
        ".".join(path.with_suffix("").parts).removesuffix(".__init__"): path for path in sources(top, PYTHON_SUFFIXES)
    }
    modules = {*files, EXTENSION}
    graph = {
        module: sorted(set(imports_of((top / path).read_text(encoding="utf-8"), ".".join(path.parent.parts), modules)))
        for module, path in files.items()
    }
    while True:
        try:
            graphlib.TopologicalSorter(graph).prepare()
            return
        except graphlib.CycleError as error:
            cycle = error.args[1][::-1]
            yield "these modules import each other: " + " -> ".join(cycle)
            graph[cycle[0]].remove(cycle[1])  # The next round finds the next cycle.


if __name__ == "__main__":
    run_check(problems)
