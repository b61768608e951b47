import json
import shutil
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
import timm
import torch
from PIL import Image
from torch import nn

import patchsweep
from patchsweep.defenses.saliuitl.detector import CLEAN, Detector
from patchsweep.runtime.files import read_about
from tests.conftest import QUICK_DETECTOR, write_photo
from tests.test_tracking import read_run


class OwnModel(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem = nn.Sequential(nn.Conv2d(3, 8, 3, padding=1), nn.BatchNorm2d(8), nn.ReLU(), nn.MaxPool2d(2))
        self.head = nn.Linear(8 * 24 * 24, 3)

    def forward(self, images):
        return self.head(self.stem(images).view(images.size(0), -1))


def with_noise(images):
    patched = images.clone()
    patched[..., 10:22, 20:32] = torch.rand(3, 12, 12, generator=torch.Generator().manual_seed(0)).round()
    return patched


@pytest.fixture
def photos(tmp_path):
    return [write_photo(tmp_path / f"new/{number}.png", 100 + number) for number in range(12)]


@pytest.mark.figures
def test_a_sweep_fits_one_patch_and_one_detector_and_reports_both(cli, tmp_path):
    large = [
        "transform.scale_max=0.7",
        "target.classes=[2,3]",
        "data.labels=false",
        "attack.steps=20",
        "test.rotation=[90]",
        "test.scale=[]",
    ]
    plain = cli(*large, folder="plain")
    outcome = cli("-m", "defense.recovery.fill=biharmonic,mean", *large, *QUICK_DETECTOR, "logger=wandb")
    assert outcome.code == 0 and outcome.err.count("Detector: to") == 1
    # Each job asks twice: to tune, and to test.
    assert outcome.err.count("Patches: 2 from the store") == outcome.err.count("Patches:") == 4
    assert "behind saliuitl" in outcome.out and "behind" not in plain.out
    assert {"tradeoff.png", "stages.png", "rotation-defense.png"} <= {path.name for path in outcome.folder.iterdir()}

    keys = ["image", "target", "patch", "test_rotation"]
    rows = pd.read_parquet(outcome.folder / "0/records.parquet")
    both = rows.merge(pd.read_parquet(plain.folder / "records.parquet"), on=keys, suffixes=("", "_plain"))
    assert len(both) == len(rows) and both.undefended_prediction.equals(both.prediction_plain)
    assert both.clean_prediction.equals(both.clean_prediction_plain)
    assert rows.flagged.any() and (rows.prediction != rows.undefended_prediction).any()
    assert (rows.prediction == rows.recovered_prediction.where(rows.flagged, rows.undefended_prediction)).all()

    summary, pooled = (pd.read_csv(outcome.folder / f"{name}.csv") for name in ("summary", "pooled"))
    assert not summary.duplicated(["job", "target", "patch", "test_rotation", "metric"]).any()
    chosen = pd.read_csv(outcome.folder / "tradeoff.csv").query("chosen")
    reported = chosen.merge(pooled.query("cells == 'as trained' and patch == 'trained'"), on=["job", "metric"])
    assert len(reported) == 6 and reported.value_x.equals(reported.value_y)

    _, history, _ = read_run(next(outcome.folder.glob("0/wandb/offline-run-*/*.wandb")))
    losses = [step["detector/validation_loss"] for step in history if "detector/validation_loss" in step]
    assert losses == pytest.approx(pd.read_parquet(outcome.folder / "0/epochs.parquet").validation_loss.tolist())
    logged = {path.read_bytes() for path in outcome.folder.glob("wandb/**/*.png")}
    assert (outcome.folder / "tradeoff.png").read_bytes() in logged
    assert (outcome.folder / "stages.png").read_bytes() not in logged


def test_the_detector_is_the_same_whatever_is_tested_and_has_seen_no_test_image(cli, job, saved_defense):
    outcome = cli("task=train_detector", *QUICK_DETECTOR[1:], "attack=per_image", "scenario=triangle")
    assert outcome.code == 0 and "rests on 12 clean photographs" in outcome.out
    assert (outcome.folder / "detector.safetensors").read_bytes() == saved_defense.read_bytes()
    splits = job().splits
    assert set(read_about(saved_defense)["trained_on"]) == {e.short_digest for e in splits.train + splits.validation}
    assert "task=train_detector" in cli("task=report", "report.runs=out", folder="report").err
    assert "holds the results of task=train_detector" in cli().err
    [stored] = saved_defense.parent.glob("store/detectors/*/detector.safetensors")
    assert "store's own copy" in cli("defense=saliuitl", f"defense.path={stored}", folder="other").err


def test_training_stops_early_and_keeps_its_best_epoch(job):
    checked = job(*QUICK_DETECTOR, "defense.training.epochs=100", "defense.training.patience=2")
    losses = checked.fit_defense().state.epochs.validation_loss
    assert len(losses) == losses.argmin() + 1 + 2 < 100


@pytest.mark.parametrize(("count", "rate"), [(99, 0.05), (100, 0.02), (49, 0.02), (30, 0.1)])
def test_the_threshold_keeps_false_alarms_at_the_stated_rate(saved_defense, count, rate):
    detector, draws = Detector.load(saved_defense), torch.rand(2000, count, generator=torch.Generator().manual_seed(0))
    # A uniform score exceeds a threshold t with probability 1 − t.
    alarms = 1 - np.mean([replace(detector, validation={CLEAN: scores}).threshold(rate) for scores in draws])
    assert rate - 1 / (count + 1) < alarms < rate + 0.002


def test_a_saved_defense_flags_patches_and_leaves_other_images_to_one_pass(saved_defense, photos):
    defense, passes = patchsweep.load_defense(saved_defense), []
    images = defense.read(*photos)
    clean, patched = defense(images), defense(with_noise(images))
    assert patched.flagged.all() and clean.flagged.float().mean() < 0.5
    assert patched.mask[:, 16, 26].all() and not clean.mask[~clean.flagged].any()
    assert torch.equal(clean.recovered[~clean.flagged], clean.prediction[~clean.flagged])
    with defense.extractor.victim.model.register_forward_hook(lambda *_: passes.append(1)):
        defense(images[~clean.flagged])
    assert len(passes) == 1
    assert defense(images[3:4]).score.item() == pytest.approx(clean.score[3].item())


def test_blank_images_get_a_output_and_bad_batches_a_message(saved_defense):
    defense = patchsweep.load_defense(saved_defense)
    assert defense(torch.tensor([0, 0.5, 1]).view(3, 1, 1, 1).expand(3, 3, 48, 48)).score.isfinite().all()
    for images, words in [(torch.rand(1, 3, 48, 64), "48 × 48 px"), (torch.randn(1, 3, 48, 48), "before any norm")]:
        with pytest.raises(ValueError, match=words):
            defense(images)


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ("defense.thresholds=10", "defense.thresholds=20, not 10"),
        ("defense.layer=act1", "defense.layer=maxpool, not act1"),
        ("victim.input_size=64", "victim.input_size=[48,48], not [64,64]"),
        ("defense.attributes=clusters", "not [clusters]"),
        ("victim.checkpoint=other.pt", "has others"),
    ],
)
def test_a_detector_for_something_else_is_refused(cli, saved_defense, change, words):
    torch.save(timm.create_model("test_resnet", num_classes=5).state_dict(), "other.pt")
    outcome = cli("defense=saliuitl", f"defense.path={saved_defense}", change)
    assert outcome.code == 2 and words in outcome.err


