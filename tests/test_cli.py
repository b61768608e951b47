import json
import shutil
from importlib.resources import files

import pandas as pd
import pytest

from patchsweep.attacks.bank import PatchBank
from patchsweep.commands.report import ReportTask
from patchsweep.commands.settings import Settings
from patchsweep.evaluation.job import Evaluation
from tests.conftest import composed, write_photo

OPTIONS = sorted(
    f"{group.name}={option.name.removesuffix('.yaml')}"
    for group in files("patchsweep.conf").iterdir()
    if group.is_dir() and group.name != "experiment"
    for option in group.iterdir()
    if option.name.endswith(".yaml")
)


def summary_of(outcome):
    return pd.read_csv(outcome.folder / "summary.csv")


def fail_at(rotation_max, error, monkeypatch):
    def on_train_start(bank):
        if bank.specs[0].support.rotation[1] == rotation_max:
            raise error

    monkeypatch.setattr(PatchBank, "on_train_start", on_train_start)


@pytest.mark.parametrize("option", OPTIONS)
def test_every_shipped_option_fits_its_schema(option):
    required = {"attack=file": ["attack.path=patch.png"], "attack=folder": ["attack.root=attacked"]}
    required["victim=darknet"] = ["victim.cfg=model.cfg", "victim.checkpoint=model.weights"]
    required["victim=detector"] = required["victim=classifier"] = ["victim.factory=my:build", "victim.input_size=320"]
    required |= {f"victim={name}": ["victim.checkpoint=my"] for name in ("onnx", "onnx_detector", "ultralytics")}
    required |= {"victim=hf_detector": ["victim.name=my/model"], "data=csv": ["data.annotations=my.csv"]}
    required |= {"defense=function": ["defense.function=torch:sqrt"], "defense=saved": ["defense.path=my.safetensors"]}
    required["size=paper"] = required["size=small"] = ["experiment=rotation", "data=sample"]
    schema = ReportTask.of if option in ("task=report", "task=dashboard") else Settings.parse
    assert schema(composed(option, *required.get(option, []))).logger.project == "patchsweep"


@pytest.mark.download
def test_the_default_victim_falls_to_a_trained_patch_and_not_to_the_controls(program):
    large = ["transform.scale_min=0.45", "transform.scale_max=0.5", "attack.steps=120"]
    outcome = program(*large, "test=as_trained", "test.images=24", "logger=none")
    assert outcome.code == 0
    success = summary_of(outcome).query("metric == 'success_rate'").set_index("patch").value
    assert success["trained"] > 0.6 and success["grey"] < 0.1 and success["noise"] < 0.1
    assert "demonstration set" in (outcome.folder / "report.html").read_text()
    assert "Fitting" in outcome.err


def test_a_sweep_writes_its_files_and_a_repeat_fits_nothing(cli):
    first = cli("-m", "transform.rotation_max=0,36", "seed=0,1")
    assert first.code == 0
    assert list(summary_of(first)) == [
        *("job", "transform.rotation_max", "seed", "attack", "defense", "target", "patch", "test_rotation"),
        *("test_scale", "test_location", "metric", "value", "low", "high", "n"),
    ]
    jobs = summary_of(first)[["job", "transform.rotation_max", "seed"]].drop_duplicates()
    assert jobs.to_numpy().tolist() == [[0, 0, 0], [1, 0, 1], [2, 36, 0], [3, 36, 1]]
    for number, rotation_max, _ in jobs.to_numpy():
        assert {"records.parquet", "status.json", "patch-2.png"} <= {p.name for p in first.folder.glob(f"{number}/*")}
        records = pd.read_parquet(first.folder / f"{number}/records.parquet")
        assert rotation_max / 2 <= records[records.test_rotation.isna()].angle.abs().max() <= rotation_max
    assert "mean over rotation" in first.out

    again = cli("-m", "transform.rotation_max=0,36", "seed=0,1", folder="again")
    assert again.err.count("1 from the store, 0 to fit") == 4
    pd.testing.assert_frame_equal(summary_of(first), summary_of(again))


def test_a_failed_job_leaves_its_traceback_and_a_marked_hole(cli, monkeypatch):
    fail_at(36, RuntimeError("out of <memory>"), monkeypatch)
    outcome = cli("-m", "transform.rotation_max=0,36,72")
    assert outcome.code == 1
    status = json.loads((outcome.folder / "1/status.json").read_text())
    assert status["state"] == "failed" and "on_train_start" in status["traceback"]
    assert set(summary_of(outcome).job) == {0, 2}
    assert "No results for job 1" in (page := (outcome.folder / "report.html").read_text())
    assert "out of &lt;memory&gt;" in page and "Job 1: failed" in outcome.out


