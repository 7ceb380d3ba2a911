"""What `pip install` has put in place."""

import ast
import enum
import subprocess
import sys
from pathlib import Path

import pytest

import poseidon

PACKAGE = Path(poseidon.__file__).parent


def libraries(path):
    lines = subprocess.check_output(["ldd", path], text=True).splitlines()
    return {words[0]: Path(words[2]) for words in map(str.split, lines) if words[1] == "=>"}


@pytest.mark.parametrize("program", ["psd_run", "psd_worker", "ps_server", "ps_master", "psd_predict"])
def test_the_programs_are_of_the_packages_version(programs, program):
    assert f" {poseidon.__version__}" in subprocess.check_output([programs / program, "--version"], text=True)


def test_the_extension_uses_the_packages_library_and_none_of_pytorchs():
    """So an upgrade of PyTorch needs no rebuild."""
    needed = libraries(poseidon._native.__file__)
    assert needed["libposeidon.so"].resolve().is_relative_to(PACKAGE.resolve())
    assert not [name for name in needed if "torch" in name or "c10" in name]


def declared(statements, classes):
    """The names that a stub's module or class declares. A base that only the stubs have adds its own."""
    for statement in statements:
        if isinstance(statement, ast.ClassDef):
            inherited = [each for base in statement.bases for each in classes.get(ast.unparse(base), [])]
            if statement.name.startswith("_"):
                classes[statement.name] = statement.body
            else:
                yield from (f"{statement.name}.{name}" for name in declared(inherited + statement.body, classes))
        targets = getattr(statement, "targets", [getattr(statement, "target", None)])
        yield getattr(statement, "name", None) or getattr(targets[0], "id", "_")


def defined(owner):
    for name, value in (owner.__members__ if isinstance(owner, enum.EnumMeta) else vars(owner)).items():
        yield name
        if isinstance(value, type) and not name.startswith("_"):
            yield from (f"{name}.{inner}" for inner in defined(value))


def test_the_stubs_name_exactly_what_the_extension_has():
    def public(names):
        return {name for name in names if not name.rpartition(".")[2].startswith("_")}

    stubs = ast.parse((PACKAGE / "_native.pyi").read_text())
    assert public(declared(stubs.body, {})) == public(defined(poseidon._native))
    assert (PACKAGE / "py.typed").exists()


def test_a_missing_mpi_gets_a_remedy(root):
    (library,) = (path for name, path in libraries(poseidon._native.__file__).items() if name.startswith("libmpi."))
    hide = ["unshare", "--mount", "sh", "-c", 'mount --bind /dev/null "$0" && exec "$@"', library]
    result = subprocess.run([*hide, sys.executable, "-c", "import poseidon"], capture_output=True, text=True)
    assert result.stderr.splitlines()[-1].endswith("on Debian or Ubuntu, `apt install openmpi-bin`")
    assert "During handling" not in result.stderr
