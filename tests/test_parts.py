"""A job whose targets are split over several of Hydra's jobs."""

import json
import shutil

import pandas as pd
import pytest

from patchsweep.attacks.bank import PatchBank
from patchsweep.cli.worker import join_if_complete
from patchsweep.commands.evaluate import parts_of
from patchsweep.evaluation.job import Evaluation
from tests.conftest import write_photo

TARGETS = "target.classes=[3,0,4,2,1]"


def sorted_records(folder):
    keys = ["image", "target", "patch", "test_rotation", "test_scale"]
    return pd.read_parquet(folder / "records.parquet").sort_values(keys, ignore_index=True)


@pytest.mark.parametrize("settings", [["attack=translucent"], ["defense=fns", "test.timed=1", "data.labels=false"]])
def test_the_parts_join_into_the_job_that_one_process_gives(cli, settings, monkeypatch):
    settings = ["-m", "target.classes=[3,0,4,2,1],[2]", "test.batch_size=5", "transform.scale_max=0.6", *settings]
    whole = cli(*settings, "store=one", folder="whole")
    monkeypatch.setattr("patchsweep.metrics.summary.TARGETS_TOGETHER", 3)
    split = cli(*settings, "store=two", "targets_per_job=2", folder="split")
    assert split.code == 0 and "part 3 of 3" in split.err and "part" not in whole.err
    for path in [*whole.folder.glob("*.csv"), *whole.folder.glob("[01]/*.png")]:
        if path.name != "cost.csv":
            assert (split.folder / path.relative_to(whole.folder)).read_bytes() == path.read_bytes(), path.name
    pd.testing.assert_frame_equal(*(sorted_records(outcome.folder / "0") for outcome in (whole, split)))
    one, joined = (json.loads((outcome.folder / "0/job.json").read_bytes()) for outcome in (whole, split))
    assert (one["targets"], one["tuning"]) == (joined["targets"], joined["tuning"])
    assert not list(split.folder.glob("parts/**/*.parquet"))


def test_a_job_with_a_failed_part_has_no_figures(cli, monkeypatch):
    def fail(bank):
        if bank.specs[0].target == 4:
            raise RuntimeError("out of memory")

    monkeypatch.setattr(PatchBank, "on_train_start", fail)
    outcome = cli("-m", TARGETS, "targets_per_job=2")
    assert outcome.code == 1 and "Job 0: failed. RuntimeError: out of memory" in outcome.out
    assert pd.read_csv(outcome.folder / "summary.csv").empty


@pytest.mark.parametrize("edited", ["train", "test"])
def test_parts_that_saw_other_images_are_not_joined(cli, monkeypatch, tmp_path, edited):
    def run_and_edit(self, *arguments, run=Evaluation.run):
        run(self, *arguments)
        write_photo(tmp_path / edited / "0.png", 98)

    for number, name in enumerate(["test/0", "train/0", "train/1"]):
        write_photo(tmp_path / f"{name}.png", number)
    monkeypatch.setattr(Evaluation, "run", run_and_edit)
    outcome = cli("-m", TARGETS, "targets_per_job=3", "data.root=train", "data.test_root=test", "data.test_fraction=0")
    assert outcome.code == 1 and "parts differ in images" in outcome.out


def test_a_late_part_of_an_earlier_sweep_leaves_the_later_ones_job_alone(cli, tmp_path):
    folder = cli("-m", TARGETS, "targets_per_job=3").folder
    earlier = json.loads((folder / "sweep.json").read_bytes())
    shutil.copytree(folder / "parts", tmp_path / "parts")
    later = (cli("-m", TARGETS, "seed=1").folder / "0/records.parquet").read_bytes()
    shutil.copytree(tmp_path / "parts", folder / "parts", dirs_exist_ok=True)
    join_if_complete(folder, earlier, 0)
    assert (folder / "0/records.parquet").read_bytes() == later


@pytest.mark.parametrize(
    ("settings", "is_parallel", "sizes"),
    [([], True, [25, 25, 10]), (["trainer.bank_size=12"], True, [24, 24, 12]), ([], False, [])],
)
def test_only_parallel_jobs_are_split_unasked_and_into_whole_banks(job, settings, is_parallel, sizes):
    checked = job(*settings)
    checked.targets[:] = range(60)
    assert list(map(len, parts_of(checked, None, is_parallel))) == sizes
