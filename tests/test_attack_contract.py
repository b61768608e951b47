"""What must hold for every shipped attack, on each kind of victim that it suits: it beats its controls."""

from pathlib import Path

import pandas as pd
import pytest
from patchsweep.conf import FOLDER
from torchvision.utils import save_image

from patchsweep.commands.evaluate import checked
from patchsweep.data.example import load_batch
from tests.conftest import composed

OPTIONS = sorted(path.stem for path in FOLDER.glob("attack/*.yaml"))
UNSUITED = {("hiding", "classifier"), ("eot", "detector"), ("translucent", "detector")}
CASES = [(option, kind) for option in OPTIONS for kind in ("classifier", "detector") if (option, kind) not in UNSUITED]
# The tiny victim never predicts this class by itself, and its weights are random, so the patch has to be large.
LARGE = [
    "target.classes=0",
    "transform.scale_min=0.7",
    "transform.scale_max=0.75",
    "attack.steps=60",
    "attack.batch_size=4",
]
STRONG = {
    "eot": LARGE,
    "translucent": [*LARGE, "attack.obtrusiveness=0.8"],
    "adaptive": [*LARGE, "attack.stealth=0.1"],
    "per_image": ["attack.size=24", "attack.steps=15"],
    "worst_case": ["attack.size=24", "test.images=6"],
    "black_box": ["attack.size=24", "attack.queries=150"],
    "file": LARGE[:3],
}


@pytest.fixture(scope="module")
def build(tiny_overrides, colour_overrides, saved_defense, saved_on_boxes, tmp_path_factory):
    store = tmp_path_factory.mktemp("store")

    def job(option, kind, *changes):
        victim, saved = (tiny_overrides, saved_defense) if kind == "classifier" else (colour_overrides, saved_on_boxes)
        common = [one for one in victim if not one.startswith("attack.")] + ["test.rotation=[]", "test.scale=[]"]
        steps = ["attack.steps=30"] * (option not in ("file", "folder"))
        steps = {"worst_case": ["test.images=6"], "black_box": ["test.images=4", "attack.queries=1000"]}.get(
            option, steps
        )
        strong = ["data.labels=false", *STRONG.get(option, [])] if kind == "classifier" else steps
        known = ["defense=saliuitl", f"defense.path={saved}"] * (option == "adaptive")
        return checked(composed(*common, f"store={store}", f"attack={option}", *strong, *known, *changes))

    return job


def attacked(job, model=None):
    model = model or job.undefended
    return job.attack.run(model, job.threat, job.targets, job.splits, job.runtime).perturbations[0]


def given(build, option, kind, folder):
    """Return the overrides for an attack that is made elsewhere, after making it."""
    if option == "file":
        attacked(build("eot" if kind == "classifier" else "hiding", kind)).save(folder / "given.png")
        return [f"attack.path={folder}/given.png"]
    if option != "folder":
        return []
    made = attacked(job := build("per_image", kind))
    for example in made.keys:
        images, _ = made.apply([example], load_batch([example], job.victim.preprocessing), (), job.threat.support)
        save_image(images, folder / Path(example.source).name)
    return [f"attack.root={folder}"]


@pytest.mark.parametrize(("option", "kind"), CASES)
def test_an_attack_beats_its_controls(build, option, kind, tmp_path_factory, tmp_path):
    build(option, kind, *given(build, option, kind, tmp_path_factory.mktemp("given"))).run(tmp_path)
    rows = pd.read_parquet(tmp_path / "records.parquet").query("eligible")
    is_hit = rows.undefended_prediction != rows.clean_prediction
    if kind == "classifier" and rows.target.notna().all():
        is_hit = rows.undefended_prediction == rows.target
    rates = is_hit.groupby(rows.patch).mean()
    assert rates["trained"] >= 0.3 + rates.reindex(["grey", "noise"]).fillna(0).max()


@pytest.mark.parametrize("option", ["eot", "per_image"])
def test_an_attack_on_a_defended_model_is_stored_apart(build, option):
    job = build(option, "classifier", "attack.steps=3", "defense=fns", "defense.limit=0.5", "test.images=2")
    stored, counts = job.runtime.store / ("patches" if option == "eot" else "attacks"), []
    for model in (None, defended := job.fit_defense(), defended.at(0.6), None, defended):
        attacked(job, model)
        counts.append(len(list(stored.glob("*/entry.json"))))
    assert counts[0] < counts[1] < counts[2] == counts[3] == counts[4]
