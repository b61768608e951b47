"""The same sweep on Hydra's basic launcher, on Ray and on Slurm."""

import os
import re
import signal
import subprocess
import tempfile
from pathlib import Path

import pytest
import torch

from patchsweep.cli.launchers import Slurm
from tests.clusters import PROGRAM, ended, isolated_machine, start_ray, start_slurm, statuses, wait_for

pytestmark = pytest.mark.cluster

SWEEP = ["-m", "transform.rotation_max=0,90", "target.classes=[3,0,2]", "attack.steps=150"]
# The paths are relative, and the nodes' processes start elsewhere.
PLACES = ["store=store", "hydra.sweep.dir=out", "trainer.accelerator=auto", "trainer.checkpoint_seconds=0"]


@pytest.fixture(scope="module")
def expected(tiny_overrides, tmp_path_factory):
    folder = tmp_path_factory.mktemp("basic")
    subprocess.run([*PROGRAM, *tiny_overrides, *SWEEP, *PLACES, "trainer.threads=1"], cwd=folder, check=True)
    return results(folder)


def results(folder):
    files = [folder / "out/summary.csv", folder / "out/pooled.csv", *folder.glob("out/[01]/patch-*.png")]
    return {path.relative_to(folder): path.read_bytes() for path in files}


@pytest.fixture
def machine(tmp_path):
    with isolated_machine(tmp_path) as isolated:
        yield isolated


@pytest.fixture
def ray_folder():
    with tempfile.TemporaryDirectory() as short:  # A socket's path has to be.
        yield short


def has_checkpoint(folder):
    return any(name.endswith(".ckpt") for *_, names in os.walk(folder / "store/checkpoints") for name in names)


def test_two_ray_nodes_run_the_parts_on_their_gpus_and_outlive_a_killed_worker(
    ray_folder, machine, tiny_overrides, expected, tmp_path
):
    start_ray(machine, ray_folder)
    sweep = machine.start(*PROGRAM, *tiny_overrides, *SWEEP, *PLACES, "targets_per_job=2", "hydra/launcher=ray_cluster")
    wait_for(lambda: has_checkpoint(tmp_path) or sweep.poll() is not None)
    machine.run("pkill", "-KILL", "-f", "^ray::_run_job")
    output = ended(sweep)
    assert "Each job gets 1 GPU and 1 core" in output
    assert ("given a GPU that PyTorch cannot use" in output) or torch.cuda.is_available()
    parts = statuses(tmp_path / "out", "part.json")
    assert len(parts) == 4 and {part["visible_gpus"] for part in parts} == {"3", "5"}
    assert any(part["deaths"] for part in parts)
    assert results(tmp_path) == expected


def test_ray_on_this_machine_shares_its_cores_and_listens_on_loopback_alone(
    ray_folder, machine, tiny_overrides, expected, tmp_path
):
    arguments = [*tiny_overrides, *SWEEP, *PLACES, "hydra/launcher=ray", "+hydra.launcher.ray.init.num_cpus=2"]
    arguments += ["+hydra.launcher.ray.init.num_gpus=0", "logger=wandb"]
    sweep = machine.start(*PROGRAM, *arguments, RAY_TMPDIR=ray_folder, OMP_NUM_THREADS=None)
    wait_for(lambda: has_checkpoint(tmp_path) or sweep.poll() is not None)
    channel_sums_of = [line.split()[3] for line in machine.run("ss", "-Hltn").splitlines()]
    output = ended(sweep)
    assert channel_sums_of and all("127.0.0.1" in address for address in channel_sums_of), channel_sums_of
    assert "Traceback" not in output and "W&B" not in output
    assert [status["threads"] for status in statuses(tmp_path / "out")] == [1, 1]
    assert len(list(tmp_path.rglob("*.wandb"))) == 3
    assert results(tmp_path) == expected


def test_slurm_gives_each_job_a_gpu_and_requeues_one_that_is_pre_empted(machine, tiny_overrides, expected, tmp_path):
    start_slurm(machine)
    sweep = machine.start(*PROGRAM, *tiny_overrides, *SWEEP, *PLACES, "hydra/launcher=slurm")
    wait_for(lambda: has_checkpoint(tmp_path) or sweep.poll() is not None)
    [array] = set(machine.run("squeue", "--noheader", "--format=%F").split())
    # Slurm's warning of a pre-emption, and then the signal on which submitit requeues.
    for name in ("TERM", "USR2"):
        machine.run("scancel", f"--signal={name}", array)
    wait_for(lambda: "BeginTime" in machine.run("squeue", "--noheader", "--format=%r") or sweep.poll() is not None)

    def release():
        """Slurm would hold a requeued job for two minutes."""
        for job in re.findall(r"(\S+) BeginTime", machine.run("squeue", "--array", "--noheader", "--format=%i %r")):
            machine.run("scontrol", "update", f"JobId={job}", "StartTime=now")
        return sweep.poll() is not None

    wait_for(release)
    ended(sweep)
    assert "Requeued job" in "".join(path.read_text() for path in tmp_path.glob("out/.submitit/*/*.out"))
    assert {status["visible_gpus"] for status in statuses(tmp_path / "out")} == {"0", "1"}
    assert results(tmp_path) == expected


def test_ctrl_c_ends_the_running_and_the_queued_slurm_jobs(machine, tiny_overrides, tmp_path):
    start_slurm(machine)
    endless = ["attack.steps=100000", "hydra/launcher=slurm_cpu", "hydra.launcher.array_parallelism=1"]
    sweep = machine.start(*PROGRAM, *tiny_overrides, *SWEEP, *PLACES, *endless)
    wait_for(lambda: has_checkpoint(tmp_path))
    os.kill(int(Path(f"/proc/{sweep.pid}/task/{sweep.pid}/children").read_text()), signal.SIGINT)
    output = ended(sweep, 130)
    assert "Job 0: interrupted" in output and "Job 1: not run" in output
    assert not machine.run("squeue", "--noheader")


def test_a_squeue_that_fails_is_asked_again_and_cancels_nothing(monkeypatch):
    answers, asked = iter([(0, "7 RUNNING"), (1, ""), (0, "7 RUNNING"), (0, "")]), []

    def ask(command, *_):
        asked.append(command)
        return subprocess.CompletedProcess(command, *next(answers))

    slurm = Slurm(None)
    slurm.name, slurm._ask = "sweep", ask
    monkeypatch.setattr("time.sleep", lambda _: None)
    slurm.stop(interrupted=False)
    assert asked == ["squeue"] * 4


def test_a_slurm_that_does_not_answer_is_refused_at_once(cli, monkeypatch, tmp_path):
    for name in ("sbatch", "squeue"):
        (tmp_path / name).write_text("#!/bin/sh\necho 'Unable to contact slurm controller' >&2; exit 1")
        (tmp_path / name).chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path))
    outcome = cli("-m", "hydra/launcher=slurm")
    assert outcome.code == 2 and "Unable to contact" in outcome.err and not outcome.folder.exists()
