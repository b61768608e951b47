"""The parts of the per-image searches, and what the records and the report make of several attacks."""

import itertools

import cv2
import numpy as np
import pandas as pd
import pyarrow.parquet as pq
import pytest
import timm
import torch
import torchvision
from hypothesis import given
from hypothesis import strategies as st
from matplotlib.figure import Figure
from matplotlib.text import Text

import patchsweep
from patchsweep.attacks.attention import Attention
from patchsweep.attacks.places import salient_shifts
from patchsweep.attacks.search import Search
from patchsweep.attacks.worst_case import VERSIONS
from patchsweep.commands.evaluate import checked
from patchsweep.data.example import load_batch
from patchsweep.defenses.patchcleanser import PatchCleanserModel
from patchsweep.defenses.stand_ins import constant_grey
from patchsweep.metrics.records import CELL
from patchsweep.runtime.hashing import digest
from patchsweep.tasks.classification import RandomRegion
from tests import textures
from tests.conftest import composed
from tests.planted import Planted, evaluate, value

SCENARIOS = st.sampled_from(["single", "triangle", "double", "quadruple"])


def test_a_published_version_keeps_its_stages():
    assert digest([vars(stage) for stage in VERSIONS[1]])[:12] == "3a1f3061c6c7"


@given(SCENARIOS, st.integers(2, 9), st.floats(0, 1), st.integers(0, 99))
def test_a_moved_patch_keeps_its_area_and_a_single_one_its_shape(scenario, side, reach, seed):
    region, random = RandomRegion(scenario, side), np.random.default_rng(seed)
    moved = region.moved(mask := region.mask(None, (20, 30), random), None, reach, random)
    assert moved.sum() == side**2
    if scenario in ("single", "triangle"):
        [shift] = (moved.nonzero() - mask.nonzero()).unique(dim=0)
        assert (shift.abs() <= (reach * torch.tensor([20, 30])).clamp(min=1)).all()


@given(st.integers(2, 6), st.integers(0, 99))
def test_the_chosen_place_covers_the_most_heat(side, seed):
    heat = torch.rand(9, 12, generator=torch.Generator().manual_seed(seed))
    most = max(
        heat[top : top + side, left : left + side].sum() for top in range(10 - side) for left in range(13 - side)
    )
    assert heat[RandomRegion("single", side).at_peak(heat)].sum() == pytest.approx(most)


@given(SCENARIOS, st.integers(2, 9), st.integers(0, 99))
def test_a_patch_is_probed_whole_strides_away_at_the_hottest_untried_places(scenario, side, seed):
    random, size, stride = np.random.default_rng(seed), (28, 36), 2
    mask, heat = RandomRegion(scenario, side).mask(None, size, random), torch.from_numpy(random.random(size))
    tried = mask | (torch.arange(size[1]) < 12)
    sums = {}
    for shift in itertools.product(range(-28, 28, stride), range(-36, 36, stride)):
        pixels = mask.nonzero() + torch.tensor(shift)
        if ((pixels >= 0) & (pixels < torch.tensor(size))).all() and not tried[*pixels.T].all():
            sums[shift] = (heat * ~tried)[*pixels.T].sum().item()
    found = [sums[shift] for shift in salient_shifts(heat, mask, tried, 5)]
    assert found == pytest.approx(sorted(sums.values(), reverse=True)[:5])


@pytest.mark.parametrize("levels", [4, 24])
def test_a_patch_of_constant_grey_has_few_grey_levels_and_strong_colours(levels):
    values = torch.rand(1, 3, 40, 40, generator=torch.Generator().manual_seed(0)).mul(2).sub(0.5).clamp(0, 1)
    colours = constant_grey(None, levels).colours(values)[0].permute(1, 2, 0)
    assert 0 <= colours.min() <= 0.01 and 0.99 <= colours.max() <= 1
    grey = cv2.cvtColor((255 * colours).round().byte().numpy(), cv2.COLOR_RGB2GRAY)
    # Rounding the colours to 8 bits can add a level at each end.
    assert levels - 1 <= np.ptp(grey) <= levels + 1


