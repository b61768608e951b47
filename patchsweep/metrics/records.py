"""records.parquet: one row per test image, cell, patch and target."""

from collections.abc import Iterable
from pathlib import Path

import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq

from patchsweep.errors import InputError, first_line
from patchsweep.runtime.files import FORMAT_VERSION, check_format, replacing
from patchsweep.transforms.axes import AXES
from patchsweep.transforms.boxes import FIELDS

CELL = [axis.column for axis in AXES]
BOXES = pa.list_(pa.struct({name: pa.int32() if name == "class" else pa.float32() for name in FIELDS}))
SCHEMA = pa.schema(
    {
        "image": pa.string(),
        "source": pa.string(),
        "label": pa.int32(),
        "clean_prediction": pa.int32(),
        "target": pa.int32(),
        "patch": pa.string(),
        "obtrusiveness": pa.float64(),
        **{axis.column: pa.string() if axis.choices else pa.float64() for axis in AXES},
        "x": pa.float32(),
        "y": pa.float32(),
        "angle": pa.float32(),
        "scale": pa.float32(),
        "prediction": pa.int32(),
        "eligible": pa.bool_(),
        "success": pa.bool_(),
        "undefended_prediction": pa.int32(),
        "score": pa.float64(),
        "flagged": pa.bool_(),
        "recovered_prediction": pa.int32(),
        "recovery_passes": pa.int32(),
        "clean_defended_prediction": pa.int32(),
        "clean_score": pa.float64(),
        "clean_flagged": pa.bool_(),
        "clean_recovered_prediction": pa.int32(),
        "hidden": pa.bool_(),
        **{f"{whose}boxes": BOXES for whose in ("clean_", "undefended_", "", "recovered_")},
        **{f"clean_{whose}boxes": BOXES for whose in ("defended_", "recovered_")},
        "by_dial": pa.list_(pa.int32()),
        "clean_by_dial": pa.list_(pa.int32()),
        "certified": pa.bool_(),
        "attacked_digest": pa.string(),
        **{name: pa.int32() for name in ("answers", "right_answers", "undefended_right_answers")},
    },
    metadata={"patchsweep.format": str(FORMAT_VERSION)},
)
# Format 1 had no defenses, so these columns equal others there, and the rest that later formats added are empty.
SAME_IN_FORMAT_1 = {"undefended_prediction": "prediction", "clean_defended_prediction": "clean_prediction"}


def write_records(path: Path, batches: Iterable[pa.Table]) -> None:
    with replacing(path) as partial, pq.ParquetWriter(partial, SCHEMA) as writer:
        for batch in batches:
            writer.write_table(batch)


def read_records(path: Path, columns: list[str], filters: list[tuple] | None = None) -> pd.DataFrame:
    """Read the records. Text columns come as categoricals, which keeps millions of rows small."""
    try:
        stored = pq.read_schema(path)
        check_format(int(stored.metadata[b"patchsweep.format"]), path)
        sources = {name: name if name in stored.names else SAME_IN_FORMAT_1.get(name) for name in columns}
        needed = list({source for source in sources.values() if source})
        text = [name for name in needed if SCHEMA.field(name).type == pa.string()]
        table = pq.read_table(path, columns=needed, filters=filters, read_dictionary=text)
        found = {
            name: table[source] if source else pa.nulls(len(table), pa.float64()) for name, source in sources.items()
        }
        return pa.table(found).to_pandas()
    except (OSError, KeyError, pa.ArrowException) as error:
        raise InputError(f"Cannot read {path} ({first_line(error)}). Restore it, or run its job again.") from error


def attacked_digests(path: Path) -> dict[tuple[str, int], str]:
    """Return the as-in-training images' digests, by image and target. Formats 1 to 3 have none."""
    filters = [("patch", "=", "trained")]
    rows = read_records(path, ["image", "target", "attacked_digest"], filters).dropna(subset="attacked_digest")
    return dict(zip(zip(rows.image, rows.target.fillna(-1), strict=True), rows.attacked_digest, strict=True))
