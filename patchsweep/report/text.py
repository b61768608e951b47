"""Figures as text, and users' text kept as text."""

import re
from pathlib import Path

import pandas as pd

from patchsweep.runtime.files import replacing

FORMULA = re.compile(r"(?!-?\d+(\.\d+)?(e[-+]?\d+)?$)(?=[=+\-@\t\r])")
UNDEFINED = "–"


def write_csv(table: pd.DataFrame, path: Path) -> None:
    text = {column: table[column].map(_as_text) for column in table.select_dtypes(exclude="number")}
    with replacing(path) as partial:
        table.assign(**text).to_csv(partial, index=False)


def _as_text(value: object) -> object:
    """Add an apostrophe where a spreadsheet would run a user's text as a formula."""
    return f"'{value}" if isinstance(value, str) and FORMULA.match(value) else value


def as_fraction(rows: pd.DataFrame) -> str:
    """Format the first row's figure, as in '0.832 (0.71–0.91)', or alone where it has no interval."""
    if rows.empty or pd.isna(rows.value.iloc[0]):
        return UNDEFINED
    value, low, high = rows[["value", "low", "high"]].iloc[0]
    return f"{value:.3f}" + ("" if pd.isna(low) else f" ({low:.2f}–{high:.2f})")


def with_interval(rows: pd.DataFrame) -> str:
    """Format the first row's rate, as in '83% (71–91)'."""
    if rows.empty or pd.isna(rows.value.iloc[0]):
        return UNDEFINED
    value, low, high = rows[["value", "low", "high"]].iloc[0] * 100
    return f"{value:.0f}% ({low:.0f}–{high:.0f})"
