"""Per-image results, computed once and kept in the store."""

import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa
from filelock import Timeout
from torch import Tensor

from patchsweep.data.example import Example, Preprocess, load_batch
from patchsweep.runtime.chunks import ChunkedTable
from patchsweep.runtime.hashing import digest
from patchsweep.runtime.settings import Runtime

# Maps a batch of examples and their (N, 3, H, W) images to columns of N values.
Compute = Callable[[list[Example], Tensor], dict[str, Any]]


@dataclass(frozen=True, eq=False)
class Request:
    """The rows that are wanted of one table: one for each condition and image.

    `keys` identify the images, in the order of the examples, with None for those that need no row.
    """

    table: ChunkedTable
    keys: Sequence[str | None]
    conditions: Mapping[str, Compute]

    def read(self, columns: list[str] | None = None) -> pa.Table:
        """Return the rows of the first condition, then those of the second, and so on."""
        return self.table.look_up((key and name + key for name in self.conditions for key in self.keys), columns)

    def missing(self) -> np.ndarray:
        """Return a (conditions, images) mask of the rows that the store lacks."""
        absent = self.read(["key"])["key"].is_null().to_numpy().reshape(len(self.conditions), len(self.keys))
        return absent & np.array([key is not None for key in self.keys], bool)


def short_key(*parts: object) -> str:
    return digest(*parts)[:20]


def compute_missing(
    requests: Sequence[Request],
    examples: Sequence[Example],
    preprocess: Preprocess,
    runtime: Runtime,
    label: str,
    batch_size: int = 16,
) -> None:
    """Fill the tables, decoding each image once. A table that another job is filling is left to the end."""
    counts = {request: int(request.missing().sum()) for request in requests}
    waiting = [request for request in requests if counts[request]]
    with runtime.progress(label, sum(counts.values()), delay=1) as bar:
        while waiting:
            with ExitStack() as stack:
                missing = {request: request.missing() for request in _lock_some(waiting, stack)}
                bar.total -= sum(counts[request] - int(mask.sum()) for request, mask in missing.items())
                for request in missing:
                    stack.callback(request.table.flush)
                flushed_at = time.monotonic()
                # Batches have fixed places in the list, so a resumed test rounds as an undisturbed one does.
                for start in range(0, len(examples), batch_size):
                    for count in _compute_batch(missing, examples, slice(start, start + batch_size), preprocess):
                        bar.update(count)
                        if time.monotonic() - flushed_at >= runtime.trainer.checkpoint_seconds:
                            for request in missing:
                                request.table.flush()
                            flushed_at = time.monotonic()
            waiting = [request for request in waiting if request not in missing]


def _lock_some(requests: Sequence[Request], stack: ExitStack) -> list[Request]:
    """Lock the tables that are free, or else wait for the first. No lock is held while waiting."""
    held = []
    for request in requests:
        with suppress(Timeout):
            stack.enter_context(request.table.lock.acquire(timeout=0))
            held.append(request)
    if not held:
        stack.enter_context(requests[0].table.lock)
    return held or [requests[0]]


def _compute_batch(
    missing: dict[Request, np.ndarray], examples: Sequence[Example], span: slice, preprocess: Preprocess
) -> Iterator[int]:
    """Append the rows that are missing for one batch of images, and yield their number, condition by condition."""
    needed = np.flatnonzero(np.any([mask[:, span].any(axis=0) for mask in missing.values()], axis=0)) + span.start
    if not len(needed):
        return
    images = load_batch([examples[position] for position in needed], preprocess)
    for request, mask in missing.items():
        for (name, compute), wanted in zip(request.conditions.items(), mask[:, needed], strict=True):
            if positions := needed[wanted].tolist():
                columns = compute([examples[p] for p in positions], images if wanted.all() else images[wanted])
                request.table.append(pa.table({"key": [f"{name}{request.keys[p]}" for p in positions]} | columns))
                yield len(positions)
