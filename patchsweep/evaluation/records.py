"""records.parquet: one row per test image, cell, patch and target."""

from collections.abc import Iterable
from pathlib import Path

import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq

from patchsweep.errors import InputError, first_line
from patchsweep.files import FORMAT_VERSION, check_format, replacing

CELL = ["test_rotation", "test_scale", "test_location"]
SCHEMA = pa.schema(
    {
        "image": pa.string(),
        "source": pa.string(),
        "label": pa.int32(),
        "clean_prediction": pa.int32(),
        "target": pa.int32(),
        "patch": pa.string(),
        "obtrusiveness": pa.float64(),
        "test_rotation": pa.float64(),
        "test_scale": pa.float64(),
        "test_location": pa.string(),
        "x": pa.float32(),
        "y": pa.float32(),
        "angle": pa.float32(),
        "scale": pa.float32(),
        "prediction": pa.int32(),
        "eligible": pa.bool_(),
        "success": pa.bool_(),
    },
    metadata={"patchsweep.format": str(FORMAT_VERSION)},
)


def write_records(path: Path, batches: Iterable[pa.Table]) -> None:
    with replacing(path) as partial, pq.ParquetWriter(partial, SCHEMA) as writer:
        for batch in batches:
            writer.write_table(batch)


def read_records(path: Path, columns: list[str], filters: list[tuple] | None = None) -> pd.DataFrame:
    """Text columns come as categoricals, which keeps millions of rows small."""
    try:
        check_format(int(pq.read_schema(path).metadata[b"patchsweep.format"]), path)
        text = [name for name in columns if SCHEMA.field(name).type == pa.string()]
        return pq.read_table(path, columns=columns, filters=filters, read_dictionary=text).to_pandas()
    except (OSError, KeyError, pa.ArrowException) as error:
        raise InputError(f"Cannot read {path} ({first_line(error)}). Restore it, or run its job again.") from error