def test_a_saved_defense_is_not_tested_on_its_training_images(job, saved_defense):
    splits = job("seed=1", "defense=saliuitl", f"defense.path={saved_defense}").splits
    assert splits.test and not {e.short_digest for e in splits.test} & set(read_about(saved_defense)["trained_on"])


def test_ablations_run_on_a_non_square_victim_and_a_harmless_attack_leaves_gaps(cli, tmp_path):
    ablation = ["defense.attributes=[clusters,active_cells]", "defense.thresholds=3", "defense.recovery.cells=active"]
    for folder in ("clean", "attacked"):
        write_photo(tmp_path / folder / "0.png", 100, (64, 40))
    pair = ["attack=folder", "attack.root=attacked", "data.test_root=clean", "~attack.steps"]
    outcome = cli(*QUICK_DETECTOR, *ablation, *pair, "victim.input_size=[40,64]")
    values = pd.read_csv(outcome.folder / "summary.csv").set_index("metric").value
    assert outcome.code == 0 and values["detection_auroc"] == 0.5 and values["effective_attack_rate"] == 0
    assert values[["recovery_rate", "lost_prediction_rate"]].isna().all()


def test_an_own_model_is_wrapped_unchanged_and_its_defense_saved(tiny_files, photos, tmp_path):
    torch.manual_seed(0)
    model = OwnModel()
    quick = {"steps": 1, "attacks": 2, "samples": 50, "epochs": 2}
    inputs = {"input_size": 48, "mean": (0.5,) * 3, "std": (0.5,) * 3, "store": tmp_path / "store"}
    with pytest.warns(UserWarning, match="The detector"):
        defense = patchsweep.fit_defense(model, tiny_files / "images", **inputs, training=quick, false_alarm_rate=0.05)
    assert model.training and all(parameter.requires_grad for parameter in model.parameters())

    defense.save(tmp_path / "mine.safetensors")
    images, again = defense.read(*photos), patchsweep.load_defense(tmp_path / "mine.safetensors", model)
    assert torch.equal(defense(images).prediction, model.eval()(2 * images - 1).argmax(dim=1))
    assert torch.equal(defense(images).score, again(images).score) and defense.threshold == again.threshold
    with pytest.raises(ValueError, match="Pass it as model="):
        patchsweep.load_defense(tmp_path / "mine.safetensors")
    with pytest.raises(ValueError, match=r"no setting defense\.treshold"):
        patchsweep.fit_defense(model, tiny_files / "images", **inputs, treshold=3)


