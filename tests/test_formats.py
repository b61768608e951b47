"""tests/format1 to format6 hold what versions 0.1.0 to 0.7.0 wrote, on synthetic pictures."""

import json
import shutil
from pathlib import Path

import pandas as pd
import pytest
import timm
import yaml
from safetensors.torch import load_file

import patchsweep
from patchsweep.defenses.saliuitl.detector import Detector
from patchsweep.metrics.records import CELL
from patchsweep.runtime.store import Entry
from tests.detectors import write_colour_detector, write_scenes

FORMAT_1, FORMAT_2, FORMAT_3, FORMAT_4 = (Path(__file__).parent / f"format{version}" for version in (1, 2, 3, 4))
FORMAT_5, FORMAT_6 = FORMAT_4.with_name("format5"), FORMAT_4.with_name("format6")
COMMANDS_5 = yaml.safe_load((FORMAT_5 / "commands.yaml").read_text())
RUNS_4 = ["sweep", "defended", "per_image"]
NEW_METRICS = ["adversarial_nap", "clean_nap", "robust_accuracy", "converged", "attack_passes"]


def assert_same_figures(now, then):
    now, then = (rows[~rows.metric.isin(NEW_METRICS)].reset_index(drop=True) for rows in (now, then))
    pd.testing.assert_frame_equal(now, then, check_dtype=False)


@pytest.mark.parametrize("run", [FORMAT_1, FORMAT_2, FORMAT_3, *(FORMAT_4 / name for name in RUNS_4)])
def test_an_earlier_run_gives_the_tables_that_it_gave_then(program, run):
    outcome = program("task=report", f"report.runs={run}", "logger=none")
    tables = [path.name for path in run.glob("*.csv")]
    assert outcome.code == 0 and "summary.csv" in tables
    for table in tables:
        now, then = (pd.read_csv(folder / table) for folder in (outcome.folder, run))
        now = now[~now.metric.str.endswith("_nap")].reset_index(drop=True) if "metric" in now else now
        pd.testing.assert_frame_equal(now if "dial" in then else now.drop(columns="dial", errors="ignore"), then)


def test_a_format_1_patch_opens_whole():
    patch = patchsweep.load_patch(FORMAT_1 / "patch-1.png")
    assert (patch.shape, patch.about["target"], len(patch.about["trained_on"])) == ("circle", 1, 6)


@pytest.mark.parametrize("run", RUNS_4)
def test_a_format_4_command_fits_nothing_again_and_gives_the_same_figures(program, tmp_path, run):
    shutil.copytree(FORMAT_4, tmp_path, dirs_exist_ok=True)
    Path("trained").mkdir()
    shutil.copy("detector.safetensors", "trained")
    typed = json.loads((FORMAT_4 / run / "sweep.json").read_text())["jobs"][0]["arguments"]
    swept = ["-m", "defense=none,fns,patchcleanser"] if run == "sweep" else []
    typed = [argument for argument in typed if argument != "defense=none"]
    outcome = program(*typed, *swept, "aware=false", "trainer.accelerator=cpu")
    assert outcome.code == 0
    assert stored_fits(tmp_path) == stored_fits(FORMAT_4)
    assert_same_figures(*(pd.read_csv(folder / "summary.csv") for folder in (outcome.folder, FORMAT_4 / run)))


