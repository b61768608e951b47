"""The record of the files that we wrote into a folder. Only those are ever replaced or deleted.

A file is recorded with its checksum before it gets its name, so a kill leaves none unrecorded, and one that the user
has edited since counts as theirs.
"""

import json
import os
import shutil
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path, PurePosixPath
from tempfile import mkdtemp

from patchsweep.runtime.hashing import file_digest
from patchsweep.runtime.layout import MANIFEST

DRAFT_PREFIX = ".draft-of-patchsweep-"


@contextmanager
def publishing(folder: Path) -> Iterator[Path]:
    """Yield an empty folder to write into. If the block succeeds, its files move to `folder` and are recorded."""
    folder.mkdir(parents=True, exist_ok=True)
    draft = Path(mkdtemp(prefix=DRAFT_PREFIX, dir=folder))
    try:
        yield draft
        checksums = _checksums(draft, [draft])
        taken = {name for name in checksums if os.path.lexists(folder / name)}
        if foreign := sorted(taken - set(own_files(folder, taken.__contains__))):
            raise FileExistsError(f"{folder / foreign[0]} is not a file that patchsweep wrote, so it is not replaced")
        _append(folder, checksums)
        for name in checksums:
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            (draft / name).replace(folder / name)
    finally:
        shutil.rmtree(draft, ignore_errors=True)


def reserve(folder: Path, names: Iterable[str]) -> None:
    """Record files that Hydra is about to write, whatever their content will be. One that exists is not taken over."""
    _append(folder, {name: None for name in names if not (folder / name).exists()})


def adopt(folder: Path, subfolders: Sequence[Path]) -> None:
    """Record what a library has written for us, in subfolders that hold nothing else."""
    # A link or an empty folder has no checksum, and would outlast the run.
    for path in sorted((path for top in subfolders for path in (top, *top.rglob("*"))), reverse=True):
        with suppress(OSError):
            path.unlink() if path.is_symlink() else path.rmdir()
    _append(folder, _checksums(folder, subfolders))


def own_files(folder: Path, wanted: Callable[[str], object] = bool, *, reserved: bool = True) -> list[str]:
    """Return the `wanted` files, relative to `folder`, that we wrote and that nobody has changed."""
    return [
        name
        for name, checksums in _read(folder).items()
        if wanted(name)
        and (path := folder / name).is_file()
        and not path.is_symlink()
        and (reserved if None in checksums else file_digest(path) in checksums)
    ]


def remove(folder: Path, names: Iterable[str]) -> None:
    """Delete these of our files, the subfolders that this empties, and the drafts that a kill has left."""
    for name in names:
        (folder / name).unlink(missing_ok=True)
        with suppress(OSError):
            for parent in PurePosixPath(name).parents[:-1]:
                (folder / parent).rmdir()
    for draft in folder.glob(f"{DRAFT_PREFIX}*"):
        shutil.rmtree(draft, ignore_errors=True)


def _checksums(folder: Path, subfolders: Iterable[Path]) -> dict[str, str | None]:
    files = (path for subfolder in subfolders for path in sorted(subfolder.rglob("*")) if path.is_file())
    return {path.relative_to(folder).as_posix(): file_digest(path) for path in files}


def _append(folder: Path, checksums: dict[str, str | None]) -> None:
    with (folder / MANIFEST).open("a", encoding="ascii") as file:
        # The line break comes first, to end a line that a full disk has cut short.
        file.write(f"\n{json.dumps(checksums)}")


def _read(folder: Path) -> dict[str, set[str | None]]:
    recorded: dict[str, set[str | None]] = {}
    for line in (folder / MANIFEST).read_bytes().splitlines() if (folder / MANIFEST).is_file() else []:
        with suppress(ValueError):
            for name, checksum in json.loads(line).items():
                # A run may come from somebody else, and its manifest must not reach outside it.
                if not Path(name).anchor and ".." not in Path(name).parts:
                    recorded.setdefault(name, set()).add(checksum)
    return recorded
