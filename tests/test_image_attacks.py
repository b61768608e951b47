import shutil

import numpy as np
import pandas as pd
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from scipy import ndimage
from torch.nn.functional import cross_entropy

from patchsweep.attacks.ascent import Ascent, ascend
from patchsweep.attacks.objective import Objective
from patchsweep.data.example import load_batch
from patchsweep.errors import InputError
from patchsweep.tasks.classification import RandomRegion
from patchsweep.transforms.scenarios import check_fit, scenario_mask
from tests.conftest import QUICK_DETECTOR, write_photo

SCENARIOS = ["single", "double", "quadruple", "triangle"]
PER_IMAGE = ["attack=per_image", "attack.steps=10", "attack.size=20"]


@pytest.mark.parametrize("scenario", SCENARIOS)
@given(st.integers(0, 1000), st.integers(2, 30), st.integers(16, 45), st.integers(16, 45))
def test_every_scenario_has_the_same_area_or_is_refused(scenario, seed, side, height, width):
    try:
        check_fit(scenario, side, (height, width), "size")
    except InputError:
        assert 1.5 * side > min(height, width)
    else:
        assert scenario_mask(scenario, side, (height, width), np.random.default_rng(seed)).sum() == side**2


@pytest.mark.parametrize(("scenario", "count"), [("single", 1), ("double", 2), ("quadruple", 4)])
def test_the_pieces_are_mirrored_rectangles(scenario, count):
    mask = scenario_mask(scenario, 30, (200, 224), np.random.default_rng(0))
    pieces = ndimage.find_objects(ndimage.label(mask)[0])
    assert len(pieces) == count and all(mask[piece].all() for piece in pieces)
    assert torch.equal(mask, mask.flip(0, 1)) == (count > 1)
    assert torch.equal(mask, mask.flip(0)) == (count == 4)


def test_the_triangle_is_the_lower_left_half_of_a_square():
    mask = scenario_mask("triangle", 6, (8, 8), np.random.default_rng(0))
    assert torch.equal(mask, torch.ones(8, 8, dtype=torch.bool).tril())


def test_ascent_raises_the_loss_inside_the_mask_and_stays_in_8_bits(job):
    checked = job()
    victim = checked.victim
    images = load_batch(checked.splits.test[:4], victim.preprocessing)
    labels, masks = victim.predict(images), torch.zeros(4, 1, 48, 48, dtype=torch.bool)
    masks[..., 5:25, 20:40] = True
    attacked = ascend(lambda x: cross_entropy(victim(x), labels, reduction="none"), images, masks, 10, 0.05)
    before, after = (cross_entropy(victim(x), labels, reduction="none") for x in (images, attacked))
    assert (after > before).all()
    assert torch.equal(attacked * ~masks, images * ~masks)
    assert torch.equal(attacked, (attacked * 255).to(torch.uint8) / 255)


def test_ascent_takes_every_step_and_returns_the_best_of_them():
    visited = []

    def peaked(images):
        visited.append(round(float(images.detach().mean()) * 255))
        return -(images.mean(dim=(1, 2, 3)) - 0.45).abs()

    start, everywhere = torch.zeros(1, 3, 2, 2), torch.ones(1, 1, 2, 2, dtype=torch.bool)
    best = ascend(peaked, start, everywhere, 5, 0.2)
    assert visited == [0, 51, 102, 153, 102, 153] and (best == 102 / 255).all()
    with pytest.raises(FloatingPointError):
        ascend(lambda images: peaked(images) * torch.inf, start, everywhere, 5, 0.2)


def test_records_replay_from_the_store_and_count_only_correct_images(job, tmp_path):
    checked = job(*PER_IMAGE, "scenario=quadruple", "trainer.bank_size=3")
    checked.run(tmp_path)
    rows = pd.read_parquet(tmp_path / "records.parquet").query("patch == 'trained'").set_index("image")
    assert rows.eligible.tolist() == (rows.label == rows.clean_prediction).tolist()
    assert rows.success.any() and not rows.eligible.all() and rows[~rows.eligible].prediction.isna().all()
    for example in (example for example in checked.splits.test if rows.eligible[example.name]):
        layer = Ascent(checked.undefended, RandomRegion("quadruple", 20), 10, 0.05, Objective(), checked.runtime).layer(
            example
        )
        attacked = torch.where(layer[3] > 0, layer[:3], load_batch([example], checked.victim.preprocessing))
        row = rows.loc[example.name]
        assert checked.victim.predict(attacked).item() == row.prediction
        assert row.success == (row.prediction != row.label)


def test_attacks_are_made_once_and_the_report_states_their_budget(cli):
    outcome = cli("-m", "attack=per_image", "attack.steps=3", "data.labels=false", "test.images=2,5")
    assert "0 from the store, 2 to make" in outcome.err and "2 from the store, 3 to make" in outcome.err
    assert "attacked for 3 steps" in (outcome.folder / "report.html").read_text()
    summary = pd.read_csv(outcome.folder / "summary.csv")
    assert summary[["target", "test_rotation", "test_scale"]].isna().all(axis=None)
    assert set(summary.patch) == {"trained", "grey", "noise"} and (outcome.folder / "0/patch.png").is_file()


