"""tests/format1 and tests/format2 are runs that versions 0.1.0 and 0.2.0 wrote, on synthetic pictures."""

from pathlib import Path

import pandas as pd
import pytest

import patchsweep

FORMAT_1, FORMAT_2 = (Path(__file__).parent / f"format{version}" for version in (1, 2))


@pytest.mark.parametrize(("run", "table"), [(FORMAT_1, "summary"), (FORMAT_2, "summary"), (FORMAT_2, "tradeoff")])
def test_an_earlier_run_gives_the_tables_that_it_gave_then(program, run, table):
    outcome = program("task=report", f"report.runs={run}", "logger=none")
    assert outcome.code == 0
    pd.testing.assert_frame_equal(*(pd.read_csv(folder / f"{table}.csv") for folder in (outcome.folder, run)))


def test_a_format_1_patch_opens_whole():
    patch = patchsweep.load_patch(FORMAT_1 / "patch-1.png")
    assert (patch.shape, patch.about["target"], len(patch.about["trained_on"])) == ("circle", 1, 6)
