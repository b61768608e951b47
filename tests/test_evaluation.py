import pandas as pd
import pytest
import torch

from patchsweep.data.example import load_batch
from patchsweep.metrics.records import CELL
from patchsweep.metrics.summary import summarise
from patchsweep.transforms.axes import ROTATION, SCALE
from patchsweep.transforms.patch import Patch
from patchsweep.transforms.placement import Placements
from patchsweep.transforms.render import render

PLACEMENT = list(Placements._fields)
ALL_TARGETS = "target.classes=[0,1,2,3,4]"


@pytest.fixture
def records(job, tmp_path):
    def run(*overrides):
        job(*overrides).run(tmp_path)
        table = pd.read_parquet(tmp_path / "records.parquet")
        return table.sort_values(["image", "target", "patch", *CELL], ignore_index=True)

    return run


@pytest.mark.parametrize("size", ["[40,64]", "[64,40]"])
def test_every_record_replays_from_the_exported_file(records, job, tmp_path, size):
    overrides = [f"victim.input_size={size}", "attack.steps=30", "transform.scale_max=0.7", "attack.shape=square"]
    rows, checked = records(*overrides).query("patch == 'trained'"), job(*overrides)
    victim, examples = checked.victim, {example.name: example for example in checked.splits.test}
    images = load_batch([examples[name] for name in rows.image], victim.preprocessing)
    placements = Placements(*(torch.tensor(rows[field].to_numpy()) for field in PLACEMENT))
    patched = render(images, Patch.load(tmp_path / "patch-2.png").rgba[None], placements)
    assert victim(patched).argmax(1).tolist() == rows.prediction.tolist()
    assert victim(images).argmax(1).tolist() == rows.clean_prediction.tolist()
    assert (rows.prediction != rows.clean_prediction).any()
    height, width = victim.image_size
    assert (rows.x.max() > rows.y.max()) == (width > height)
    assert rows.x.between(0, width).all() and rows.y.between(0, height).all()


def test_the_same_seed_gives_the_same_records_whatever_the_batch_size(records, tmp_path):
    first = records("seed=0")
    pd.testing.assert_frame_equal(first, records("seed=0", "test.batch_size=5", f"store={tmp_path}/fresh"))
    assert not set(first.x) & set(records("seed=1").x)


def test_jobs_are_compared_on_the_same_draws(records):
    def draws(rows):
        return rows.query("test_rotation == 90 and patch == 'trained'").set_index("image")[PLACEMENT]

    few = draws(records("test.images=5", "test.rotation=[90]", "transform.rotation_max=0", "target.classes=dog"))
    pd.testing.assert_frame_equal(few, draws(records("transform.rotation_max=72")).loc[few.index])


def test_each_cell_fixes_its_axis_and_the_base_frees_the_others(records):
    rows = records("transform.rotation_max=10", "test.base.rotation_max=180", "test.rotation=[90,90.0]")
    turned, scaled = rows[rows.test_rotation.notna()], rows[rows.test_scale.notna()]
    as_trained = rows[rows[CELL].isna().all(axis=1)]
    assert len(turned) == len(scaled) == len(as_trained) == 12 * 3
    assert (turned.angle == 90).all() and turned.scale.between(0.25, 0.35).all()
    assert scaled.scale.tolist() == pytest.approx([0.3] * 36) and scaled.angle.abs().max() > 90
    assert 0 < as_trained.angle.abs().max() <= 10
    assert (rows.groupby(["image", *CELL], dropna=False).x.nunique() == 1).all()


def test_a_joint_grid_is_the_product(job):
    checked = job("test.joint=true", "test.scale=[0.1,0.2]")
    cells = list(checked.grid.cells(checked.threat.support))
    assert cells == [(), *(((ROTATION, angle), (SCALE, scale)) for angle in (0, 90) for scale in (0.1, 0.2))]


def test_the_summary_is_a_count_of_the_records(records, tmp_path):
    rows = records(ALL_TARGETS, "attack.steps=20", "transform.scale_max=0.7")
    summary, pooled = summarise(tmp_path / "records.parquet")
    assert not summary.duplicated(["target", "patch", *CELL, "metric"]).any()
    success = summary[summary.metric == "success_rate"]
    assert len(success) == 5 * 3 * 4
    assert success.value.max() > 0 and success.n.min() < 12
    for line in success.itertuples():
        mine = rows[(rows.target == line.target) & (rows.patch == line.patch) & (rows.clean_prediction != line.target)]
        for column in CELL:
            value = getattr(line, column)
            mine = mine[mine[column].isna() if pd.isna(value) else mine[column] == value]
        assert (line.value, line.n) == (pytest.approx((mine.prediction == line.target).mean()), len(mine))

    images = rows.drop_duplicates("image")
    accuracy = summary[summary.metric == "clean_accuracy"]
    assert accuracy.value.tolist() == pytest.approx([(images.label == images.clean_prediction).mean()] * 5)
    assert accuracy.n.tolist() == [12] * 5
    over_angles = pooled.query("metric == 'mean_success' and cells == 'rotation' and patch == 'trained'")
    expected = rows[rows.test_rotation.notna() & (rows.patch == "trained") & rows.eligible].success.mean()
    assert over_angles.value.item() == pytest.approx(expected)


def test_rates_without_an_eligible_image_or_a_label_are_empty(records, tmp_path):
    rows = records(ALL_TARGETS, "test.images=1", "data.labels=false")
    summary, _ = summarise(tmp_path / "records.parquet")
    undefined = (summary.target == rows.clean_prediction[0]) & (summary.metric == "success_rate") | (
        summary.metric == "clean_accuracy"
    )
    assert summary[undefined][["value", "low", "high", "n"]].isna().all(axis=None)
    assert summary[~undefined].value.notna().all()
