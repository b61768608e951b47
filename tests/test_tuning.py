import json
import shutil
from dataclasses import replace

import pandas as pd
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torchvision.utils import save_image

from patchsweep.data.example import load_batch
from patchsweep.evaluation.tuning import Tuned
from patchsweep.tasks import CLASSIFICATION
from patchsweep.transforms.patch import outline
from patchsweep.transforms.placement import DRAWS_PER_PLACEMENT, place
from patchsweep.transforms.ranges import Support
from patchsweep.transforms.render import render
from patchsweep.transforms.threat import ThreatModel
from tests.conftest import QUICK_DETECTOR

STRONG = ["attack=per_image", "attack.steps=12", "attack.size=16", "data.labels=false", "data.validation_fraction=0.3"]
LIMITS = [0.6, 1.0, 1.3, 5.0]
FNS = ["defense=fns", f"defense.limit={LIMITS}".replace(" ", "")]


def about(folder):
    return json.loads((folder / "job.json").read_text())


def rates(folder, name="summary.csv"):
    return pd.read_csv(folder / name).query("patch == 'trained'")


def test_the_rule_takes_the_largest_difference_and_the_earliest_of_equals():
    assert Tuned("key", [1, 2, 3, 4], [9, 8, 7, 5], [6, 2, 1, 0], 10).value == 2


@pytest.mark.parametrize(
    "attack", [STRONG, ["attack.steps=25", "transform.scale_max=0.7", *STRONG[3:], "test.rotation=[]", "test.scale=[]"]]
)
def test_tuning_counts_what_a_test_on_the_validation_images_would(job, tmp_path, attack):
    tuned = job(*FNS, *attack)
    as_test = replace(tuned, splits=replace(tuned.splits, test=list(tuned.splits.validation)))
    as_test.run(tmp_path)
    rows = (
        pd.read_parquet(tmp_path / "records.parquet").query("patch == 'trained' and eligible").dropna(subset="by_dial")
    )
    rows = rows[
        (rows.undefended_prediction != rows.clean_prediction)
        & ~rows.label.ne(rows.clean_prediction).where(rows.label.notna(), False)
    ]
    tuning = about(tmp_path)["tuning"]
    assert tuning["effective"] == len(rows) > 0
    for n in range(len(LIMITS)):
        assert tuning["recovered"][n] == sum(row.by_dial[n] == row.clean_prediction for row in rows.itertuples())
        assert tuning["lost"][n] == sum(row.clean_by_dial[n] != row.clean_prediction for row in rows.itertuples())
    assert all(row.prediction == row.by_dial[LIMITS.index(tuning["value"])] for row in rows.itertuples())


def test_the_test_images_have_no_say(cli):
    folder = cli("-m", "test.images=1,12", *FNS, *STRONG).folder
    assert about(folder / "0")["tuning"] == about(folder / "1")["tuning"]


def test_the_curve_equals_running_the_defense_at_each_value(cli):
    tuned = cli(*FNS, *STRONG, folder="tuned").folder
    fixed = cli("-m", FNS[0], f"defense.limit={','.join(map(str, LIMITS))}", *STRONG, folder="fixed").folder
    assert about(fixed / "0")["tuning"] is None
    curve = pd.read_csv(tuned / "tradeoff.csv")
    each = rates(fixed).merge(curve, left_on=["defense.limit", "metric"], right_on=["threshold", "metric"])
    assert len(each) == len(curve) == 12 and each.value_x.tolist() == pytest.approx(each.value_y.tolist(), nan_ok=True)
    assert set(curve.dial) == {"limit"} and set(curve[curve.chosen].threshold) == {about(tuned)["tuning"]["value"]}
    table, summary = (
        curve.pivot(index="threshold", columns="metric", values="value"),
        rates(tuned).set_index("metric").value,
    )
    best = summary["recovery_rate_best_on_test"] - summary["lost_prediction_rate_best_on_test"]
    assert best == pytest.approx((table.recovery_rate - table.lost_prediction_rate).max())


