"""tests/format1 is a run that version 0.1.0 wrote, on synthetic pictures."""

from pathlib import Path

import pandas as pd

import patchsweep

FORMAT_1 = Path(__file__).parent / "format1"


def test_a_format_1_run_gives_the_summary_that_it_gave_then(program):
    outcome = program("task=report", f"report.runs={FORMAT_1}", "logger=none")
    assert outcome.code == 0
    pd.testing.assert_frame_equal(pd.read_csv(outcome.folder / "summary.csv"), pd.read_csv(FORMAT_1 / "summary.csv"))


def test_a_format_1_patch_opens_whole():
    patch = patchsweep.load_patch(FORMAT_1 / "patch-1.png")
    assert (patch.shape, patch.about["target"], len(patch.about["trained_on"])) == ("circle", 1, 6)
