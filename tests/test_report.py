import base64
import json
import shutil
from html.parser import HTMLParser

import numpy as np
import pandas as pd
import pytest

from patchsweep.report.heatmaps import axis_grids, joint_grids
from patchsweep.report.sweep import read_sweeps
from patchsweep.transforms.axes import ROTATION

pytestmark = pytest.mark.figures

LEARNS = ["attack.steps=20", "transform.scale_max=0.7"]


class Page(HTMLParser):
    def __init__(self, folder):
        super().__init__()
        self.tags, self.sources, self.text = [], [], ""
        self.feed((folder / "report.html").read_text(encoding="utf-8"))

    def handle_starttag(self, tag, attributes):
        self.tags.append(tag)
        self.sources += [value for name, value in attributes if name in ("src", "href")]

    def handle_data(self, data):
        self.text += data


def test_the_page_stands_alone_and_opens_with_the_grid(cli):
    folder = cli("-m", "transform.rotation_max=0,36").folder
    page = Page(folder)
    assert all(source.startswith("data:image/") for source in page.sources) and "script" not in page.tags
    assert base64.b64decode(page.sources[0].partition(",")[2]) == (folder / "rotation-grid.png").read_bytes()
    assert len(page.sources) == len(list(folder.glob("*.png"))) + 2 * (1 + 4)
    assert "rotation_max: 36" in page.text


def test_the_grid_shows_the_summarys_values_and_outlines_the_trained_angles(cli):
    # The tiny victim falls for this class often enough for the cells to differ on any CPU.
    sweep = ["-m", "transform.rotation_max=0,100", "test.rotation=[90,0,180,-90]", "target.classes=dog"]
    folder = cli(*sweep, *LEARNS).folder
    [drawing] = axis_grids(read_sweeps([folder]), ROTATION)
    axes = drawing.figure.axes[0]
    rows = pd.read_csv(folder / "summary.csv").query("patch == 'trained' and metric == 'success_rate'")
    rows = rows.dropna(subset="test_rotation")
    expected = rows.pivot(index="job", columns="test_rotation", values="value")
    assert expected.stack().nunique() > 1
    np.testing.assert_allclose(axes.images[0].get_array(), 100 * expected)
    assert [tick.get_text() for tick in axes.get_xticklabels()] == ["−90°", "0°", "90°", "180°"]
    corners = {tuple(point) for point in axes.lines[0].get_xydata() if not np.isnan(point).any()}
    assert {x for x, y in corners if y == -0.5} == {0.5, 1.5}
    assert {x for x, y in corners if y == 1.5} == {-0.5, 0.5, 1.5, 2.5}


def test_a_joint_grid_has_angles_across_and_scales_upwards(cli):
    folder = cli("test.joint=true", "test.rotation=[0,90,180]", "test.scale=[0.1,0.7]", *LEARNS).folder
    [drawing] = joint_grids(read_sweeps([folder]))
    rows = pd.read_csv(folder / "summary.csv").query("patch == 'trained' and metric == 'success_rate'")
    rows = rows.dropna(subset="test_scale")
    expected = rows.pivot(index="test_scale", columns="test_rotation", values="value")
    np.testing.assert_allclose(drawing.figure.axes[0].images[0].get_array(), 100 * expected[::-1])


def test_a_report_is_rebuilt_from_moved_folders_alone(cli, program, tmp_path):
    original = cli("-m", "transform.rotation_max=0,36").folder
    cli("attack.steps=5", folder="single")
    shutil.rmtree(tmp_path / "outputs")
    moved = original.rename(tmp_path / "moved é")
    same = program("task=report", "report.runs=moved é", "logger=none", folder="same").folder
    assert (same / "summary.csv").read_bytes() == (moved / "summary.csv").read_bytes()

    both = program("task=report", "report.runs=[moved é,single]", "logger=none", folder="both").folder
    jobs = pd.read_csv(both / "summary.csv")[["job", "transform.rotation_max", "attack.steps"]].drop_duplicates()
    assert jobs.to_numpy().tolist() == [["moved é/0", 0, 4], ["moved é/1", 36, 4], ["single/0", 22.5, 5]]


def test_files_of_a_later_format_are_refused(cli, program):
    plan = cli().folder / "sweep.json"
    plan.write_text(json.dumps(json.loads(plan.read_text()) | {"format": 99}))
    outcome = program("task=report", "report.runs=out", folder="new")
    assert outcome.code == 2 and "format 99" in outcome.err


def test_users_text_stays_text(cli, tiny_files, tmp_path):
    names = ["=SUM(A1) $x^$", "<i>set"]
    for name in names:
        shutil.copytree(tiny_files / "images", tmp_path / name)
    outcome = cli("-m", f"data.root={','.join(names)}", "target.classes=[3,4]", "test.rotation=[-90]")
    assert outcome.code == 0
    page, summary = Page(outcome.folder), pd.read_csv(outcome.folder / "summary.csv")
    assert "i" not in page.tags and "<i>set" in page.text and "<b>crème brûlée</b>" in page.text
    assert summary["data.root"].unique().tolist() == [f"'{names[0]}", names[1]]
    assert summary.test_rotation.min() == -90


@pytest.mark.parametrize(
    ("sweep", "columns"),
    [(["target=auto,toaster"], []), (["test.rotation=[0],[]", "~test.scale"], ["test.rotation"])],
)
def test_any_key_can_be_swept(cli, sweep, columns):
    summary = pd.read_csv(cli("-m", *sweep).folder / "summary.csv")
    assert list(summary)[: len(columns) + 2] == ["job", *columns, "attack"]
    assert set(summary.job) == {0, 1} and set(summary.target) == {2}