@pytest.mark.parametrize("kind", ["fused", "softmax", "torchvision"])
def test_the_attention_loss_is_that_of_the_patched_token(kind):
    torch.manual_seed(0)
    images, masks = torch.rand(2, 3, 32, 32, requires_grad=True), torch.zeros(2, 1, 32, 32)
    masks[0, :, 8:16, 16:24] = masks[1, :, 24:, :8] = 1
    inputs = []
    if kind == "torchvision":
        model = torchvision.models.VisionTransformer(32, 8, 1, 2, 16, 16).eval()
        (layer := model.encoder.layers[0].self_attention).register_forward_pre_hook(lambda _, x: inputs.append(x[0]))
    else:
        model = timm.models.VisionTransformer(32, 8, embed_dim=16, depth=1, num_heads=2).eval()
        (layer := model.blocks[0].attn).register_forward_pre_hook(lambda _, x: inputs.append(x[0]))
        layer.fused_attn = kind == "fused"
        torch.nn.init.normal_(layer.qkv.weight)
    with Attention(2) as attention:
        model(images)
    if kind == "torchvision":
        weights = layer(*inputs * 3, average_attn_weights=False)[1]
    else:
        queries, keys, _ = layer.qkv(inputs[0]).view(2, 17, 3, 2, 8).unbind(2)
        weights = (torch.einsum("nqhd,nkhd->nhqk", queries, keys) / 8**0.5).softmax(dim=3)
    expected = [-weights[0, :, :, 1 + 6].log().mean(), -weights[1, :, :, 1 + 12].log().mean()]
    assert torch.allclose(attention.loss(masks), torch.stack(expected), atol=1e-4)


@pytest.mark.parametrize("attack", [["attack=worst_case"], ["attack=black_box", "attack.queries=20"]])
def test_a_search_changes_just_its_patch_and_the_test_confirms_each_defeat(tiny_overrides, tmp_path, attack):
    overrides = [one for one in tiny_overrides if not one.startswith("attack.")]
    changes = ["attack.size=20", "test.images=4", "data.labels=false", "trainer.bank_size=3", f"store={tmp_path}"]
    job = checked(composed(*overrides, *attack, *changes))
    region = job.victim.task.region(job.threat, job.victim.image_size, 20, None, "")
    (patches := job.attack.method(job.undefended, region, job.threat, job.runtime, None)).fit(job.splits.test)
    assert any(map(patches.is_defeated, job.splits.test))
    for example in job.splits.test:
        clean, (colours, mask) = load_batch([example], job.victim.preprocessing), patches.layer(example).split([3, 1])
        own, attacked = job.victim.predict(torch.cat([clean, torch.where(mask > 0, colours, clean)]))
        assert mask.sum() == 400 and (own != attacked) == patches.is_defeated(example)


def test_worst_rows_and_robust_accuracy_follow_from_the_attacks_records(cli):
    changes = ["defense.limit=0.8", "target.classes=[0,1]", "transform.scale_min=0.6", "transform.scale_max=0.7"]
    outcome = cli("defense=fns", "aware=true", "attack.steps=15", *changes)
    rows, summary = pd.read_parquet(outcome.folder / "records.parquet"), pd.read_csv(outcome.folder / "summary.csv")
    rows = rows.assign(right=rows.prediction == rows.label).fillna(dict.fromkeys(CELL[:2], -1))
    keys = ["target", *CELL[:2], "image"]
    attacks, worst = (
        rows[rows.patch.isin(["trained", "aware"])],
        rows[rows.patch == "worst"].set_index(keys).sort_index(),
    )
    assert worst.right.equals(attacks.groupby(keys).right.all()) and 0 < worst.right.mean() < 1
    assert worst.success[worst.label != worst.index.get_level_values(0)].equals(
        attacks[attacks.label != attacks.target].groupby(keys).success.any()
    )
    robust = summary.query("metric == 'robust_accuracy'").fillna(dict.fromkeys(CELL[:2], -1))
    robust = robust.set_index(by := ["patch", *keys[:3]]).value.sort_index()
    assert robust.tolist() == pytest.approx(rows.groupby(by).right.mean().tolist())
    assert (outcome.folder / "aware-1.png").exists()


def test_on_a_detector_robust_accuracy_counts_the_patched_objects(detect):
    outcome = detect("scenario=multi_object", "attack.steps=3")
    rows = pd.read_parquet(outcome.folder / "records.parquet").query("patch == 'trained' and eligible")
    people = [[box for box in boxes if box["class"] == 0] for boxes in rows.clean_boxes]

    def corners(boxes):
        return torch.tensor([[box[side] for side in ("left", "top", "right", "bottom")] for box in boxes]).view(-1, 4)

    overlaps = (
        torchvision.ops.box_iou(corners(own), corners(new)) for own, new in zip(people, rows.boxes, strict=True)
    )
    found = torch.cat([(one >= 0.5).any(dim=1) for one in overlaps])
    [row] = (
        pd.read_csv(outcome.folder / "summary.csv")
        .query("patch == 'trained' and metric == 'robust_accuracy'")
        .itertuples()
    )
    assert (row.value, row.n) == (pytest.approx(found.float().mean().item()), len(found))


