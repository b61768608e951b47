"""Fitted things, kept under a hash of everything that shaped them."""

import hashlib
import logging
import shutil
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

from filelock import FileLock

from patchsweep.errors import InputError
from patchsweep.files import read_json, write_json
from patchsweep.hashing import digest

log = logging.getLogger(__name__)
MANIFEST = "entry.json"


class Entry:
    """One folder of the store. `recipe` holds all that shapes its content, and nothing else."""

    def __init__(self, store: Path, kind: str, recipe: dict[str, Any]) -> None:
        self.recipe = recipe
        self.folder = store / kind / digest(recipe)[:32]

    def is_intact(self) -> bool:
        if not self.folder.is_dir():
            return False
        try:
            recorded = read_json(self.folder / MANIFEST)["checksums"]
            return all(_checksum(self.folder / name) == checksum for name, checksum in recorded.items())
        except (InputError, OSError):
            return False

    @contextmanager
    def writing(self) -> Iterator[Path]:
        """Yield a folder to fill, which becomes the entry if the block succeeds. Hold `locked` around it."""
        partial = self.folder.with_suffix(".partial")
        shutil.rmtree(partial, ignore_errors=True)
        partial.mkdir(parents=True)
        yield partial
        checksums = {path.name: _checksum(path) for path in partial.iterdir()}
        write_json(partial / MANIFEST, {"recipe": self.recipe, "checksums": checksums})
        if self.folder.exists():
            log.warning("Replacing the damaged store entry %s", self.folder)
            shutil.rmtree(self.folder)
        partial.rename(self.folder)


@contextmanager
def locked(entries: Iterable[Entry]) -> Iterator[None]:
    """Keep other processes from fitting these entries. One order for all rules out deadlock."""
    with ExitStack() as stack:
        for folder in sorted({entry.folder for entry in entries}):
            stack.enter_context(FileLock(folder.with_suffix(".lock")))
        yield


def _checksum(path: Path) -> str:
    return hashlib.sha256(path.read_bytes()).hexdigest()