def test_saliuitl_is_tuned_by_the_same_rule_and_its_file_keeps_the_choice(cli):
    tuned = cli(*QUICK_DETECTOR, "defense.false_alarm_rate=[0.01,0.99]", *STRONG, folder="tuned").folder
    tuning = about(tuned)["tuning"]
    assert tuning["key"] == "false_alarm_rate" and tuning["effective"] > 0
    saved = cli("defense=saliuitl", f"defense.path={tuned}/detector.safetensors", *STRONG, folder="saved").folder
    assert (
        about(saved)["tuning"] is None and about(saved)["defense"]["threshold"] == about(tuned)["defense"]["threshold"]
    )


def test_a_defense_is_tuned_before_the_adaptive_attacker_moves(cli):
    adaptive = ["attack=adaptive", "attack.stealth=0,1", "transform.scale_max=0.7", "attack.steps=25"]
    folder = cli("-m", *QUICK_DETECTOR, *adaptive, "data.labels=false", "data.validation_fraction=0.3").folder
    assert about(folder / "0")["tuning"] == about(folder / "1")["tuning"] and about(folder / "0")["tuning"]["effective"]


def test_images_attacked_elsewhere_are_met_by_a_defense_tuned_on_its_own_attacks(cli, job, tmp_path):
    checked = job()
    (tmp_path / "attacked").mkdir()
    [example] = checked.splits.test[:1]
    save_image(load_batch([example], checked.victim.preprocessing), tmp_path / "attacked" / example.path.name)
    outcome = cli("attack=folder", f"attack.root={tmp_path}/attacked", "~attack.steps", "data.labels=false", *FNS)
    assert outcome.code == 0 and about(outcome.folder)["tuning"]["effective"] > 0


def test_a_scan_takes_the_usual_value_and_shows_the_defended_label(cli, tiny_files, tmp_path):
    shutil.copytree(tiny_files / "images/cat", tmp_path / "suspect")
    outcome = cli("task=scan", "~data", "~data.root", f"data.test_root={tmp_path}/suspect", *FNS)
    table = pd.read_csv(outcome.folder / "scan.csv")
    assert (
        "defense.limit is the usual 0.6" in outcome.out and table.recovered.notna().all() and table.flagged.isna().all()
    )
    assert ">recovered<" in (outcome.folder / "report.html").read_text()


def test_a_scan_expects_the_papers_patch_and_not_that_of_the_unused_attack(cli, tiny_files, tmp_path):
    scan = ["task=scan", "~data", "~data.root", f"data.test_root={tiny_files}/images/cat", "defense=themis"]
    assert "patches of up to 7 px" in cli(*scan, "transform.scale_max=0.6").out


def test_the_bound_follows_the_attack(job):
    per_image = ["attack=per_image", "attack.size=10"]
    assert [job(*per_image, f"scenario={name}").threat.patch_bound for name in ("single", "triangle")] == [10, 14]


@given(
    st.integers(0, 2**16), st.sampled_from([0, 20, 180]), st.floats(0.05, 0.6), st.sampled_from(["square", "circle"])
)
def test_a_placed_patch_stays_within_the_bound(seed, angle, scale, shape):
    size, support = (60, 90), Support((-angle, angle), (scale, scale))
    bound = CLASSIFICATION.patch_bound(ThreatModel(support), size, is_universal=True)
    draws = torch.rand(8, DRAWS_PER_PLACEMENT, generator=torch.Generator().manual_seed(seed), dtype=torch.float64)
    patch = torch.ones(1, 4, side := 4 + seed % 90, side)
    patch[:, 3:] = outline(shape, side)
    for image in render(torch.zeros(8, 3, *size), patch, place(draws, support, shape, size)):
        touched = image[0].nonzero()
        assert (touched.amax(dim=0) - touched.amin(dim=0) < bound).all()
