"""The pipeline on the detector of red people and blue cars, where each outcome can be told beforehand."""

import shutil
from functools import partial

import pandas as pd
import pytest
from PIL import Image

import patchsweep
from patchsweep.attacks.hiding import HidingBank
from tests.conftest import QUICK_ON_BOXES
from tests.detectors import PERSON, write_scene

AS_TRAINED = "test_rotation.isna() and test_scale.isna()"


def figures(outcome, **wanted):
    """The as-trained rows of the trained patch, by metric."""
    assert outcome.code == 0, outcome.err
    rows = pd.read_csv(outcome.folder / "summary.csv").query(AS_TRAINED)
    for column, value in ({"patch": "trained"} | wanted).items():
        rows = rows[rows[column] == value]
    return rows.set_index("metric")


@pytest.fixture
def green(tmp_path):
    Image.new("RGB", (8, 8), (0, 255, 0)).save(tmp_path / "green.png")
    return ["attack=file", f"attack.path={tmp_path}/green.png", "~attack.steps", "target=person"]


def test_a_hiding_patch_beats_its_controls_and_empty_images_are_no_wins(detect):
    # Some test scenes are training scenes upside down, and would be kept out of the first fit alone.
    detect = partial(detect, "data.join_near_copies=false")
    outcome = detect("test.rotation=[45]", "test.scale=[0.05]", "logger=wandb")
    assert figures(outcome).loc["success_rate", ["value", "n"]].tolist() == [1, 6]
    assert figures(outcome, patch="noise").value["success_rate"] < 0.5
    assert "finds no person in them: 2 of 8" in outcome.out and "hiding person" in outcome.out
    rows = pd.read_parquet(outcome.folder / "records.parquet").query("patch == 'trained'")
    left_out = rows[rows.image.isin(["car.png", "empty.png"])]
    assert len(left_out) == 6 and not (left_out.eligible | left_out.success).any() and left_out.boxes.isna().all()
    assert rows[rows.eligible].groupby("test_scale").success.mean().to_dict() == {0.05: 0}
    one = rows.query(f"image == 'one-0.png' and {AS_TRAINED}").iloc[0]
    assert [one.x, one.y, one.scale, len(one.clean_boxes), len(one.boxes)] == pytest.approx([24, 40, 0.2, 1, 0])
    assert patchsweep.load_patch(outcome.folder / "patch-0.png").about["target_name"] == "person"
    assert Image.open(outcome.folder / "examples/0.png").size == (2 * 96 + 4, 96)
    assert "1 from the store" in detect("data.test_root=null", folder="again").err


def test_an_interrupted_fit_ends_with_the_same_patch(detect, monkeypatch):
    keys = ["attack.steps=8", "attack.jitter=true", "transform.rotation_max=30", "trainer.checkpoint_seconds=0"]
    whole, step, steps = detect(*keys, "store=whole", folder="whole"), HidingBank.training_step, []

    def interrupting(bank, batch):
        steps.append(bank.global_step)
        if len(steps) == 5:
            raise KeyboardInterrupt
        return step(bank, batch)

    monkeypatch.setattr(HidingBank, "training_step", interrupting)
    assert detect(*keys).code == 130
    resumed = detect(*keys)
    assert steps == [0, 1, 2, 3, 4, 4, 5, 6, 7]
    assert (resumed.folder / "patch-0.png").read_bytes() == (whole.folder / "patch-0.png").read_bytes()


def test_scenarios_differ_in_the_boxes_that_they_hide(detect, green):
    outcome = detect("-m", "scenario=single,multi_object,double,triangle", *green)
    nmaps = [figures(outcome, scenario=name).value["adversarial_nmap"] for name in ("single", "multi_object")]
    assert nmaps == pytest.approx([2 / 8, 0], abs=0.01)
    assert figures(outcome, scenario="single").value[["hidden_rate", "clean_nmap"]].tolist() == pytest.approx([1, 1])
    # The double patch lies mostly outside the cell that this victim looks at.
    assert figures(outcome, scenario="double").loc["adversarial_nmap", ["value", "n"]].isna().all()


