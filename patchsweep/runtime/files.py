"""Files that appear whole or not at all, and the format version that they carry."""

import json
import re
import uuid
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import TYPE_CHECKING, Any

from filelock import FileLock
from safetensors import SafetensorError, safe_open

from patchsweep.errors import InputError, first_line

if TYPE_CHECKING:
    from torch import Tensor

FORMAT_VERSION = 7
HEADER_KEY = "patchsweep"


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yield a temporary path that becomes `path` if the block succeeds."""
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f".{uuid.uuid4().hex}.{path.name}")
    try:
        yield partial
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def check_format(version: object, path: Path) -> None:
    if version not in range(1, FORMAT_VERSION + 1):
        raise InputError(f"{path} has format {version}, and this patchsweep reads up to {FORMAT_VERSION}. Upgrade it.")


def read_text(path: Path, what: str, most_bytes: int) -> str:
    """Read a user's file in UTF-8 or UTF-16. A byte that is neither, as in a Latin-1 comment, becomes U+FFFD."""
    try:
        with path.open("rb") as file:
            content = file.read(most_bytes + 1)
    except OSError as error:
        raise InputError(f"Cannot read {what}={path} ({error.strerror}). Check the path.") from error
    if len(content) > most_bytes:
        raise InputError(f"{path} is over the limit of {most_bytes // 10**6} MB for {what}. Check the path.")
    return re.sub(r"\r*\n|\r", "\n", content.decode(json.detect_encoding(content), "replace"))


def write_json(path: Path, content: dict[str, Any]) -> None:
    with replacing(path) as partial:
        partial.write_text(json.dumps({"format": FORMAT_VERSION, **content}, indent=1), encoding="utf-8")


def read_json(path: Path) -> dict[str, Any]:
    try:
        content = dict(json.loads(path.read_bytes()))
    except (OSError, ValueError, TypeError) as error:
        raise InputError(f"Cannot read {path} ({first_line(error)}). Restore it, or run its job again.") from error
    check_format(content.pop("format", None), path)
    return content


def write_tensors(path: Path, tensors: dict[str, Tensor], about: dict[str, Any]) -> None:
    """Write a safetensors file that describes itself."""
    from safetensors.torch import save  # Imports PyTorch, which --help does not wait for.

    header = {HEADER_KEY: json.dumps({"format": FORMAT_VERSION, **about})}
    with replacing(path) as partial:
        partial.write_bytes(save({name: value.cpu().contiguous() for name, value in tensors.items()}, header))


def read_about(path: Path) -> dict[str, Any]:
    """Return what `write_tensors` recorded, or nothing for any other file."""
    try:
        with safe_open(path, "numpy") as file:
            about = json.loads((file.metadata() or {})[HEADER_KEY])
    except OSError, SafetensorError, KeyError, ValueError:
        return {}
    check_format(about.pop("format", None), path)
    return about


def make_folder(folder: Path, key: str) -> None:
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise InputError(f"Cannot make the folder {folder} ({error.strerror}). Set {key} to another place.") from error


def unpack_once(folder: Path, unpack: Callable[[Path], object]) -> None:
    """Have `unpack` make the folder elsewhere and then move it, since what a kill leaves would pass for all of it."""
    with FileLock(folder.with_name(f".{folder.name}.lock")):
        if not folder.is_dir():
            with TemporaryDirectory(dir=folder.parent, prefix=".") as partial:
                unpack(Path(partial))
                Path(partial, folder.name).rename(folder)


def modified(*paths: Path | None) -> tuple[int, ...]:
    """Return the files' dates, for the key of a cache that must notice an edit to one of them."""
    return tuple(path.stat().st_mtime_ns for path in paths if path and path.is_file())
