"""tests/format1 to format3 are runs that versions 0.1.0 to 0.3.0 wrote, on synthetic pictures."""

from pathlib import Path

import pandas as pd
import pytest

import patchsweep

FORMAT_1, FORMAT_2, FORMAT_3 = (Path(__file__).parent / f"format{version}" for version in (1, 2, 3))


@pytest.mark.parametrize("run", [FORMAT_1, FORMAT_2, FORMAT_3])
def test_an_earlier_run_gives_the_tables_that_it_gave_then(program, run):
    outcome = program("task=report", f"report.runs={run}", "logger=none")
    assert outcome.code == 0
    for table in ["summary.csv"] + ["tradeoff.csv"] * (run != FORMAT_1):
        now, then = (pd.read_csv(folder / table) for folder in (outcome.folder, run))
        pd.testing.assert_frame_equal(now.drop(columns="dial", errors="ignore"), then)


def test_a_format_1_patch_opens_whole():
    patch = patchsweep.load_patch(FORMAT_1 / "patch-1.png")
    assert (patch.shape, patch.about["target"], len(patch.about["trained_on"])) == ("circle", 1, 6)
