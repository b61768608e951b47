"""Digests of code, so that the store serves no result that other code produced."""

import dis
import hashlib
import site
import sys
import sysconfig
import uuid
from collections.abc import Iterator
from functools import cache
from importlib.metadata import version
from importlib.util import find_spec
from pathlib import Path
from types import CodeType, FunctionType, ModuleType
from typing import Any

import torch

from patchsweep.runtime.files import modified
from patchsweep.runtime.hashing import digest, file_digest

PACKAGE = Path(__file__).parent.parent
INSTALLED = (str(PACKAGE), sysconfig.get_path("stdlib"), site.getusersitepackages(), *site.getsitepackages())
LIBRARIES = ("patchsweep", "torch", "torchvision", "timm", "pillow", "numpy", "scikit-image")
# Python and pydantic generate these, and they hold addresses and line numbers.
GENERATED = ("__", "_abc_", "model_config")
SETTINGS = (int, float, str, tuple, list, dict)


@cache
def library_versions() -> dict[str, str]:
    return {name: version(name) for name in LIBRARIES}


@cache
def program_fingerprint() -> str:
    """Return a digest of this package's source and of its libraries' versions."""
    return digest([file_digest(path) for path in sorted(PACKAGE.rglob("*.py"))], library_versions())


def is_shipped(value: object) -> bool:
    return (value if isinstance(value, type) else type(value)).__module__.startswith("patchsweep.")


def code_fingerprint(value: object) -> str:
    """Return a digest of an object's state, its code, and the globals, closures and helpers that the code names.

    Code that is installed counts by its name and its file. An object that cannot be pickled gets a new digest every
    time, so nothing that it produced is ever reused.
    """
    hasher = _Hasher()
    try:
        hasher.add(value)
    except Exception:  # An object refuses to be pickled with an error of its own choice.
        return uuid.uuid4().hex
    return hasher.sha.hexdigest()


class _Hasher:
    def __init__(self) -> None:
        self.sha = hashlib.sha256()
        self.seen: dict[int, tuple[int, object]] = {}  # It holds each object, so that no id is used again.

    def add(self, value: Any) -> None:
        self.sha.update(type(value).__name__.encode())
        if value is None or type(value) in (bool, int, float, complex, str, type(...)):
            self.sha.update(f"{value!a};".encode())
        elif type(value) is bytes:
            self.sha.update(hashlib.sha256(value).digest())
        elif type(value) in (tuple, list):
            for part in (len(value), *value):
                self.add(part)
        elif id(value) in self.seen:
            self.add(self.seen[id(value)][0])
        else:
            self.seen[id(value)] = len(self.seen), value
            self.add(_parts(value))


def _parts(value: Any) -> Any:
    """Return simpler values that together define `value`."""
    if isinstance(value, torch.Tensor):
        data = value.detach().cpu().contiguous().flatten().view(torch.uint8)
        return str(value.dtype), tuple(value.shape), data.numpy().tobytes()
    if type(value) is dict:
        return list(value.items())
    if isinstance(value, set | frozenset):
        return sorted(map(code_fingerprint, value))
    if isinstance(value, CodeType):
        return value.co_code, value.co_consts, value.co_names, value.co_varnames, value.co_exceptiontable
    if isinstance(value, ModuleType):
        # A user's module may be handed to a helper, which then reads any of its settings and functions.
        own = {} if _is_installed(value.__name__) else vars(value)
        settings = {n: v for n, v in own.items() if isinstance(v, SETTINGS) and not n.startswith("__")}
        code = [v.__code__ for v in own.values() if isinstance(v, FunctionType) and v.__globals__ is own]
        return value.__name__, _file_of(value.__name__), settings, code
    if isinstance(value, FunctionType):
        # An installed decorator holds the user's function in its closure.
        cells = [cell.cell_contents for cell in value.__closure__ or ()]
        if _is_installed(module := value.__globals__.get("__name__", "")):
            return value.__qualname__, _file_of(module), cells
        return value.__code__, value.__defaults__, value.__kwdefaults__, vars(value), cells, list(_named_by(value))
    if isinstance(value, type):
        if _is_installed(value.__module__):
            return value.__qualname__, _file_of(value.__module__)
        own = {n: v for n, v in vars(value).items() if isinstance(v, FunctionType) or not n.startswith(GENERATED)}
        return value.__qualname__, value.__bases__, own
    if isinstance(value, property):
        return value.fget
    if hasattr(type(value), "__wrapped__") or type(value).__name__ == "_lru_cache_wrapper":
        return value.__wrapped__
    reduced = value.__reduce_ex__(4)
    return reduced if isinstance(reduced, str) else [list(p) if isinstance(p, Iterator) else p for p in reduced]


def _named_by(function: FunctionType) -> Iterator[object]:
    """Yield the globals that a function reads, what it reads from the user's modules, and the files that it imports."""
    codes = [function.__code__]
    for code in codes:
        codes += [constant for constant in code.co_consts if isinstance(constant, CodeType)]
    steps = [step for code in codes for step in dis.get_instructions(code)]
    names = dict.fromkeys(name for code in codes for name in code.co_names)
    found = [function.__globals__.get(step.argval) for step in steps if step.opname in ("LOAD_GLOBAL", "LOAD_NAME")]
    found += [cell.cell_contents for cell in function.__closure__ or ()]
    opened = set()
    for value in found:
        if isinstance(value, ModuleType) and not _is_installed(value.__name__) and value not in opened:
            opened.add(value)
            found += [vars(value).get(name) for name in names]
    yield from found
    for name in (step.argval for step in steps if step.opname == "IMPORT_NAME"):
        top = (name or function.__module__).partition(".")[0]
        if (spec := find_spec(top)) is None:  # A relative import, or one that is optional.
            spec = find_spec(function.__module__.partition(".")[0])
        if spec and spec.has_location and not str(spec.origin).startswith(INSTALLED):
            files = [path for folder in spec.submodule_search_locations or () for path in Path(folder).rglob("*.py")]
            yield [file_digest(path) for path in sorted(files) or [Path(str(spec.origin))]]


def _is_installed(module: str) -> bool:
    file = getattr(sys.modules.get(module), "__file__", None)
    return module != "__main__" and (module in sys.builtin_module_names or str(file).startswith(INSTALLED))


def _file_of(module: str) -> str:
    """Identify an installed module by its version and date, and any other by its name."""
    file = getattr(sys.modules.get(module), "__file__", None)
    if not file or not _is_installed(module) or module.startswith("patchsweep"):
        return module
    package = sys.modules[module.partition(".")[0]]
    return f"{module} {vars(package).get('__version__')} {modified(Path(file))}"