def test_ctrl_c_stops_the_sweep_stores_no_half_fit_and_reports_the_rest(cli, monkeypatch, tmp_path):
    fail_at(36, KeyboardInterrupt(), monkeypatch)
    outcome = cli("-m", "transform.rotation_max=0,36,72")
    assert outcome.code == 130
    assert "Job 1: interrupted" in outcome.out and "Job 2: not run" in outcome.out
    assert len(list(tmp_path.glob("outputs/store/patches/*/patch.png"))) == 1


def test_a_reused_folder_shows_nothing_of_the_earlier_sweep(cli, monkeypatch):
    cli("-m", "transform.rotation_max=0,36,72")
    fail_at(10, RuntimeError("broken"), monkeypatch)
    outcome = cli("-m", "transform.rotation_max=10")
    assert outcome.code == 1 and summary_of(outcome).empty
    assert not list(outcome.folder.glob("*.png")) and not list(outcome.folder.glob("0/*.p[an]*"))


@pytest.mark.parametrize("name", ["café", "a (1)", "l'été, [2]", "007"])
def test_ordinary_paths_need_no_quoting(cli, tiny_files, tmp_path, name):
    shutil.copytree(tiny_files / "images", tmp_path / name)
    outcome = cli(f"data.root={name}", "-m", f"store={name} store".replace(",", ""), "test=as_trained", folder=name * 2)
    assert outcome.code == 0 and len(summary_of(outcome))


def test_a_sweep_does_not_take_its_own_outputs_for_data(cli, tiny_files, tmp_path):
    shutil.copytree(tiny_files / "images", tmp_path, dirs_exist_ok=True)
    outcome = cli("-m", "data.root=.", "transform.rotation_max=0,90")
    tested = [set(pd.read_parquet(outcome.folder / f"{job}/records.parquet").image) for job in (0, 1)]
    assert outcome.code == 0 and tested[0] == tested[1]


