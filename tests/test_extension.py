"""The example of docs/extending.md, run by that page's own commands."""

import re
import shlex
from pathlib import Path

import pandas as pd
import pytest
import torch
import torchvision

import patchsweep
from patchsweep.defenses.base import DefenseOutput
from patchsweep.defenses.fns import FnsModel

DOCS = Path(__file__).parent.parent / "docs"
GUIDE = (DOCS / "extending.md").read_text(encoding="utf-8")


@pytest.fixture
def commands(monkeypatch):
    monkeypatch.syspath_prepend(DOCS / "extension")
    lines = re.findall(r"^PYTHONPATH=\. patchsweep (.*)$", GUIDE, re.MULTILINE)
    return [[str(DOCS / "extension/conf") if word == "conf" else word for word in shlex.split(line)] for line in lines]


def test_the_guide_quotes_the_example():
    _, *blocks = re.findall(r"```python\n(.*?)```", GUIDE, re.DOTALL)
    assert len(blocks) == 6 and all(block in (DOCS / "extension/my_parts.py").read_text() for block in blocks)


def test_the_guides_python_call_runs(commands, tiny_model, tiny_images):
    names = {"patchsweep": patchsweep, "model": tiny_model, "images": tiny_images}
    call = re.findall(r"```python\n(.*?)```", GUIDE, re.DOTALL)[0]
    exec(
        call.replace('{"attack.loss"', '{"attack.steps": 3, "test": "as_trained", "test.timed": 0, "attack.loss"'),
        names,
    )
    result = names["result"]
    assert set(result.summary.defense) == {"none", "posterise", "Blur"}
    assert [bool(patch.rgba[:3].std(dim=0).any()) for patch in result.patches] == [True] * 3 + [False] * 3


def test_the_guides_lower_level_classes_run(commands, tiny_model, tiny_images):
    from my_parts import Checkerboard, Voting

    rows = patchsweep.evaluate(tiny_model, tiny_images, Checkerboard, Voting, {"test": "as_trained"}).records
    rows = rows[rows.patch == "trained"]
    assert len(rows) == 12 and (rows.prediction == rows.undefended_prediction).mean() > 0.5


def test_an_outside_function_and_loss_run_from_the_command_line(cli, commands):
    outcome = cli(*commands[0], "~test.rotation", "~test.scale")
    assert outcome.code == 0 and "behind function" in outcome.out


def test_an_outside_defense_and_attack_reach_the_leaderboard(cli, commands):
    outcome = cli(*commands[1], "~test.rotation", "~test.scale", "test.images=4")
    assert outcome.code == 0 and "sigma=" in outcome.out
    board = pd.read_csv(outcome.folder / "table1.csv")
    assert set(board.attack) == {"eot", "grey"} and set(board.defense) == {"blur", "fns"}


def test_an_outside_victim_is_attacked(program, commands):
    torch.manual_seed(0)
    torch.save(torchvision.models.squeezenet1_1().state_dict(), "squeezenet.pt")
    outcome = program(*commands[2], "attack.steps=2", "test.images=2", "logger=none")
    assert outcome.code == 0 and "squeezenet1_1" in outcome.out and (outcome.folder / "patch-859.png").is_file()


def test_a_defense_that_only_scores_has_no_curve(cli, monkeypatch):
    def run(self, images, *, all_values=False):
        predictions, scores = self.victim.predict(images), images.mean(dim=(1, 2, 3))
        return DefenseOutput(predictions, score=scores, flagged=scores > 0.5)

    monkeypatch.setattr(FnsModel, "run", run)
    monkeypatch.setattr(FnsModel, "threshold", 0.5)
    monkeypatch.setattr(FnsModel, "describe", lambda _: {"threshold": 0.5})
    outcome = cli("defense=fns", "defense.limit=1")
    metrics = set(pd.read_csv(outcome.folder / "summary.csv").metric)
    assert "detection_rate" in metrics and "lost_prediction_rate_best_on_test" not in metrics
    assert not (outcome.folder / "tradeoff.csv").exists()
