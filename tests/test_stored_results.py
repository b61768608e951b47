"""Test results are computed once, and never served for other code."""

import importlib
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import pandas as pd
import pytest
import torch
from torch import nn

import patchsweep
from patchsweep.evaluation.evaluator import Evaluator
from patchsweep.runtime.fingerprints import code_fingerprint
from patchsweep.victims.base import Victim

MINE = """
import os
import torch
import helper
from patchsweep import EotAttack

FLOOR = 0.1

def defense(images):
    return helper.scale(images).clamp(min=FLOOR) * float(os.environ["GAIN"])

def loss(logits, targets):
    return -logits.gather(1, targets[:, None])[:, 0]

class Attack(EotAttack):
    def colours(self, parameters):
        return parameters * 0.9

class Model(torch.nn.Sequential):
    def forward(self, images):
        return super().forward(images).roll(0 if images.std() > 0.28 else 0, 1)
"""


@pytest.fixture
def tested(monkeypatch):
    """The number of images in each batch that the evaluator runs."""
    sizes, rows = [], Evaluator._rows

    def counted(self, *arguments):
        sizes.append(len(arguments[-1]))
        return rows(self, *arguments)

    monkeypatch.setattr(Evaluator, "_rows", counted)
    return sizes


def records(job, folder):
    job.run(folder)
    return pd.read_parquet(folder / "records.parquet")


def test_more_images_cells_and_jobs_cost_only_what_is_new(job, tested, tmp_path):
    def cost(*overrides):
        tested.clear()
        folder = tmp_path / str(len(list(tmp_path.iterdir())))
        return records(job("test.base.rotation_max=10", *overrides), folder), sum(tested)

    # A patch and its two controls are tested in four cells.
    assert [cost(f"test.images={count}")[1] for count in (5, 5, 12)] == [5 * 4 * 3, 0, 7 * 4 * 3]
    assert cost("test.scale=[0.3,0.4]")[1] == 12 * 3
    shared, count = cost("transform.rotation_max=90")
    assert count == 12 * (4 + 2)
    pd.testing.assert_frame_equal(shared, cost("transform.rotation_max=90", f"store={tmp_path}/fresh")[0])


def test_a_finished_defended_job_runs_the_victim_on_no_image(job, tmp_path, monkeypatch):
    settings = ["defense=patchcleanser", "attack=per_image", "data.labels=false", "test.images=3"]
    first, again = records(job(*settings), tmp_path / "first"), job(*settings)
    monkeypatch.setattr(Victim, "predict", lambda *_: pytest.fail("tested again"))
    pd.testing.assert_frame_equal(records(again, tmp_path / "again"), first)


@pytest.mark.parametrize("damaged", [False, True])
def test_an_interrupted_test_resumes(job, tested, tmp_path, monkeypatch, damaged):
    expected = records(job("test.batch_size=4", f"store={tmp_path}/other"), tmp_path / "expected")
    whole, counted = sum(tested), Evaluator._rows
    tested.clear()
    monkeypatch.setattr(Evaluator, "_rows", lambda *given: counted(*given) if len(tested) < 17 else 1 / 0)
    with pytest.raises(ZeroDivisionError):
        job("test.batch_size=4").run(tmp_path / "broken")
    for path in tmp_path.glob("store/results/*/*.parquet") if damaged else []:
        path.write_bytes(path.read_bytes()[:-9])
    monkeypatch.setattr(Evaluator, "_rows", counted)
    pd.testing.assert_frame_equal(records(job("test.batch_size=4"), tmp_path / "resumed"), expected)
    assert sum(tested) == whole + 17 * 4 * damaged


def test_two_jobs_at_once_share_the_work(job, tested, tmp_path):
    job("test.controls=false", "test.images=1").run(tmp_path / "fitted")
    jobs = [job(), job()]
    with ThreadPoolExecutor(2) as pool:
        first, second = pool.map(records, jobs, [tmp_path / "first", tmp_path / "second"])
    pd.testing.assert_frame_equal(first, second)
    assert sum(tested) == len(first)


@pytest.mark.parametrize(
    ("file", "old", "new"),
    [
        ("mine", "FLOOR = 0.1", "FLOOR = 0.6"),
        ("helper", "images * 1.0", "images * 0.2"),
        ("GAIN", "", "0.2"),
        ("mine", "return -logits", "return logits"),
        ("mine", "parameters * 0.9", "parameters * 0.1"),
        # The fixed image that models are tried on is noise, and does not show this edit.
        ("mine", "else 0, 1", "else 1, 1"),
    ],
)
def test_an_edit_gives_what_a_fresh_store_gives(tiny_model, tiny_images, tested, tmp_path, monkeypatch, file, old, new):
    sources = {"mine": MINE, "helper": "def scale(images):\n    return images * 1.0\n"}
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    monkeypatch.setenv("GAIN", "1")

    def run(store):
        for name, text in sources.items():
            (tmp_path / f"{name}.py").write_text(text)
            sys.modules.pop(name, None)
        importlib.invalidate_caches()
        mine = importlib.import_module("mine")
        settings = {"attack.loss": mine.loss, "test": "as_trained", "test.timed": 0, "store": tmp_path / store}
        tested.clear()
        return patchsweep.evaluate(mine.Model(*tiny_model), tiny_images, mine.Attack(steps=3), mine.defense, settings)

    before = run("store").records
    sources["mine"] = f"# A comment is no edit.\n{MINE}"
    assert run("store").records.equals(before) and not tested
    if file in sources:
        sources[file] = sources[file].replace(old, new)
    else:
        monkeypatch.setenv(file, new)
    after = run("store").records
    assert after.equals(run("fresh").records) and not after.equals(before)


def test_a_fingerprint_tells_closures_defaults_and_weights_apart():
    def scaled(factor):
        return lambda images: images * factor

    def values():
        torch.manual_seed(0)
        decorated = [torch.no_grad()(scaled(n)) for n in (1, 2)]
        partials = [partial(torch.clamp, min=n) for n in (0, 1)]
        return [
            scaled(1),
            scaled(2),
            lambda x, n=1: n,
            lambda x, n=2: n,
            nn.Linear(2, 2),
            nn.Linear(2, 2),
            *decorated,
            *partials,
        ]

    first, second = ([code_fingerprint(value) for value in values()] for _ in range(2))
    assert first == second and len(set(first)) == len(first)
    locked = scaled(threading.Lock())
    assert code_fingerprint(locked) != code_fingerprint(locked)