def test_each_target_and_any_class_choose_their_own_images(detect, green):
    outcome = detect("target.classes=[person,1]", *green)
    assert [figures(outcome, target=target).n["success_rate"] for target in (0, 1)] == [6, 1]
    assert pd.read_csv(outcome.folder / "pooled.csv").query("metric == 'adversarial_nmap'").n.tolist() == [7]
    assert figures(detect("scenario.any_class=true", *green)).n["success_rate"] == 7
    untargeted = figures(detect("scenario.any_class=true", "attack=per_image", folder="any"))
    assert untargeted.n["hidden_rate"] == 7 and untargeted.target.isna().all()


def test_results_do_not_depend_on_the_batch(detect, green):
    outcome = detect("-m", "test.batch_size=1,5", "transform.rotation_max=90", "scenario=multi_object", *green)
    first, second = (pd.read_parquet(outcome.folder / f"{job}/records.parquet") for job in (0, 1))
    columns = ["patch", "image", "x", "angle", "success", "hidden", "prediction"]
    pd.testing.assert_frame_equal(
        *(rows[columns].sort_values(columns[:2], ignore_index=True) for rows in (first, second))
    )


def test_a_triangle_is_trained_and_saved_as_one(detect):
    outcome = detect("scenario=triangle", "attack.steps=2", "attack.jitter=true", "attack.palette=[[0,1,0]]")
    assert patchsweep.load_patch(outcome.folder / "patch-0.png").obtrusiveness == pytest.approx(0.5, abs=0.01)
    again = detect("attack=file", f"attack.path={outcome.folder}/patch-0.png", "~attack.steps", folder="again")
    assert "trained for a detector, in scenario=triangle" in again.out


def test_per_image_follows_transform_and_stays_on_its_box(detect):
    outcome = detect("-m", "attack=per_image", "transform.scale_min=0.01,0.2", "transform.scale_max=0.2")
    assert figures(outcome, job=1).loc["hidden_rate", ["value", "n"]].tolist() == [1, 6]
    assert figures(outcome, job=0).value["success_rate"] < 1
    left, top, right, bottom = Image.open(outcome.folder / "1/patch-0.png").getbbox()
    assert right - left == bottom - top == pytest.approx(0.2 * (32**2 + 44**2) ** 0.5, abs=1.2)


def test_attacked_images_from_elsewhere_count_where_the_clean_ones_have_boxes(detect, colour_files, tmp_path):
    shutil.copytree(colour_files / "test", tmp_path / "attacked")
    write_scene(tmp_path / "attacked/one-0.png", 100, [])
    write_scene(tmp_path / "attacked/empty.png", 107, [(2, 2, PERSON)])
    outcome = detect("attack=folder", f"attack.root={tmp_path}/attacked", "~attack.steps")
    assert figures(outcome).loc["success_rate", ["value", "n"]].tolist() == pytest.approx([1 / 7, 7])


def test_saliuitl_recovers_the_boxes(detect, saved_on_boxes):
    outcome = detect("defense=saliuitl", f"defense.path={saved_on_boxes}", "test.rotation=[45]")
    values = figures(outcome).value
    rates = ["effective_attack_rate", "recovery_rate", "lost_prediction_rate", "success_rate", "hidden_rate"]
    assert values[rates].tolist() == [1, 1, 0, 0, 0]
    assert values[["adversarial_nmap", "clean_nmap"]].tolist() == pytest.approx([1, 1])
    curve = pd.read_csv(outcome.folder / "tradeoff.csv").query("metric == 'recovery_rate'").set_index("threshold")
    assert curve.value[[0, 1]].tolist() == [1, 0]
    assert (
        Image.open(outcome.folder / "examples/0.png").width == 3 * 96 + 8 and (outcome.folder / "stages.png").is_file()
    )