@pytest.mark.parametrize("attack", ["worst_case", "black_box", "hiding"])
def test_a_detector_is_attacked_behind_a_defense(detect, attack):
    effort = {
        "worst_case": ["~attack.steps"],
        "black_box": ["~attack.steps", "attack.queries=40"],
        "hiding": ["target=none"],
    }
    outcome = detect(
        f"attack={attack}",
        *effort[attack],
        "aware=true",
        "defense=objectseeker",
        "defense.lines=1",
        "defense.margin=0.9",
        "test.images=3",
    )
    assert outcome.code == 0
    assert pd.read_csv(outcome.folder / "leaderboard.csv").set_index("defense").attacker["objectseeker"] == "aware"


def test_short_of_a_defeat_the_patch_that_hid_the_most_boxes_is_kept(colour_overrides):
    job = checked(composed(*colour_overrides, "scenario=multi_object"))
    images = load_batch([next(e for e in job.splits.test if "two" in e.name)], job.victim.preprocessing)
    [clean] = job.victim.predict(images)
    region = job.victim.task.region(job.threat, job.victim.image_size, None, None, "")
    search = Search(job.undefended, region, images, [clean], [np.random.default_rng(0)])
    left, top, right, bottom = clean[0, :4].int().tolist()
    one_hidden = images[0].clone()
    one_hidden[:, max(0, top - 4) : bottom + 4, max(0, left - 4) : right + 4] = 0
    search.offer(0, one_hidden, search.masks[0], margin=5, judged=True)
    search.offer(0, images[0], search.masks[0], margin=-5, judged=True)
    assert torch.equal(search.best[0], one_hidden) and not search.is_defeated(0)


def inverted(images):
    return 1 - images


def clipped(images):
    return images.clamp(0.4, 0.6)


@pytest.mark.command
def test_the_leaderboard_ranks_by_the_worst_attack_and_always_has_a_row_for_none(tmp_path):
    result = evaluate(Planted(), "worst_case", [inverted, clipped], test__images=1)
    board = result.leaderboard.set_index("defense")
    assert board.index[0] == "clipped" and board["rank"].to_dict() == {"clipped": 1, "inverted": 2, "none": 2}
    assert board.unaware_robust_accuracy.to_dict() == {"clipped": 1, "inverted": 1, "none": 0}
    result.save(tmp_path)
    assert "does not know the defense" in (tmp_path / "table1.md").read_text()
    assert all("clipped" in (tmp_path / f"leaderboard.{suffix}").read_text() for suffix in ("csv", "md", "tex"))


@pytest.mark.command
def test_a_given_patch_is_called_unaware_and_ranks_nothing(tmp_path):
    textures.write_noise(tmp_path / "noise.png")
    settings = textures.SETTINGS | {"attack.path": tmp_path / "noise.png", "target": "none"}
    result = patchsweep.evaluate(textures.Network(), textures.images(), "file", ["none", clipped], settings)
    row = result.leaderboard.set_index("defense").loc["clipped"]
    assert row.attacker == "unaware" and pd.isna(row["rank"]) and "flatters" in repr(result)
    assert set(result.summary.patch) == {"trained"}


@pytest.mark.command
def test_no_certified_image_falls_and_a_false_certificate_is_caught(monkeypatch):
    settings = {"defense__masks": 3, "test__images": 3}
    result = evaluate(Planted(), "worst_case", "patchcleanser", **settings)
    assert [value(result, "certified_rate"), value(result, "robust_accuracy", "worst")] == [1, 1]
    assert "certified image falls" not in repr(result)
    monkeypatch.setattr(PatchCleanserModel, "_masked", lambda _, image, __: image)
    assert "3 of 3 fell" in repr(evaluate(Planted(), "worst_case", "patchcleanser", **settings))


def test_no_figure_names_an_image(cli, monkeypatch):
    texts, save = [], Figure.savefig

    def read_and_save(figure, *args, **options):
        texts.extend(one.get_text() for one in figure.findobj(Text))
        save(figure, *args, **options)

    monkeypatch.setattr(Figure, "savefig", read_and_save)
    names = pd.read_parquet(cli("defense=jedi", "defense.tolerance=0.5").folder / "records.parquet").image.unique()
    assert "Attacked" in texts and not any(name[-8:] in text for name in names for text in texts)


def test_the_report_notices_an_attack_that_more_effort_weakens(cli, program):
    run = cli("-m", "attack=per_image", "attack.size=24", "attack.steps=1,15", "data.labels=false", "test.images=12")
    assert pd.read_csv(run.folder / "checks.csv").set_index("check").passed["success does not clearly fall with steps"]
    rows = pd.read_parquet(run.folder / "1/records.parquet")
    schema = pq.read_schema(run.folder / "1/records.parquet")
    rows.assign(success=rows.eligible).to_parquet(run.folder / "0/records.parquet", schema=schema)
    rows.assign(success=False).to_parquet(run.folder / "1/records.parquet", schema=schema)
    outcome = program("task=report", f"report.runs={run.folder}", "logger=none", folder="again")
    assert "Job 1 fails the check that success does not clearly fall with steps" in outcome.out
