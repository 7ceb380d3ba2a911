"""Before a resize, Python imports this as it starts, because of poseidon_startup.pth. See launcher/rank/hold.h.

The script waits at its first line until the earlier attempt has ended. Meanwhile the installed libraries that it would
import first are loaded, which is most of its start. None of the user's own code runs before the release.
"""

import ast
import importlib.util
import os
import site
import sys
from pathlib import Path
from types import FrameType

_SOCKET = int(os.environ.pop("_POSEIDON_HOLD"))


def _is_inert(statement: ast.stmt) -> bool:
    """Whether it cannot change what a later import does, as setting a variable of the environment would."""
    match statement:
        case ast.FunctionDef() | ast.AsyncFunctionDef() | ast.ClassDef():
            return True
        case ast.If(test, _, []):
            return ast.unparse(test) in ("__name__ == '__main__'", "TYPE_CHECKING")
        case ast.Expr(value) | ast.Assign([ast.Name()], value):
            return not any(isinstance(node, ast.Call) for node in ast.walk(value))
    return False


def _load(module: str, statement: ast.stmt, seen: set[Path]) -> bool:
    spec = importlib.util.find_spec(module.partition(".")[0])
    if spec is None:
        return False
    place = Path(spec.origin or next(iter(spec.submodule_search_locations or [""])))
    libraries = [*site.getsitepackages(), site.getusersitepackages(), str(Path(os.__file__).parent)]
    if spec.origin in ("built-in", "frozen") or any(place.is_relative_to(each) for each in libraries):
        exec(ast.unparse(statement), {})
        return True
    return spec.submodule_search_locations is None and (place in seen or _load_libraries_of(place, seen))


def _load_libraries_of(source: Path, seen: set[Path]) -> bool:
    """In the order of its imports, up to the first statement that may matter to them. Returns whether there is none."""
    is_script = not seen
    seen.add(source)
    for statement in ast.parse(source.read_bytes()).body:
        match statement:
            case ast.Import(names):
                goes_on = all(_load(each.name, ast.Import([each]), seen) for each in names)
            case ast.ImportFrom(str(module), _, 0):
                goes_on = _load(module, statement, seen)
            case _:
                goes_on = _is_inert(statement) and not (is_script and isinstance(statement, ast.If))
        if not goes_on:
            return False
    return True


def _wait_at_first_line(frame: FrameType, event: str, argument: object) -> None:
    is_script = frame.f_globals.get("__name__") == "__main__"
    if not (is_script or frame.f_code.co_name == "_run_module_as_main"):
        return
    sys.setprofile(None)
    try:
        if is_script:
            _load_libraries_of(Path(frame.f_code.co_filename), set())
    except Exception:
        pass  # The script comes upon it by itself.
    os.write(_SOCKET, b"?")
    if not os.read(_SOCKET, 1):
        os._exit(1)
    os.close(_SOCKET)


os.set_inheritable(_SOCKET, False)
sys.setprofile(_wait_at_first_line)
