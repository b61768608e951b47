"""The program in a process of its own, away from the repository."""

import os
import shutil
import socket
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest

pytestmark = pytest.mark.download

REPOSITORY = Path(__file__).parent.parent


def python(*arguments, cwd, **environment):
    command = [sys.executable, *map(str, arguments)]
    return subprocess.run(command, cwd=cwd, env=os.environ | environment, capture_output=True, text=True, timeout=300)


def test_help_does_not_import_torch(tmp_path):
    result = python("-X", "importtime", "-m", "patchsweep", "--help", cwd=tmp_path)
    assert result.returncode == 0 and "rotation_max" in result.stdout and "data: cifar10" in result.stdout
    imported = {line.rpartition("|")[2].strip() for line in result.stderr.splitlines()}
    assert "hydra" in imported and not {"torch", "pandas", "wandb"} & imported


def test_the_wheel_is_complete_and_runs_from_any_folder(tmp_path, tiny_overrides):
    source, site = tmp_path / "source", tmp_path / "site"
    for folder in ("patchsweep", "conf"):
        shutil.copytree(REPOSITORY / folder, source / folder, ignore=shutil.ignore_patterns("__pycache__"))
    shipped = {path.relative_to(source).as_posix() for path in source.rglob("*") if path.is_file()}
    for file in ("pyproject.toml", "README.md"):
        shutil.copy(REPOSITORY / file, source)
    built = python("-m", "build", "--wheel", "--no-isolation", "--outdir", tmp_path, cwd=source)
    assert built.returncode == 0, built.stderr
    with zipfile.ZipFile(next(tmp_path.glob("*.whl"))) as wheel:
        assert {f"patchsweep/{name.removeprefix('patchsweep/')}" for name in shipped} <= set(wheel.namelist())
        wheel.extractall(site)

    where = python("-c", "import patchsweep.conf as c; print(c.__file__)", cwd=tmp_path, PYTHONPATH=str(site))
    assert where.stdout.startswith(str(site))
    result = python("-m", "patchsweep", *tiny_overrides, cwd=tmp_path, PYTHONPATH=str(site))
    assert result.returncode == 0, result.stderr
    assert len(list(tmp_path.glob("outputs/*/*/report.html"))) == 1


def test_an_unreachable_hub_gets_two_lines(tmp_path):
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        hub = {"HF_ENDPOINT": f"http://127.0.0.1:{closed.getsockname()[1]}", "HF_HUB_CACHE": str(tmp_path)}
        result = python("-m", "patchsweep", cwd=tmp_path, **hub)
    assert result.returncode == 2
    assert "victim.checkpoint" in result.stderr and len(result.stderr.splitlines()) == 2