@pytest.mark.filterwarnings("ignore:The detector")
def test_a_model_whose_forward_changed_gets_a_detector_of_its_own(tiny_files, tmp_path):
    torch.manual_seed(0)
    model, quick = OwnModel(), {"steps": 1, "attacks": 2, "samples": 50, "epochs": 2}

    def fit(store):
        inputs = {"input_size": 48, "mean": (0,) * 3, "std": (1,) * 3, "training": quick}
        return patchsweep.fit_defense(model, tiny_files / "images", **inputs, store=tmp_path / store)

    fit("store").save(tmp_path / "before.safetensors")
    model.register_forward_pre_hook(lambda _, inputs: 4 * inputs[0] - 2)
    assert fit("store").threshold == fit("fresh").threshold == fit("store").threshold
    assert len(list(tmp_path.glob("store/detectors/*/detector.safetensors"))) == 2
    with pytest.raises(ValueError, match="gives other outputs"):
        patchsweep.load_defense(tmp_path / "before.safetensors", model)


def test_a_scan_gives_every_file_a_row_and_keeps_names_as_text(cli, saved_defense, photos, tmp_path):
    defense = patchsweep.load_defense(saved_defense)
    [patched] = with_noise(defense.read(photos[0]))
    hostile = "=cmd|<img src=x onerror=alert(1)>.png"
    Image.fromarray((patched * 255).round().byte().permute(1, 2, 0).numpy()).save(tmp_path / "new" / hostile)
    (tmp_path / "new/deeper").mkdir()
    shutil.copy(photos[1], tmp_path / "new/deeper/copy.png")
    outcome = cli(
        "task=scan", "data.test_root=new", "defense=saliuitl", f"defense.path={saved_defense}", "test.batch_size=5"
    )
    table = pd.read_csv(outcome.folder / "scan.csv")
    output = defense(defense.read(*(tmp_path / "new" / name.lstrip("'") for name in table.file)))
    assert len(table) == 14 and table.score.tolist() == pytest.approx(output.score.tolist())
    assert table.prediction.tolist() == output.prediction.tolist() and (table.picture_score > table.score - 1e-6).all()
    # The patched file has the victim's size, so there is no more of it to screen.
    [row] = table.index[table.file == f"'{hostile}"]
    assert table.flagged[row] and output.flagged[row] and table.recovered[row] == output.recovered[row]
    assert table.recovered[~table.flagged].equals(table.prediction[~table.flagged])
    assert table["mask"].notna().equals(table.flagged)
    assert len(list(outcome.folder.glob("masks/*"))) == table.flagged.sum()
    picture = np.array(Image.open(outcome.folder / table.set_index("file")["mask"][f"'{hostile}"]))
    assert np.array_equal(picture[:, :48], Image.open(tmp_path / "new" / hostile))
    assert (picture[:, :48] != picture[:, 48:]).any()
    assert "<img src=x" not in (page := (outcome.folder / "report.html").read_text()) and "&lt;img src=x" in page

    plain = cli("task=scan", "data.test_root=new", "data=sample", "~data.root")
    predicted = pd.read_csv(plain.folder / "scan.csv")
    assert predicted.prediction.equals(table.prediction) and not list(plain.folder.glob("masks/*"))
    assert predicted[["score", "flagged", "recovered"]].isna().all(axis=None)


def test_a_scan_and_a_sweep_see_an_image_alike_and_their_report_is_legible(cli, saved_defense, tmp_path):
    write_photo(tmp_path / "both/sized.png", 100, (48, 48))
    write_photo(tmp_path / "both/larger.png", 101, (70, 60))
    common = ["data.test_root=both", "defense=saliuitl", f"defense.path={saved_defense}"]
    scanned = pd.read_csv(cli("task=scan", *common, folder="scan").folder / "scan.csv").set_index("file").score
    tested = pd.read_parquet(cli(*common, "attack=per_image").folder / "records.parquet")
    assert tested.clean_score.tolist() == pytest.approx(scanned[tested.image].tolist())
    cli("data.test_root=both", "attack=per_image", folder="plain")
    assert "saliuitl " in (joined := cli("task=report", "report.runs=[out,plain]", folder="joined").out)
    assert "defense.path" not in joined


def test_a_scan_fits_on_the_users_clean_images_and_refuses_to_screen_those(cli, tiny_files, photos):
    outcome = cli("task=scan", "data.test_root=new", *QUICK_DETECTOR)
    assert outcome.code == 0 and pd.read_csv(outcome.folder / "scan.csv").score.between(0, 1).all()
    assert json.loads((outcome.folder / "status.json").read_text())["state"] == "finished"
    assert "also used for fitting" in cli("task=scan", f"data.test_root={tiny_files}/images", *QUICK_DETECTOR).err


def test_a_detector_is_not_trained_on_the_test_folder(cli, tiny_files):
    outcome = cli("task=train_detector", f"data.test_root={tiny_files}/images", *QUICK_DETECTOR)
    assert outcome.code == 2 and "also used for fitting" in outcome.err