@pytest.mark.parametrize("run", COMMANDS_5["runs"])
def test_a_format_5_command_fits_nothing_again_and_gives_the_same_records(program, tmp_path, run):
    """These are the golden results: both tasks, both kinds of attack and every defense."""
    shutil.copytree(FORMAT_4 / "images", "images")
    shutil.copytree(FORMAT_5 / "store", "store")
    for name in ("weights", "detector"):
        shutil.copy(FORMAT_4 / f"{name}.safetensors", tmp_path)
    write_colour_detector(tmp_path)
    write_scenes(tmp_path)
    typed = COMMANDS_5["runs"][run].format(**COMMANDS_5).split()
    typed += ["aware=false", *["attack.published=true"] * (run == "hiding")]
    outcome = program(*typed, "store=store", "test.timed=0", "logger=none", "trainer.accelerator=cpu")
    assert outcome.code == 0 and stored_fits(tmp_path) == stored_fits(FORMAT_5)
    assert_same_figures(patchsweep.read_sweep(outcome.folder), patchsweep.read_sweep(FORMAT_5 / run))
    assert_same_figures(*(pd.read_csv(folder / "summary.csv") for folder in (outcome.folder, FORMAT_5 / run)))
    for path in (FORMAT_5 / run).rglob("records.parquet"):
        then, now = (pd.read_parquet(one) for one in (path, outcome.folder / path.relative_to(FORMAT_5 / run)))
        # The pixels' hash follows the CPU's rounding, and the boxes are counted in the prediction columns.
        plain = [name for name in then if not name.endswith(("boxes", "by_dial", "digest"))]
        then, now = (
            rows[plain].sort_values(["image", "patch", "target", *CELL], ignore_index=True) for rows in (then, now)
        )
        pd.testing.assert_frame_equal(now, then, rtol=1e-3)


def test_format_6_gives_its_figures_its_stored_patch_and_its_saved_defense(program, tmp_path):
    shutil.copytree(FORMAT_4 / "images", "images")
    shutil.copy(FORMAT_4 / "weights.safetensors", tmp_path)
    shutil.copytree(FORMAT_6 / "store", "store")
    then = pd.read_csv(FORMAT_6 / "sweep/summary.csv")
    report = program("task=report", f"report.runs={FORMAT_6 / 'sweep'}", "logger=none", folder="report")
    assert_same_figures(pd.read_csv(report.folder / "summary.csv"), then)
    typed = json.loads((FORMAT_6 / "sweep/sweep.json").read_text())["jobs"][0]["arguments"]
    again = program("-m", *(one.replace("defense=none", "defense=none,fns") for one in typed), "aware=false")
    assert stored_fits(tmp_path) == stored_fits(FORMAT_6)
    assert_same_figures(pd.read_csv(again.folder / "summary.csv"), then)
    model = timm.create_model("test_resnet", num_classes=3)
    model.load_state_dict(load_file("weights.safetensors"))
    assert patchsweep.load_defense(FORMAT_6 / "sweep/1/defense.safetensors", model).value == 1.4


def stored_fits(root):
    return {path.relative_to(root) for path in root.glob("store/*/*/entry.json")}


def test_every_entry_of_a_format_4_store_is_intact():
    manifests = list(FORMAT_4.glob("store/*/*/entry.json"))
    assert {path.parts[-3] for path in manifests} == {"attacks", "detectors", "patches"}
    for path in manifests:
        assert Entry(FORMAT_4 / "store", path.parts[-3], json.loads(path.read_text())["recipe"]).is_intact()
    [stored] = FORMAT_4.glob("store/detectors/*/detector.safetensors")
    assert Detector.load(stored).threshold(0.02) == pytest.approx(0.01673, abs=1e-5)


def test_a_format_4_detector_gives_the_outputs_that_it_gave_then():
    model = timm.create_model("test_resnet", num_classes=3)
    model.load_state_dict(load_file(FORMAT_4 / "weights.safetensors"))
    defense, then = (
        patchsweep.load_defense(FORMAT_4 / "detector.safetensors", model),
        pd.read_csv(FORMAT_4 / "verdicts.csv"),
    )
    output = defense(defense.read(*(FORMAT_4 / file for file in then.file)))
    assert output.score.tolist() == pytest.approx(then.score.tolist(), rel=1e-3)
    # One of the images set the threshold, and rounding decides its side.
    clear = ((then.score / defense.threshold - 1).abs() > 1e-3).to_numpy()
    for column in ("flagged", "prediction", "recovered"):
        assert (getattr(output, column).numpy() == then[column])[clear].all()