def test_paths_can_be_swept(cli, tiny_files, tmp_path):
    for name in ("été", "a b"):
        shutil.copytree(tiny_files / "images", tmp_path / name)
    assert summary_of(cli("-m", "data.root=été,a b"))["data.root"].unique().tolist() == ["été", "a b"]


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["transform.rotaton_max=3"], "Did you mean transform.rotation_max"),
        (["-m", "transform.rotaton_max=3,4"], "Did you mean transform.rotation_max"),
        (["+transform.rotaton_max=3"], "no setting transform.rotaton_max"),
        (["+attack.stepz=3"], "no setting attack.stepz"),
        (["data.size=full"], "only with data=imagenette"),
        (["defense=magic"], "Choose from fns, fns_e, fns_g, function, jedi"),
        (["task=dance"], "Choose from dashboard, evaluate"),
        (["seed=0,1"], "Add -m"),
        (["oops"], "key=value"),
        (["-m", "seed=shuffle(0,1)"], "shuffle"),
        (["-m", "experiment=rotation,joint"], "one by one"),
        (["experiment=rotation", "transform=full"], "own ranges"),
        (["experiment=rotation", "attack=file"], "test=rotation"),
        (["transform.rotation_max=[0,36]"], "To sweep on"),
        (["victim.input_size=8"], "victim.input_size=8 is"),
        (["victim.name=hf-hub:"], "not a timm model"),
        (["data.root="], "data.root= is not valid"),
        (["data.root=out"], "among the images"),
        (["transform.scale_min=0.5"], "above transform.scale_max"),
        (["-m", "transform.rotation_max=0,200"], "transform.rotation_max=200"),
        (["transform.rotation_max=nan"], "transform.rotation_max"),
        (["transform.scale_min=0"], "greater than 0"),
        (["test.scale=[0.2,1.5]"], "test.scale=1.5"),
        (["test.base.scale_min=0.9"], "reversed"),
        (["attack.steps=many"], "attack.steps=many"),
        (["attack.shape=square", "transform.scale_max=0.9"], "Lower transform.scale_max to 0.765"),
        (["attack.shape=square", "test.scale=[0.9]"], "Lower test.scale"),
        (["attack.obtrusiveness=0.2"], "only with attack=translucent"),
        (["attack=translucent", "attack.obtrusiveness=0"], "greater than 0"),
        (["attack=translucent", "attack.obtrusiveness=20"], "less than or equal to 1"),
        (["attack=translucent", "attack.schedule.gammas=[1,2]"], "falling list"),
        (["test.location=[centre]"], "max_saliency"),
        (["experiment=figure9"], "rotation_small"),
        (["target.classes=[toster]"], "Did you mean toaster"),
        (["~victim.class_names"], "victim.class_names="),
        (["target.classes=[5]"], "0 to 4"),
        (["target.classes=[]"], "at least one"),
        (["target=sample100"], "5 classes"),
        (["victim.name=resnet81"], "Did you mean resnet"),
        (["victim.name=resnet18.nothing"], "no such weights"),
        (["victim.name=resnet18"], "does not match"),
        (["victim.checkpoint=nowhere.pt"], "not a file"),
        (["~data.root"], "Add data.root="),
        (["data=sample"], "Add data=folder"),
        (["data.root=nowhere"], "nowhere"),
        (["data.root=empty"], "holds no images"),
        (["data.root=one"], "Too few"),
        (["store=one/0.png"], "Set store"),
        (["scenario=double"], "add attack=worst_case or per_image"),
        (["attack=per_image", "target=toaster"], "untargeted"),
        (["attack=per_image", "scenario=triangle", "attack.size=40"], "Lower attack.size"),
        (["attack=folder", "~attack.steps"], "attack.root is not set"),
        (["-m", "attack=per_image", "transform.rotation_max=0,90"], "would be the same"),
        (["-m", "task=scan,evaluate"], "cannot be swept"),
        (["finetune.mode=full"], "only with task=finetune"),
        (["task=finetune", "data=sample", "~data.root"], "one folder per class"),
        (["task=finetune", "data.validation_fraction=0"], "no validation image"),
        (["task=train_detector", "defense=none"], "Use defense=saliuitl"),
        (["task=scan"], "Add data.test_root="),
        (["task=scan", "data=sample", "~data.root", "data.test_root=one", "defense=saliuitl"], "cannot calibrate"),
        (["-m", "defense=none,saliuitl", "defense.thresholds=5"], "run any others apart"),
        (["defense=saliuitl", "defense.thresholds=1"], "defense.thresholds=1"),
        (["defense=saliuitl", "defense.attributes=[]"], "Choose from active_cells"),
        (["defense=saliuitl", "defense.false_alarm_rate=5"], "less than 1"),
        (["defense=saliuitl", "defense.layer=maxpol"], "Did you mean maxpool"),
        (["defense=saliuitl", "defense.layer=fc"], "no (N, C, H, W) feature map"),
        (["defense=saliuitl", "defense.layer=layer4"], "cannot locate a patch"),
        (["defense=saliuitl", "data.validation_fraction=0"], "raise data.validation_fraction"),
        (["defense=saliuitl", "defense.path=one/0.png"], "not a saved defense"),
        (["defense=saliuitl", "defense.path=out/detector.safetensors"], "replace its own input"),
        (["hydra/launcher=ray"], "Add -m"),
        (["-m", "task=report", "hydra/launcher=slurm"], "runs no jobs"),
        (["trainer.devices=4"], "attack.batch_size to a multiple of 4"),
        (["trainer.devices=2", "attack=per_image"], "fits none"),
        (["trainer.threads=0"], "trainer.threads=0"),
        (["-m", "targets_per_job=0"], "targets_per_job=0"),
        (["task=report"], "report.runs="),
        (["task=report", "report.runs=[empty]"], "holds no sweep.json"),
    ],
)
def test_bad_input_gets_a_short_message_before_any_work(cli, tmp_path, arguments, words):
    (tmp_path / "empty").mkdir()
    write_photo(tmp_path / "one/0.png", 0)
    outcome = cli(*arguments)
    assert outcome.code == 2
    assert words in outcome.err and len(outcome.err.strip().splitlines()) <= 2
    assert not outcome.folder.exists()


def test_a_job_runs_with_the_settings_that_were_planned(cli, monkeypatch):
    def run_and_edit(self, folder, run=Evaluation.run):
        run(self, folder)
        monkeypatch.setenv("ANGLE", "90")

    monkeypatch.setenv("ANGLE", "0")
    monkeypatch.setattr(Evaluation, "run", run_and_edit)
    outcome = cli("-m", "seed=0,1", "transform.rotation_max=${oc.env:ANGLE}", "test.rotation=[]")
    assert outcome.code == 0 and not pd.read_parquet(outcome.folder / "1/records.parquet").angle.any()


def test_a_queued_job_leaves_a_folder_alone_that_a_later_sweep_has_taken(cli, monkeypatch):
    def run_and_replan(self, folder, run=Evaluation.run):
        run(self, folder)
        plan = folder.parent / "sweep.json"
        plan.write_text(json.dumps(json.loads(plan.read_text()) | {"id": "later"}))

    monkeypatch.setattr(Evaluation, "run", run_and_replan)
    outcome = cli("-m", "seed=0,1")
    assert outcome.code == 1 and not (outcome.folder / "1/status.json").exists()


def test_jobs_that_would_share_a_folder_say_so(cli):
    outcome = cli("-m", "seed=0,1", "hydra.sweep.subdir=same")
    assert outcome.code == 2 and "Make hydra.sweep.subdir differ" in outcome.err
