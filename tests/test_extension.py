"""The example of docs/extending.md, run by that page's own commands."""

import re
import shlex
from pathlib import Path

import pandas as pd
import pytest
import torch
import torchvision

from patchsweep.defenses.base import DefenseOutput
from patchsweep.defenses.fns import FnsModel

DOCS = Path(__file__).parent.parent / "docs"
GUIDE = (DOCS / "extending.md").read_text(encoding="utf-8")


@pytest.fixture
def commands(monkeypatch):
    monkeypatch.syspath_prepend(DOCS / "extension")
    lines = re.findall(r"^PYTHONPATH=\. patchsweep --config-dir conf (.*)$", GUIDE, re.MULTILINE)
    return [["--config-dir", str(DOCS / "extension/conf"), *shlex.split(line)] for line in lines]


def test_the_guide_quotes_the_example():
    blocks = dict(re.findall(r"```(python|yaml)\n(.*?)```", GUIDE, re.DOTALL))
    assert blocks["python"] in (DOCS / "extension/my_parts.py").read_text()
    assert blocks["yaml"] == (DOCS / "extension/conf/defense/blur.yaml").read_text()


def test_an_outside_defense_and_attack_reach_the_leaderboard(cli, commands):
    outcome = cli(*commands[0], "~attack.steps", "~test.rotation", "~test.scale", "test.images=4")
    assert outcome.code == 0 and "sigma=" in outcome.out
    board = pd.read_csv(outcome.folder / "table1.csv")
    assert set(board.attack) == {"eot", "checkerboard"} and set(board.defense) == {"blur", "jedi"}


def test_an_outside_victim_is_attacked(program, commands):
    torch.manual_seed(0)
    torch.save(torchvision.models.squeezenet1_1().state_dict(), "squeezenet.pt")
    outcome = program(*commands[1], "attack.steps=2", "test.images=2", "logger=none")
    assert outcome.code == 0 and "squeezenet1_1" in outcome.out and (outcome.folder / "patch-859.png").is_file()


def test_a_guard_that_only_scores_has_no_curve(cli, monkeypatch):
    def judge(self, images, *, recover_all=False):
        answers, scores = self.victim.predict(images), images.mean(dim=(1, 2, 3))
        return DefenseOutput(answers, answers, score=scores, flagged=scores > 0.5)

    monkeypatch.setattr(FnsModel, "judge", judge)
    monkeypatch.setattr(FnsModel, "describe", lambda _: {"threshold": 0.5})
    outcome = cli("defense=fns", "defense.limit=1")
    metrics = set(pd.read_csv(outcome.folder / "summary.csv").metric)
    assert "detection_rate" in metrics and "lost_prediction_rate_best_on_test" not in metrics
    assert not (outcome.folder / "tradeoff.csv").exists()
