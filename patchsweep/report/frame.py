"""A sweep as a DataFrame, for Python users."""

import warnings
from contextlib import suppress

import pandas as pd

from patchsweep.errors import some_of
from patchsweep.report.sweep import Sweep
from patchsweep.report.tables import pooled_table, summary_table


def sweep_frame(sweep: Sweep, *, pooled: bool) -> pd.DataFrame:
    if sweep.unfinished:
        warnings.warn(f"These jobs have no results: {some_of(job.name for job in sweep.unfinished)}", stacklevel=3)
    table = pooled_table(sweep) if pooled else summary_table(sweep)
    for column in {"job", *sweep.keys} & set(table):
        with suppress(ValueError, TypeError):  # A key with names or paths for values stays text.
            table[column] = pd.to_numeric(table[column].replace("null", None))
    return table
