"""`attack=file`, and the Python API."""

import numpy as np
import pandas as pd
import pytest
import torch
from PIL import Image

import patchsweep
from patchsweep.errors import InputError
from patchsweep.report.plotting import was_trained
from patchsweep.report.sweep import read_sweeps
from patchsweep.transforms.axes import ROTATION

FILE = ["attack=file", "~attack.steps"]


@pytest.fixture
def red(tmp_path):
    Image.new("RGB", (10, 10), "red").save(tmp_path / "red.png")
    return patchsweep.load_patch(tmp_path / "red.png")


def test_an_exported_patch_scores_the_same_from_its_file(cli):
    trained = cli("target.classes=dog", "attack.steps=20")
    given = cli(*FILE, f"attack.path={trained.folder}/patch-1.png", folder="given")
    records = [pd.read_parquet(o.folder / "records.parquet").drop(columns="obtrusiveness") for o in (trained, given)]
    pd.testing.assert_frame_equal(*records)
    assert "Warning" not in given.out
    wider = cli(*FILE, f"attack.path={trained.folder}/patch-1.png", "transform.rotation_max=90", folder="wider")
    assert "was trained at ±22.5°" in wider.out
    [job] = read_sweeps([wider.folder]).jobs
    assert was_trained(ROTATION, job, 0) and not was_trained(ROTATION, job, 90)


def test_a_patch_is_not_tested_on_its_training_images_unawares(cli, job, tiny_files):
    given = [*FILE, f"attack.path={cli('attack.steps=12').folder}/patch-2.png"]
    trained_on = {example.name for example in job().splits.train}
    reseeded = cli(*given, "seed=1", folder="reseeded")
    tested = set(pd.read_parquet(reseeded.folder / "records.parquet").image)
    assert 0 < len(tested) < 12 and not tested & trained_on and "Left out of the test" in reseeded.out
    asked_for = cli(*given, f"data.test_root={tiny_files}/images", folder="asked")
    assert not set(pd.read_parquet(asked_for.folder / "records.parquet").image) & trained_on
    assert "was trained on them: 24 images" in asked_for.out


def test_a_patch_keeps_its_class_when_the_names_are_numbers(cli, tmp_path):
    (tmp_path / "names.txt").write_text("0\n1\n10\n2\n3")
    victim = ["victim.class_names=names.txt", "data.labels=false"]
    trained = cli(*victim, "target.classes=10")
    given = cli(*victim, *FILE, f"attack.path={trained.folder}/patch-2.png", folder="given")
    assert set(pd.read_csv(given.folder / "summary.csv").target) == {2}


def test_a_run_does_not_replace_the_patch_that_it_is_given(cli):
    patch = cli().folder / "patch-2.png"
    assert cli(*FILE, f"attack.path={patch}").code == 2 and patch.is_file()


def test_patches_by_victims_give_a_transfer_table(cli, tiny_files, tmp_path, red):
    Image.new("RGBA", (300, 150), (0, 0, 255, 51)).save(tmp_path / "blue é.png")
    torch.save(torch.load(tiny_files / "weights.pt") | {"fc.bias": torch.ones(5)}, tmp_path / "other.pt")
    victims = f"victim.checkpoint={tiny_files}/weights.pt,other.pt"
    sweep = ["-m", *FILE, "attack.path=red.png,blue é.png", victims, f"data.test_root={tiny_files}/images"]
    outcome = cli(*sweep, "target=toaster")
    assert outcome.code == 0 and (outcome.folder / "sweep-grid.png").is_file()
    assert "Warning" not in outcome.out and "as trained" not in outcome.out
    summary = patchsweep.read_sweep(outcome.folder)
    assert summary.query("metric == 'obtrusiveness'").value.tolist() == pytest.approx([1, 1, 0.1, 0.1])
    assert set(summary.query("metric == 'clean_accuracy'").n) == {40}
    assert not (tmp_path / "outputs/store/patches").exists()


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ([], "attack.path is not set"),
        (["attack.path=nowhere.png"], "nowhere.png cannot be read"),
        (["attack.path=text.png"], "text.png is not an image"),
        (["attack.path=clear.png"], "wholly transparent"),
        (["attack.path=huge.png"], "2048 px"),
        (["attack.path=red.png"], "Set target.classes"),
        (["attack.path=red.png", "target.classes=banana"], "no class 'banana'"),
    ],
)
def test_unusable_patches_are_refused(cli, tmp_path, red, arguments, words):
    (tmp_path / "text.png").write_text("not a picture")
    Image.new("RGBA", (8, 8), (255, 0, 0, 0)).save(tmp_path / "clear.png")
    Image.new("RGB", (2049, 2049)).save(tmp_path / "huge.png")
    outcome = cli(*FILE, *arguments)
    assert outcome.code == 2 and words in outcome.err and not outcome.folder.exists()


def test_a_patch_applies_without_a_model(red):
    patched = red.apply(torch.zeros(2, 3, 40, 60), scale=0.25, x=[5, 30], angle=np.array([0, 90]))
    expected = torch.zeros(2, 3, 40, 60)
    expected[0, 0, 15:25, 0:10] = expected[1, 0, 15:25, 25:35] = 1
    torch.testing.assert_close(patched, expected, atol=1e-5, rtol=0)


def test_a_large_oblong_patch_keeps_its_proportions(tmp_path):
    Image.new("RGB", (400, 200), "white").save(tmp_path / "wide.jpg")
    covered = patchsweep.load_patch(tmp_path / "wide.jpg").apply(torch.zeros(1, 3, 80, 80), scale=0.5)[0, 0] > 0.5
    assert (covered.any(dim=0).sum(), covered.any(dim=1).sum()) == (40, 20)


@pytest.mark.parametrize(
    ("images", "placement"),
    [
        (torch.full((1, 3, 20, 20), 255.0), {"scale": 0.3}),
        (torch.zeros(1, 3, 20, 20, dtype=torch.uint8), {"scale": 0.3}),
        (torch.zeros(1, 20, 20, 3), {"scale": 0.3}),
        (torch.zeros(1, 3, 20, 20), {"scale": 0.3, "x": 0.5}),
        (torch.zeros(1, 3, 20, 20), {"scale": 0.8, "angle": 45}),
        (torch.zeros(1, 3, 20, 20), {"scale": 0}),
    ],
)
def test_apply_refuses_what_would_give_a_wrong_picture(red, images, placement):
    with pytest.raises(InputError):
        red.apply(images, **placement)


def test_a_sweep_reads_as_its_summary(cli):
    folder = cli("-m", "transform.rotation_max=0,36").folder
    frame, written = patchsweep.read_sweep(str(folder)), pd.read_csv(folder / "summary.csv")
    pd.testing.assert_frame_equal(
        frame.drop(columns="test_location"), written.drop(columns="test_location"), check_dtype=False
    )
    assert "mean_success" in set(patchsweep.read_sweep(folder, pooled=True).metric)