def test_targeted_and_untargeted_jobs_share_a_report(cli):
    outcome = cli("-m", "attack=eot,per_image", "test.images=3")
    targets = pd.read_csv(outcome.folder / "summary.csv", dtype=str, keep_default_na=False).groupby("attack").target
    assert outcome.code == 0 and targets.agg(set).to_dict() == {"eot": {"2"}, "per_image": {""}}


@pytest.fixture
def paired(tmp_path):
    """Clean images of the victim's size, and copies of all but the last with a corner painted."""
    for number in range(4):
        image = Image.open(write_photo(tmp_path / f"clean/{number}.bmp", 100 + number, (48, 48)))
        image.paste((255, 0, 0), (0, 0, 20, 20))
        if number < 3:
            (tmp_path / "attacked").mkdir(exist_ok=True)
            image.save(tmp_path / f"attacked/{number}.png")
    return ["attack=folder", "attack.root=attacked", "data.test_root=clean", "~attack.steps"]


def test_a_folder_is_paired_by_stem_and_not_resampled(cli, job, paired, tmp_path):
    outcome = cli(*paired)
    assert outcome.code == 0 and "no attacked version: 1" in outcome.out and "Warning" not in outcome.out
    rows, victim = pd.read_parquet(outcome.folder / "records.parquet"), job().victim
    assert sorted(rows.image) == ["0.bmp", "1.bmp", "2.bmp"]
    for number, row in enumerate(rows.itertuples()):
        clean, attacked = (
            np.array(Image.open(tmp_path / f)) for f in (f"clean/{row.image}", f"attacked/{row.image[0]}.png")
        )
        batch = torch.from_numpy(np.stack([clean, attacked])).permute(0, 3, 1, 2) / 255
        assert victim.predict(batch).tolist() == [row.clean_prediction, row.prediction]
        assert np.array_equal(Image.open(outcome.folder / f"examples/{number}.png"), attacked)
    assert cli(*paired, "test.images=1").code == 0


def test_fitting_images_compete_for_a_stem_only_where_one_folder_was_split(cli, paired, tmp_path):
    outcome = cli(*QUICK_DETECTOR, *paired)  # The fitting images are numbered too.
    assert sorted(pd.read_parquet(outcome.folder / "records.parquet").image) == ["0.bmp", "1.bmp", "2.bmp"]

    for number in range(20):
        write_photo(tmp_path / f"split/{number}/same.png", 200 + number, (48, 48))
    write_photo(tmp_path / "one/same.png", 7, (48, 48))
    split = ["data.root=split", "data.labels=false", "data.test_fraction=0.05", "~attack.steps"]
    outcome = cli(*QUICK_DETECTOR, "attack=folder", "attack.root=one", *split)
    assert outcome.code == 2 and "could belong to" in outcome.err


def test_stems_that_repeat_are_paired_by_folder_and_wrong_partners_show(cli, tmp_path):
    for seed, name in enumerate(["clean/cat/1", "clean/dog/1"]):
        write_photo(tmp_path / f"{name}.jpg", seed, (48, 48))
    write_photo(tmp_path / "attacked/dog/1.png", 7, (48, 48))
    outcome = cli("attack=folder", "attack.root=attacked", "data.test_root=clean", "~attack.steps")
    assert pd.read_parquet(outcome.folder / "records.parquet").image.tolist() == ["dog/1.jpg"]
    assert "Over a quarter of the pixels of dog/1.png" in outcome.out
    write_photo(tmp_path / "clean/cat/2.jpg", 8, (48, 48))
    write_photo(tmp_path / "attacked/dog/2.png", 9, (48, 48))
    outcome = cli("attack=folder", "attack.root=attacked", "data.test_root=clean", "~attack.steps")
    assert outcome.code == 2 and "of the attacked dog/2.png" in outcome.err


@pytest.mark.parametrize(
    ("file", "size", "words"),
    [
        ("attacked/9.png", (48, 48), "of the attacked 9.png"),
        ("attacked/3.png", (64, 48), "3.png (48 × 64)"),
        ("attacked/more/1.png", (48, 48), "both attacks on 1.bmp"),
        ("clean/1.png", (48, 48), "could belong to"),
    ],
)
def test_a_folder_that_cannot_be_paired_is_refused(cli, paired, tmp_path, file, size, words):
    write_photo(tmp_path / file, 5, size)
    outcome = cli(*paired)
    assert outcome.code == 2 and words in outcome.err


def test_the_authors_samples_pair_with_their_originals(program, real_data, tmp_path):
    shutil.copytree(real_data / "attacked", tmp_path / "samples")
    outcome = program("attack=folder", "attack.root=samples/double", "data.test_root=samples/clean", "logger=none")
    assert "Warning" not in outcome.out and len(pd.read_parquet(outcome.folder / "records.parquet")) == 10
