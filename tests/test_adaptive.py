import numpy as np
import pandas as pd
import pytest
import torch
from scipy.ndimage import gaussian_filter

import patchsweep
from patchsweep.data.example import load_batch
from patchsweep.defenses.saliuitl.surrogate import soft_attributes
from patchsweep.runtime.hashing import pixels_digest
from tests.conftest import patches_of


def test_the_stand_ins_count_cells_and_compact_clusters():
    feature_map = torch.zeros(1, 30, 30)
    feature_map[0, 2:8, 2:8], feature_map[0, 15:25, 12:20] = 1, 0.4
    exact, soft = patchsweep.ensemble_attributes(feature_map, 4), soft_attributes(feature_map, 4, softness=1e-3)
    assert soft[0, 0, 1:].tolist() == pytest.approx((exact[0, 0, 1:] + 1).tolist())
    # A rectangle's core cells lack its corner, and so have two top left ones.
    assert soft[0, 1, 1:].tolist() == pytest.approx((2 * exact[0, 1, 1:] + 1).tolist())


def test_the_stand_ins_rise_and_fall_with_the_attributes_of_sparse_maps():
    """Where clusters merge into a web, corners no longer count them. Patches show at the thresholds above that."""
    noise = np.random.default_rng(0).random((20, 40, 40))
    maps = torch.tensor(np.stack([gaussian_filter(n, 0.6 + index / 10) for index, n in enumerate(noise)])) - 0.4
    exact, soft = patchsweep.ensemble_attributes(maps), soft_attributes(maps, 20)
    for attribute in range(3):
        pair = [values[:, attribute][exact[:, 0] < 40 * 40 / 3] for values in (exact, soft)]
        assert pd.Series(pair[0]).corr(pd.Series(pair[1]), method="spearman") > 0.6


def test_the_score_is_the_real_detectors_and_descent_lowers_it(job, saved_defense):
    checked = job("defense=saliuitl", f"defense.path={saved_defense}")
    defended = checked.fit_defense()
    clean = load_batch(checked.splits.test[:6], defended.extractor.victim.preprocessing)
    patch = torch.rand(3, 12, 12, generator=torch.Generator().manual_seed(0)).round().requires_grad_()

    def patched():
        images = clean.clone()
        images[..., 10:22, 20:32] = patch
        return images

    suspicion, optimiser, before = (
        defended.surrogate(),
        torch.optim.Adam([patch], 0.05),
        defended(patched()).score,
    )
    assert suspicion(patched()).tolist() == pytest.approx(before.tolist(), abs=1e-6)
    assert before.mean() > 0.5
    for _ in range(30):
        optimiser.zero_grad()
        suspicion(patched()).sum().backward()
        optimiser.step()
        patch.data.clamp_(0, 1)
    assert defended(patched()).score.mean() < before.mean() / 2


@pytest.mark.slow
@pytest.mark.figures
def test_stealth_lowers_detection_and_without_it_the_patch_is_the_hiding_one(detect, program, saved_on_boxes):
    defended = ["attack=adaptive", "defense=saliuitl", f"defense.path={saved_on_boxes}"]
    outcome = detect("-m", *defended, "attack.stealth=0,1", "seed=0,1")
    assert outcome.code == 0 and (outcome.folder / "stealth.png").is_file()
    table = pd.read_csv(outcome.folder / "stealth.csv").query("metric == 'detection_rate'").set_index("stealth")
    rows = pd.read_csv(outcome.folder / "summary.csv").query("metric == 'detection_rate' and patch == 'trained'")
    expected = rows.groupby("attack.stealth").value.agg(["mean", "std", "count"]).to_numpy()
    assert table[["mean", "std", "seeds"]].to_numpy() == pytest.approx(expected)
    scores = [
        pd.read_parquet(outcome.folder / f"{n}/records.parquet").query("patch == 'trained'").score.mean()
        for n in (0, 2)
    ]
    assert scores[1] < scores[0]

    again = detect(*defended, "attack.stealth=0", folder="again")
    joined = program("task=report", f"report.runs=[{outcome.folder},{again.folder}]", "logger=none", folder="joined")
    assert pd.read_csv(joined.folder / "stealth.csv").seeds.max() == 2
    assert "1 from the store" in detect("attack.published=true", folder="hiding").err


def test_on_a_classifier_it_is_eot_against_the_jobs_own_detector(job, saved_defense):
    # A faint patch is far from flagged, and rightly feels no pull.
    glaring = "attack.learning_rate=0.5"

    def patch(*changes):
        checked = job("attack=adaptive", "defense=saliuitl", f"defense.path={saved_defense}", glaring, *changes)
        attack = checked.attack.knowing(checked.defense)
        attacked = attack.run(checked.undefended, checked.threat, checked.targets, checked.splits, checked.runtime)
        return attacked.perturbations[0]

    plain = job("attack.shape=square", glaring)
    [unaware], stealthy = patches_of(plain), patch()
    assert patch("attack.stealth=0").recipe["patch"][0] == pixels_digest(unaware.patch.pixels)
    assert stealthy.recipe["patch"][0] != pixels_digest(unaware.patch.pixels) and "detector_score" in stealthy.history