def test_a_scan_and_the_api_give_boxes(detect, saved_on_boxes, tmp_path):
    write_scene(tmp_path / "scene.png", 7, [(1, 2, PERSON), (4, 3, (0, 0, 255))])
    scene = Image.open(tmp_path / "scene.png")
    (tmp_path / "suspect").mkdir()
    scene.crop((0, 16, 96, 80)).resize((288, 192)).save(tmp_path / "suspect/clean.png")
    scene.paste((0, 255, 0), (19, 35, 30, 46))
    scene.save(tmp_path / "suspect/patched.png")
    outcome = detect(
        "task=scan", f"data.test_root={tmp_path}/suspect", "defense=saliuitl", f"defense.path={saved_on_boxes}"
    )
    scan = pd.read_csv(outcome.folder / "scan.csv", index_col="file", dtype={"prediction": str})
    patched = scan.loc["patched.png"]
    assert [patched.prediction, patched.prediction_name, patched.flagged] == ["1", "'=car", True]
    assert set(patched.recovered.split()) == {"0", "1"} and (outcome.folder / patched["mask"]).is_file()
    boxes = pd.read_csv(outcome.folder / "boxes.csv").query("file == 'clean.png' and name == 'person'")
    assert boxes.iloc[0][["left", "top", "right", "bottom"]].tolist() == [3 * 8, 3 * 2, 3 * 40, 3 * 46]

    defense = patchsweep.load_defense(saved_on_boxes)
    for own in (defense, patchsweep.load_defense(saved_on_boxes, model=defense.extractor.victim.original)):
        output = own(own.read(tmp_path / "suspect/patched.png"))
        assert [boxes[0].shape for boxes in (output.prediction, output.recovered)] == [(1, 6), (2, 6)]
        assert output.score.item() == pytest.approx(patched.score)

    plain = detect("task=scan", folder="plain")
    assert "8 images searched" in plain.out and len(list((plain.folder / "masks").iterdir())) == 8


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        (["target.classes=toaster"], "no class 'toaster'"),
        (["~victim.class_names"], "no class 'person'. Its 2 classes have indices only"),
        (["~victim.cfg"], "victim.cfg is not set"),
        (["victim.checkpoint=missing.weights"], "Cannot read victim.checkpoint"),
        (["victim.confidence=0.9999999", "data.join_near_copies=false"], "finds no person in the 15 training images"),
        (["attack=eot"], "attack=eot is for classifiers"),
        (["location=max_saliency"], "the boxes give the patches' places"),
        (["scenario=triangle", "attack.shape=circle"], "cuts a square patch"),
        (["attack=per_image", "attack.size=20"], "patches grow with their boxes"),
        (["attack=per_image", "scenario.any_class=true", "target=person"], "untargeted here"),
        ([*QUICK_ON_BOXES, "defense.recovery.agreeing=1"], "tries every mask"),
        (["task=finetune"], "fits classifiers"),
        ([*QUICK_ON_BOXES, "defense.training.size=9"], "patches grow with their boxes"),
    ],
)
def test_what_does_not_suit_a_detector_is_refused(detect, changes, message):
    outcome = detect(*changes)
    assert outcome.code == 2 and message in outcome.err


def test_test_images_with_nothing_to_hide_are_refused(detect, tmp_path):
    write_scene(tmp_path / "blank/0.png", 500, [])
    outcome = detect(f"data.test_root={tmp_path}/blank")
    assert outcome.code == 2 and "finds no person in the 1 test images" in outcome.err


@pytest.mark.parametrize("changes", [["attack=hiding"], ["attack=per_image", "scenario=multi_object"]])
def test_what_needs_a_detector_is_refused_on_a_classifier(cli, changes):
    outcome = cli(*changes)
    assert outcome.code == 2 and "victim=darknet" in outcome.err


def test_one_report_joins_a_classifier_and_a_detector(cli, detect, program):
    folders = [
        run("test=as_trained", "attack.steps=2", folder=name).folder for run, name in ((cli, "a"), (detect, "b"))
    ]
    outcome = program("task=report", f"report.runs=[{folders[0]},{folders[1]}]", "logger=none")
    assert outcome.code == 0 and "target toaster and hiding person" in outcome.out
