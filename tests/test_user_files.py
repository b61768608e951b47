"""A run never deletes, overwrites or exposes what is the user's."""

import json
import shutil
import socket

import pandas as pd
import pytest

import patchsweep
from patchsweep.runtime import manifest
from patchsweep.runtime.privacy import public_text
from tests.conftest import QUICK_DETECTOR, write_photo
from tests.test_formats import FORMAT_4
from tests.test_tracking import read_run

QUICK = "test=as_trained", "~test.rotation", "~test.scale"


def contents(folder):
    return {path.relative_to(folder).as_posix(): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def plant(folder, *names):
    for name in names:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(f"my own {name}")
    return contents(folder)


@pytest.mark.parametrize(
    ("name", "arguments"),
    [
        *[(name, []) for name in ("table1.tex", "cost.csv", "patch-2024.png", "summary.csv", "detector.safetensors")],
        *[(name, []) for name in ("status.json", "sweep.json", "examples/0.png", "examples", ".hydra/config.yaml")],
        ("patch.png", ["attack=per_image"]),
        ("1/records.parquet", ["-m", "seed=0,1"]),
        ("multirun.yaml", ["-m", "seed=0,1"]),
        ("victim.safetensors", ["task=finetune"]),
        ("masks/row-1.png", ["task=scan", "data.test_root=."]),
        ("report.html", ["task=report", f"report.runs={FORMAT_4}/sweep"]),
    ],
)
def test_a_clash_with_the_users_file_is_refused_before_any_work(cli, tmp_path, name, arguments):
    before = plant(tmp_path / "out", name)
    outcome = cli(*arguments)
    assert outcome.code == 2 and name in outcome.err and "another folder" in outcome.err
    assert contents(outcome.folder) == before and not (tmp_path / "outputs").exists()


def test_other_files_outlast_any_number_of_runs(cli, tmp_path):
    names = ["notes.txt", "patch.png", ".lock", "examples/mine.png", "0/plot.png", "1/todo.md", "old/status.json"]
    names += ["wandb/debug.log", "wandb/run-1/files/model.pt", f"parts/{'0' * 32}/bolt.stl", "victim.safetensors"]
    before = plant(tmp_path / "out", *names)
    for arguments in (["-m", "seed=0,1,2", "logger=wandb"], ["logger=wandb"], ["-m", "seed=0"]):
        assert cli(*QUICK, *arguments).code == 0
        assert before.items() <= contents(tmp_path / "out").items()


def test_a_table_that_the_user_has_edited_is_theirs(cli):
    with (cli(*QUICK).folder / "summary.csv").open("a") as table:
        table.write("my remark\n")
    again = cli(*QUICK)
    assert again.code == 2 and "summary.csv" in again.err and (again.folder / "records.parquet").exists()


def test_a_file_that_appears_during_the_run_is_not_replaced(tmp_path):
    with pytest.raises(FileExistsError), manifest.publishing(tmp_path) as draft:
        (draft / "table1.tex").write_text("ours")
        (tmp_path / "table1.tex").write_text("theirs")
    assert contents(tmp_path) == {"table1.tex": b"theirs"}


def test_a_manifest_cannot_reach_outside_its_folder(tmp_path):
    plant(tmp_path, "thesis.tex", "run/kept")
    (tmp_path / "run/.written-by-patchsweep").write_text(
        json.dumps({"../thesis.tex": None, f"{tmp_path}/thesis.tex": None})
    )
    assert manifest.own_files(tmp_path / "run") == []


def test_a_shorter_sweep_leaves_nothing_of_the_longer_one(cli):
    cli(*QUICK, "-m", "seed=0,1,2", "target.classes=[0,2]", "logger=wandb")
    used, fresh = (cli(*QUICK, "-m", "seed=3", folder=folder).folder for folder in ("out", "fresh"))
    assert set(contents(used)) == set(contents(fresh)) and not (used / "2").exists()


def test_a_folder_never_mixes_two_runs(cli):
    cli(*QUICK, folder="a")
    before = contents(cli(*QUICK, "-m", "seed=1,2", folder="b").folder)
    for runs in ("a", "[a,b]"):
        mixed = cli("task=report", f"report.runs={runs}", folder="b")
        assert mixed.code == 2 and "would not match" in mixed.err
    assert "job of another sweep" in cli(*QUICK, folder="b/0").err and contents(mixed.folder) == before
    cli(*QUICK, folder="c/0")
    assert "holds another run" in cli(*QUICK, "-m", "seed=0", folder="c").err
    rebuilt = cli("task=report", "report.runs=b", folder="b")
    assert rebuilt.code == 0 and contents(rebuilt.folder)["summary.csv"] == before["summary.csv"]
    assert cli(*QUICK, folder="b").code == 0 and not (rebuilt.folder / "1").exists()


def test_what_is_made_for_sharing_holds_no_path_host_or_image_name(cli, tiny_files, tmp_path, monkeypatch):
    monkeypatch.setattr(socket, "gethostname", lambda: "secret-host")
    private = tmp_path / "secret client"
    for number in range(20):
        write_photo(private / f"first/cat/secret patient {number}.png", number)
    shutil.copy(private / "first/cat/secret patient 0.png", private / "first/cat/secret copy.png")
    shutil.copytree(private / "first", private / "second")
    shutil.copy(tiny_files / "weights.pt", private)
    paths = [f"data.root={private}/first,{private}/second", f"victim.checkpoint={private}/weights.pt"]
    outcome = cli("-m", *QUICK, *QUICK_DETECTOR, *paths, f"store={private}/store", "logger=wandb")
    assert outcome.code == 0
    shared = ["report.html", "*/detector.safetensors", "*/patch-2.png", "table1.*", "**/wandb/**/*.json", "**/*.wandb"]
    found = [path for pattern in shared for path in outcome.folder.glob(pattern)]
    assert len(found) > 10 and not [path for path in found if b"secret" in path.read_bytes()]
    assert {read_run(path)[0].host for path in outcome.folder.rglob("*.wandb")} == {"patchsweep"}
    assert "second" in (outcome.folder / "report.html").read_text()
    assert set(pd.read_csv(outcome.folder / "summary.csv")["data.root"]) == {f"{private}/first", f"{private}/second"}

    # The detector finds its victim here, and elsewhere once the weights lie beside it.
    threshold = patchsweep.load_defense(outcome.folder / "0/detector.safetensors").threshold
    copy = shutil.copy(outcome.folder / "0/detector.safetensors", tmp_path)
    with pytest.raises(ValueError, match=r"needs its victim's weights\.pt"):
        patchsweep.load_defense(copy)
    shutil.copy(private / "weights.pt", tmp_path)
    assert patchsweep.load_defense(copy).threshold == threshold


def test_paths_that_end_alike_still_tell_their_jobs_apart(cli, tiny_files, tmp_path):
    for name in "ab":
        shutil.copytree(tiny_files / "images", tmp_path / name / "images")
    outcome = cli("-m", *QUICK, "data.root=a/images,b/images")
    assert "images (1)" in outcome.out and "images (2)" in outcome.out


@pytest.mark.parametrize(
    "text",
    [
        "OSError: /data/secret trial/a b.png cannot be read",
        "FileNotFoundError: No such file: 'C:\\secret\\x'",
        "InputError: secret/one.dcm is not an image",
        "Copies count once: secret, Jane (1).JPG, b.png.",
        "Check the names. Over a quarter of the pixels of secret, more differ.",
    ],
)
def test_a_message_is_cut_where_it_names_files(text):
    assert "secret" not in public_text(text) and public_text(text).startswith(text[:8])


def test_a_message_without_files_is_kept_whole():
    text = "Raise tuning.images or data.validation_fraction: 1/2 is N/A, as with hydra/launcher=ray."
    assert public_text(text) == text
