import re
import subprocess
from pathlib import Path

import pandas as pd
import pytest
from hydra import compose, initialize_config_module
from patchsweep.conf import FOLDER

from patchsweep.commands.settings import Settings
from patchsweep.evaluation.targets import Targets
from patchsweep.report.groups import target_groups
from patchsweep.report.sweep import read_sweeps
from patchsweep.victims.classes import Classes
from tests.conftest import QUICK_DETECTOR, composed

ROOT = Path(__file__).parent.parent
EXPERIMENTS = [path.stem + size for path in sorted(FOLDER.glob("experiment/*.yaml")) for size in ("", "_small")]
STUDIES = [name for name in EXPERIMENTS if not name.startswith(("saliuitl", "hiding", "baselines"))]
ON_DETECTORS = ("hiding", "saliuitl_boxes", "saliuitl_adaptive", "baselines_boxes", "baselines_adaptive")
FIRST_FIGURE = {
    "rotation": "rotation-grid",
    "joint": "joint-grid",
    "location": "location-groups",
    "scale": "scale-grid",
}
BRIEFLY = ["attack.steps=2", "test.images=3", "target.sample=3", "~test.rotation", "~test.scale"]


@pytest.mark.parametrize("study", STUDIES)
def test_every_study_has_its_size(study):
    settings = Settings.parse(composed(f"experiment={study}"))
    size = (settings.victim.name, settings.target.sample >= 100, settings.test.images >= 512)
    assert size == (("resnet18.tv_in1k", False, False) if study.endswith("small") else ("resnet50.tv_in1k", True, True))


def test_size_chooses_between_an_experiments_two_forms(cli):
    assert composed("experiment=joint", "size=small") == composed("experiment=joint_small")
    assert (
        composed("size=paper", "experiment=joint") == composed("experiment=joint") != composed("experiment=joint_small")
    )
    assert composed("experiment=joint", "size=small", "victim=resnet50")["victim"]["name"] == "resnet50.tv_in1k"
    assert "belongs to one shipped experiment" in cli("size=small").err


@pytest.mark.parametrize("name", EXPERIMENTS)
def test_every_experiment_has_a_make_target(name):
    command = ["make", "--dry-run", name.replace("_", "-"), "DATA=images", "CFG=a.cfg", "WEIGHTS=a.weights"]
    printed = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, check=True)
    assert f"experiment={name} " in printed.stdout
    model = ["victim.cfg=a.cfg", "victim.checkpoint=a.weights"] * name.startswith(ON_DETECTORS)
    settings = Settings.parse(composed(f"experiment={name}", *model))
    assert (settings.defense.name == "saliuitl") == name.startswith("saliuitl")


@pytest.mark.parametrize(
    ("name", "changes", "figure"),
    [("shift", [], "scale-defense"), ("translucent", ["attack.obtrusiveness=0.2,0.8"], "obtrusiveness-defense")],
)
@pytest.mark.figures
@pytest.mark.slow
def test_the_defense_studies_draw_their_figures(cli, name, changes, figure):
    briefly = ["attack.steps=2", "test.images=2", "~test.rotation", "~test.scale", "trainer.precision=32-true"]
    outcome = cli(f"experiment=saliuitl_{name}_small", *briefly, *changes, *QUICK_DETECTOR)
    assert outcome.code == 0 and (outcome.folder / f"{figure}.png").is_file()


@pytest.mark.parametrize(
    ("name", "changes", "jobs"),
    [("hiding", [], 3), ("saliuitl_boxes", [], 4), ("saliuitl_adaptive", ["attack.stealth=0,0.5", "seed=0"], 2)],
)
@pytest.mark.slow
def test_the_studies_on_detectors_run_as_sweeps(detect, saved_on_boxes, name, changes, jobs):
    saved = [f"defense.path={saved_on_boxes}"] * name.startswith("saliuitl")
    outcome = detect(f"experiment={name}_small", "attack.steps=2", "test.images=3", *changes, *saved)
    assert outcome.code == 0
    assert len({str(job.settings) for job in read_sweeps([outcome.folder]).finished}) == jobs


