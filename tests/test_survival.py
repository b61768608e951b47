"""A command that is stopped, and then run again, ends as one that was left alone."""

import errno
import os
import signal
import subprocess
import threading

import pandas as pd
import pytest
import torch

from patchsweep.attacks.bank import PatchBank
from patchsweep.commands.job import Status, run_job
from patchsweep.runtime.checkpoints import Checkpoints
from patchsweep.runtime.files import write_json
from patchsweep.runtime.store import Entry, claimed, locked
from tests.clusters import PROGRAM, ended, heed_ctrl_c, isolated_machine, wait_for
from tests.test_fitting import fit
from tests.test_launchers import has_checkpoint, results

SWEEP = ["-m", "transform.rotation_max=0,90", "attack.steps=120", "store=store", "hydra.sweep.dir=out"]
SWEEP += ["trainer.threads=1", "trainer.checkpoint_seconds=0.2"]


def everything(folder):
    return results(folder) | {job: (folder / f"out/{job}/records.parquet").read_bytes() for job in (0, 1)}


@pytest.fixture(scope="module")
def undisturbed(tiny_overrides, tmp_path_factory):
    folder = tmp_path_factory.mktemp("undisturbed")
    subprocess.run([*PROGRAM, *tiny_overrides, *SWEEP], cwd=folder, check=True)
    return everything(folder)


@pytest.mark.cluster
def test_ctrl_c_and_then_sigkill(tiny_overrides, undisturbed, tmp_path):
    def start():
        command = [*PROGRAM, *tiny_overrides, *SWEEP]
        return subprocess.Popen(command, cwd=tmp_path, stdout=subprocess.PIPE, preexec_fn=heed_ctrl_c)

    process = start()
    wait_for(lambda: has_checkpoint(tmp_path))
    process.send_signal(signal.SIGINT)
    assert b"Job 0: interrupted" in ended(process, 130)

    process = start()
    wait_for(lambda: (tmp_path / "out/1/status.json").exists() and has_checkpoint(tmp_path))
    process.kill()
    ended(process, -signal.SIGKILL)
    assert not (tmp_path / "out/summary.csv").exists(), "the first command's report is left"

    ended(start())
    assert everything(tmp_path) == undisturbed and not has_checkpoint(tmp_path)


@pytest.mark.cluster
def test_a_disk_that_fills_up(tiny_overrides, undisturbed, tmp_path):
    (disk := tmp_path / "disk").mkdir()
    command = ["env", "-C", disk, *PROGRAM, *tiny_overrides, *SWEEP]
    with isolated_machine(tmp_path) as machine:
        machine.run("mount", "-t", "tmpfs", "-o", "size=120k", "tmpfs", disk)
        output = ended(machine.start(*command), 1)
        assert "No space left on device" in output and "Traceback" not in output
        machine.run("mount", "-o", "remount,size=100m", disk)
        machine.run(*command)
        machine.run("cp", "-r", disk, tmp_path / "copy")
    assert everything(tmp_path / "copy") == undisturbed


def fail_once(monkeypatch, owner, name, call):
    """Returns the list of the calls' first arguments."""
    original, calls = getattr(owner, name), []

    def counted(self, *arguments):
        calls.append(self)
        if len(calls) == call:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        return original(self, *arguments)

    monkeypatch.setattr(owner, name, counted)
    return calls


@pytest.mark.parametrize("attack", [["target.classes=[0,2,3]", "attack.steps=40"], ["attack=per_image"]])
def test_a_bank_that_was_half_stored_ends_as_if_it_was_not(cli, monkeypatch, attack):
    settings = [*attack, "trainer.bank_size=3", "data.labels=false"]
    expected = cli(*settings, "store=other", folder="expected")
    fail_once(monkeypatch, Entry, "writing", 2)
    assert cli(*settings).code == 1
    resumed = cli(*settings)
    for name in ("records.parquet", *(path.name for path in expected.folder.glob("patch*.png"))):
        assert (resumed.folder / name).read_bytes() == (expected.folder / name).read_bytes()


def test_a_damaged_checkpoint_is_passed_over(job, tmp_path, monkeypatch, caplog):
    settings = ["attack.steps=12", "trainer.checkpoint_seconds=0"]
    [expected] = fit(job(*settings, f"store={tmp_path}/other"))
    steps = fail_once(monkeypatch, PatchBank, "patched_and_losses", 8)
    with pytest.raises(OSError):
        fit(job(*settings))
    [checkpoint] = tmp_path.glob("store/checkpoints/*/*.ckpt")
    state = torch.load(checkpoint)
    state["state_dict"]["colour"] /= 2
    torch.save(state, checkpoint)
    assert torch.equal(fit(job(*settings))[0].patch.pixels, expected.patch.pixels)
    assert len(steps) == 8 + 12 and "damaged checkpoint" in caplog.text


@pytest.mark.parametrize("manifest", [b"", b"[1]", b"null", b'{"format": 4}', b'{"format": 4, "checksums": {}}'])
def test_an_entry_with_a_damaged_manifest_is_not_intact(tmp_path, manifest):
    entry = Entry(tmp_path, "things", {})
    with entry.writing() as folder:
        (folder / "thing").touch()
    assert entry.is_intact()
    (entry.folder / "entry.json").write_bytes(manifest)
    assert not entry.is_intact()


def test_fine_tuning_goes_on_from_its_last_epoch(cli, monkeypatch):
    settings = ["task=finetune", "finetune.mode=full", "finetune.epochs=4", "finetune.patience=4"]
    settings += ["finetune.batch_size=8", "finetune.learning_rate=0.001", "trainer.checkpoint_seconds=0"]
    expected = cli(*settings, "store=other", folder="expected")
    saves = fail_once(monkeypatch, Checkpoints, "save", 3)
    assert cli(*settings).code == 1
    resumed = cli(*settings)
    assert len(saves) == 4
    pd.testing.assert_frame_equal(*(pd.read_parquet(o.folder / "epochs.parquet") for o in (expected, resumed)))
    assert (resumed.folder / "victim.safetensors").read_bytes() == (expected.folder / "victim.safetensors").read_bytes()


def test_what_another_process_is_fitting_is_put_off_and_then_found(tmp_path):
    first, second = ({"only": Entry(tmp_path, "things", {"n": n})} for n in (1, 2))
    holding, may_finish = threading.Event(), threading.Event()

    def other_job():
        with locked(first.values()), first["only"].writing() as folder:
            (folder / "thing").touch()
            holding.set()
            may_finish.wait()

    threading.Thread(target=other_job, daemon=True).start()
    holding.wait()
    claims = claimed([first, second])
    assert next(claims) == (second, True)
    may_finish.set()
    assert list(claims) == [(first, False)]


def test_a_job_that_is_started_again_runs_until_it_finishes_or_has_died_too_often(tmp_path):
    write_json(tmp_path / "sweep.json", {"id": "sweep"})
    status, runs = Status(tmp_path / "status.json", tmp_path, "sweep", 0), []
    assert run_job(runs.append, status) and not run_job(runs.append, status) and len(runs) == 1
    status.write("running", deaths=1)
    assert run_job(runs.append, status, most_deaths=3) and status.read()["deaths"] == 2
    status.write("running", deaths=2)
    assert not run_job(runs.append, status, most_deaths=3) and "killed 3 times" in status.read()["error"]
