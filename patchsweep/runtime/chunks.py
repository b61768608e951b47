"""Tables in the store that grow a chunk at a time, so that an interruption loses only the last one."""

import logging
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
from filelock import FileLock

from patchsweep.runtime.fingerprints import program_fingerprint
from patchsweep.runtime.hashing import digest, file_digest

log = logging.getLogger(__name__)


class ChunkedTable:
    """Rows with a `key` column. `recipe` holds all that shapes them, apart from the keys and this program's code."""

    def __init__(self, store: Path, recipe: dict[str, Any]) -> None:
        self.folder = store / "results" / digest(recipe, program_fingerprint())[:32]
        self.lock = FileLock(self.folder.with_suffix(".lock"))
        self._pending: list[pa.Table] = []

    def read(self, columns: list[str] | None = None) -> pa.Table:
        """Return the rows of all the intact chunks. Each file is named by its checksum."""
        chunks = [pa.table({"key": pa.array([], pa.string())})]
        for path in sorted(self.folder.glob("[!.]*.parquet")):
            if path.stem == file_digest(path):
                chunks.append(pq.ParquetFile(path).read(columns, use_threads=False))
            elif self.lock.is_locked:
                log.warning("Replacing the damaged results %s", path)
                path.unlink()
        return pa.concat_tables(chunks, promote_options="default")

    def look_up(self, keys: Iterable[str | None], columns: list[str] | None = None) -> pa.Table:
        """Return one row for each key, which is all nulls if the table lacks it."""
        rows = self.read(columns)
        return rows.take(pc.index_in(pa.array(keys, pa.string()), rows["key"].combine_chunks()))

    def append(self, rows: pa.Table) -> None:
        self._pending.append(rows)
        # Small objects that outlive a batch pin its freed memory in the heap, so they are merged as they come.
        if len(self._pending) > 2:
            self._pending = [pa.concat_tables(self._pending, promote_options="default").combine_chunks()]

    def flush(self) -> None:
        """Write the appended rows as one chunk. The caller holds the lock."""
        if self._pending:
            self.folder.mkdir(exist_ok=True)
            partial = self.folder / ".partial"
            pq.write_table(pa.concat_tables(self._pending, promote_options="default"), partial)
            partial.replace(self.folder / f"{file_digest(partial)}.parquet")
            self._pending.clear()
