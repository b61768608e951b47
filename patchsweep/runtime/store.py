"""Fitted things, kept under a hash of everything that shaped them."""

import logging
import shutil
from collections import deque
from collections.abc import Generator, Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from patchsweep.errors import InputError
from patchsweep.runtime.files import read_json, write_json
from patchsweep.runtime.hashing import digest, file_digest

log = logging.getLogger(__name__)
MANIFEST = "entry.json"


class Entry:
    """One folder of the store. `recipe` holds all that shapes its content, and nothing else."""

    def __init__(self, store: Path, kind: str, recipe: dict[str, Any]) -> None:
        self.recipe = recipe
        self.folder = store / kind / digest(recipe)[:32]

    def checksums(self) -> dict[str, str]:
        return read_json(self.folder / MANIFEST)["checksums"]

    def is_intact(self) -> bool:
        try:
            recorded = self.checksums()
            return bool(recorded) and all(file_digest(self.folder / name) == recorded[name] for name in recorded)
        except InputError, OSError, LookupError, TypeError, ValueError:
            return False

    @contextmanager
    def writing(self) -> Iterator[Path]:
        """Yield a folder to fill, which becomes the entry if the block succeeds. Hold `locked` around it."""
        partial = self.folder.with_suffix(".partial")
        shutil.rmtree(partial, ignore_errors=True)
        partial.mkdir(parents=True)
        try:
            yield partial
            checksums = {path.name: file_digest(path) for path in partial.iterdir()}
            write_json(partial / MANIFEST, {"recipe": self.recipe, "checksums": checksums})
            if self.folder.exists():
                log.warning("Replacing the damaged store entry %s", self.folder)
                shutil.rmtree(self.folder)
            partial.rename(self.folder)
        finally:
            shutil.rmtree(partial, ignore_errors=True)


@contextmanager
def locked(entries: Iterable[Entry], *, wait: bool = True) -> Iterator[None]:
    """Keep other processes from fitting these entries. One order for all rules out deadlock."""
    with ExitStack() as stack:
        for folder in sorted({entry.folder for entry in entries}):
            stack.enter_context(FileLock(folder.with_suffix(".lock"), timeout=-1 if wait else 0))
        yield


def claimed[Group: Mapping[Any, Entry]](groups: Iterable[Group]) -> Generator[tuple[Group, bool]]:
    """Yield each group of entries under its locks, and whether any is still missing.

    One that another process holds is put off to the end, so jobs that need the same things share the work.
    """
    waiting = deque((group, False) for group in groups)
    while waiting:
        group, is_put_off = waiting.popleft()
        try:
            with locked(group.values(), wait=is_put_off):
                yield group, not all(entry.is_intact() for entry in group.values())
        except Timeout:
            waiting.append((group, True))