@pytest.mark.parametrize("study", [study for study in STUDIES if study.endswith("small")])
@pytest.mark.figures
@pytest.mark.slow
def test_every_study_runs_as_a_sweep_and_draws_its_figure(cli, study):
    outcome = cli(f"experiment={study}", *BRIEFLY)
    assert outcome.code == 0
    assert (outcome.folder / f"{FIRST_FIGURE.get(study.partition('_')[0], 'obtrusiveness-classes')}.png").is_file()
    sweep = read_sweeps([outcome.folder])
    assert len({str(job.settings) for job in sweep.finished}) == len(sweep.jobs)
    assert len(sweep.jobs) == 1 or "left in the sweep" in outcome.err


def test_a_smaller_sample_of_classes_is_part_of_a_larger_one():
    few, many = (Targets(classes=None, sample=n).resolve(Classes.imagenet("imagenet-1k"), None) for n in (5, 100))
    assert few == many[:5] and len(set(many)) == 100


def test_the_groups_are_the_ends_and_the_middle_of_the_ranking():
    rates = pd.DataFrame({"target": range(100), "value": [target / 100 for target in range(100)]})
    groups = {name: sorted(targets) for name, targets in target_groups(rates, 15).items()}
    assert groups == {"top": [*range(85, 100)], "middle": [*range(43, 58)], "worst": [*range(15)]}
    assert target_groups(rates[:2], 15) == {"all": [1, 0]}


def test_the_location_table_holds_each_groups_statistics(cli):
    large = ["transform.scale_max=0.7", "attack.steps=15", "~test.rotation", "~test.scale"]
    folder = cli("-m", "location=random,min_saliency", "test=location", "target.classes=[2,3]", *large).folder
    summary = pd.read_csv(folder / "summary.csv").query("patch == 'trained' and metric == 'success_rate'")
    summary = summary.dropna(subset="test_location")
    expected = summary.groupby(["location", "test_location"]).value.agg(["mean", "std", "max", "min"])
    table = pd.read_csv(folder / "location-groups.csv").set_index(["location", "test_location"]).sort_index()
    assert len(table) == 6 and table["std"].max() > 0
    assert table[["mean", "std", "best", "worst"]].to_numpy() == pytest.approx(expected.to_numpy())
    assert "tested at min_saliency" in (folder / "report.html").read_text()


def test_reproduce_runs_every_experiment_and_each_into_its_own_folder():
    inputs = ["IMAGENET=photos", "INRIA=inria", "VOC=voc", "CFG=a.cfg", "WEIGHTS=a.weights", "ARGS='seed=1'"]
    for target, is_small in (("reproduce", False), ("reproduce-small", True)):
        printed = subprocess.run(
            ["make", "--dry-run", target, *inputs], cwd=ROOT, capture_output=True, text=True
        ).stdout
        runs = re.findall(r"patchsweep experiment=(\w+) .*hydra.run.dir=(\S+) 'seed=1'", printed)
        assert {name for name, _ in runs} == {name for name in EXPERIMENTS if name.endswith("small") == is_small}
        assert len({folder for _, folder in runs}) == len(runs) and printed.count("data=voc") == 3


@pytest.mark.parametrize("name", [name for name in EXPERIMENTS if name.startswith("baselines")])
@pytest.mark.slow
def test_the_defenses_of_an_experiment_suit_its_victim(name):
    with initialize_config_module("patchsweep.conf", version_base="1.3"):
        swept = compose("config", [f"experiment={name}"], return_hydra_config=True).hydra.sweeper.params
    model = ["victim.cfg=a.cfg", "victim.checkpoint=a.weights"] * name.startswith(ON_DETECTORS)
    for defense in swept.defense.split(","):
        settings = Settings.parse(composed(f"experiment={name}", f"defense={defense}", *model))
        settings.check_defense_suits_victim()
        assert len(settings.defense.candidates) > 1
