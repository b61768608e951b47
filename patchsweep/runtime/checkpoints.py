"""Checkpoints that let an interrupted fit go on where it stopped."""

import logging
import shutil
import time
from collections.abc import Callable, Iterable
from pathlib import Path

from patchsweep.runtime.hashing import digest, file_digest
from patchsweep.runtime.store import Entry

log = logging.getLogger(__name__)


class Checkpoints:
    """The checkpoints of one fit, each named by its checksum. The locks of the fit's `entries` protect them."""

    def __init__(self, store: Path, entries: Iterable[Entry], seconds: float, kind: str = "") -> None:
        self.folder = store / "checkpoints" / (digest([entry.recipe for entry in entries])[:32] + kind)
        self.seconds, self.saved_at = seconds, time.monotonic()

    @property
    def is_due(self) -> bool:
        return time.monotonic() - self.saved_at >= self.seconds

    def latest(self) -> Path | None:
        for path in self.folder.glob("*.ckpt"):
            if path.stem == file_digest(path):
                return path
            log.warning("Passing over the damaged checkpoint %s", path)
        return None

    def save(self, write: Callable[[Path], object]) -> None:
        self.folder.mkdir(parents=True, exist_ok=True)
        write(partial := self.folder / "partial")
        newest = partial.replace(self.folder / f"{file_digest(partial)}.ckpt")
        for path in set(self.folder.glob("*.ckpt")) - {newest}:
            path.unlink()
        self.saved_at = time.monotonic()

    def discard(self) -> None:
        shutil.rmtree(self.folder, ignore_errors=True)
