"""Each figure answers the question that it seems to answer."""

import itertools
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest
import torch
from PIL import Image

from patchsweep.defenses.none import Undefended
from patchsweep.defenses.saliuitl.calibration import DetectorSplits
from patchsweep.defenses.saliuitl.detector import CLEAN, SHARE, WHOLE, Detector
from patchsweep.evaluation import cost
from patchsweep.evaluation.grid import shared_base
from patchsweep.runtime.files import read_about, write_tensors
from patchsweep.transforms.ranges import Support
from patchsweep.victims.preprocessing import Preprocessing
from tests.conftest import QUICK_DETECTOR, write_photo


def placements(outcome, job, cell):
    records = pd.read_parquet(outcome.folder / f"{job}/records.parquet")
    return records[records[cell].notna()][["image", "x", "y", "angle", "scale"]].reset_index(drop=True)


def test_jobs_that_differ_in_their_training_ranges_are_tested_alike(cli):
    shared = cli("-m", "transform.rotation_max=10,90")
    pd.testing.assert_frame_equal(*(placements(shared, job, "test_scale") for job in (0, 1)))
    assert 0 < placements(shared, 1, "test_scale").angle.abs().max() <= 10 and "do not compare" not in shared.out
    chosen = cli("-m", "transform.rotation_max=10,90", "test.base.rotation_max=45")
    assert 10 < placements(chosen, 0, "test_scale").angle.abs().max() <= 45


@pytest.mark.parametrize(
    ("scales", "expected"), [([(0.1, 0.3), (0.2, 0.5)], (0.2, 0.3)), ([(0.1, 0.2), (0.4, 0.5)], (0.1, 0.5))]
)
def test_the_base_is_the_shared_range_or_else_all_of_them(scales, expected):
    trainings = [
        Support((0, 0), scale, place) for scale, place in zip(scales, ("max_saliency", "min_saliency"), strict=True)
    ]
    assert shared_base(trainings) == {"scale_min": expected[0], "scale_max": expected[1], "location": "random"}
    assert shared_base(trainings[:1] * 2) == {}


def test_runs_that_were_tested_on_different_ranges_are_not_passed_off_as_one_grid(cli):
    for angle in (10, 90):
        cli(f"transform.rotation_max={angle}", folder=str(angle))
    assert "do not compare" in cli("task=report", "report.runs=[10,90]").out


def test_an_adaptive_attack_names_the_defense_that_it_was_made_against(cli):
    outcome = cli("-m", "attack=adaptive", "attack.stealth=0", "defense=fns,themis", "test=as_trained")
    assert "attack made against saliuitl" in outcome.out
    assert set(pd.read_csv(outcome.folder / "summary.csv").attack_against) == {"saliuitl"}
    for table in ("table1.md", "table1.tex", "table1.csv", "report.html"):
        assert "adaptive (against saliuitl)" in (outcome.folder / table).read_text()


def test_an_identity_defense_costs_as_much_as_none_on_a_noisy_clock(job, monkeypatch):
    victim, random = job().victim, np.random.default_rng(0)
    ticks = itertools.accumulate(random.lognormal(-7, 0.3, 10_000))
    monkeypatch.setattr(cost, "time", SimpleNamespace(perf_counter=lambda: next(ticks)))
    timings = [cost._compared(victim, Undefended(victim), victim.probe()) for _ in range(200)]
    assert np.median([defended / undefended for undefended, defended, _ in timings]) == pytest.approx(1, abs=0.07)


def test_the_threshold_is_set_on_photographs_that_neither_train_nor_stop_the_detector(job):
    splits = job("data=sample", "data.root=null").splits
    roles = DetectorSplits.of(splits.train, splits.validation)
    parts = [{example.digest for example in part} for part in (roles.train, roles.stopping, roles.calibrating)]
    assert [len(part) for part in parts] == [5, 1, 4] and len(set.union(*parts)) == 10


def test_the_false_alarm_rate_holds_when_photographs_have_many_images(saved_defense):
    detector, generator = Detector.load(saved_defense), torch.Generator().manual_seed(0)
    sizes = torch.tensor([12] * 5 + [1] * 14)
    # All the images of a photograph score alike, which is the worst case. A uniform score exceeds t in 1 − t of cases.
    draws = torch.rand(2000, len(sizes), generator=generator).repeat_interleave(sizes, dim=1)
    shares = (1 / sizes.double()).repeat_interleave(sizes)
    thresholds = [replace(detector, validation={CLEAN: scores, SHARE: shares}).threshold(0.1) for scores in draws]
    assert 1 - np.mean(thresholds) == pytest.approx(0.1, abs=0.005)


def test_a_rate_that_the_photographs_cannot_back_is_not_the_one_stated(cli):
    outcome = cli(*QUICK_DETECTOR, "defense.false_alarm_rate=0.02", "test=as_trained")
    assert "false_alarm_rate=0.077" in outcome.out and "false_alarm_rate=0.02" not in outcome.out


@pytest.mark.parametrize("size", [(400, 300), (300, 400), (256, 256), (2000, 100), (30, 20)])
def test_the_tiles_of_a_picture_reach_all_its_corners(size):
    image = Image.new("RGB", size)
    for number, (x, y) in enumerate(itertools.product((0, size[0] - 3), (0, size[1] - 3)), 1):
        image.paste((50 * number, 0, 0), (x, y, x + 3, y + 3))
    tiles = Preprocessing((3, 224, 224), "nearest", 0.875, "center", (0,) * 3, (1,) * 3).tiles(image)
    assert tiles.shape[1:] == (3, 224, 224) and set(np.unique(tiles)) == {0, 50, 100, 150, 200}


@pytest.mark.parametrize("is_old", [False, True])
def test_a_scan_flags_a_patch_outside_the_victims_crop(cli, saved_defense, tmp_path, is_old):
    detector = Detector.load(saved_defense)
    kept = {name: scores for name, scores in detector.validation.items() if not (is_old and name in (WHOLE, SHARE))}
    write_tensors(
        tmp_path / "saved.safetensors", replace(detector, validation=kept).tensors(), read_about(saved_defense)
    )
    for seed in range(8):
        pixels = np.array(Image.open(write_photo(tmp_path / f"wide/clean-{seed}.png", 200 + seed, (100, 50))))
        pixels[18:32, 1:15] = np.random.default_rng(seed).integers(0, 2, (14, 14, 3)) * 255
        Image.fromarray(pixels).save(tmp_path / f"wide/patched-{seed}.png")
    outcome = cli("task=scan", "data.test_root=wide", "defense=saliuitl", "defense.path=saved.safetensors")
    table = pd.read_csv(outcome.folder / "scan.csv")
    clean, patched = table[:8], table[8:]
    assert patched.flagged.all() and patched["mask"].notna().all() and clean.flagged.sum() <= 2
    assert patched.recovered.tolist() == clean.recovered.tolist()


def test_a_saved_defense_is_measured_with_the_recovery_that_it_was_saved_with(job, tmp_path):
    def defended(*overrides):
        checked = job(*overrides)
        return checked.fit_defense()

    defended(*QUICK_DETECTOR, "defense.recovery.fill=mean").save(tmp_path / "saved.safetensors")
    saved = ["defense=saliuitl", f"defense.path={tmp_path}/saved.safetensors"]
    assert defended(*saved).recovery.fill == "mean"
    assert defended(*saved, "defense.recovery.fill=biharmonic").recovery.fill == "biharmonic"
