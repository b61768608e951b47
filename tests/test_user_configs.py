"""The user's own config files, and the limits on what a command may ask for."""

import json
from importlib.metadata import version

import pytest

RANGES = "rotation_max: 7\nscale_min: 0.2\nscale_max: 0.3\n"
EXPERIMENT = "transform:\n  rotation_max: 7\n"


def write(tmp_path, name, content):
    (tmp_path / "conf" / name).parent.mkdir(parents=True, exist_ok=True)
    (tmp_path / "conf" / name).write_bytes(content if isinstance(content, bytes) else content.encode())


def composed_text(program, *arguments):
    outcome = program("--config-dir", "conf", "--cfg", "job", *arguments)
    assert outcome.code == 0, outcome.err
    return outcome.out


def settings_of(outcome):
    assert outcome.code == 0, outcome.err
    return json.loads((outcome.folder / "sweep.json").read_text())["jobs"][0]["settings"]


@pytest.mark.parametrize("flag", ["--config-dir=conf", "-cd=conf", "--config-path=conf"])
def test_the_users_file_wins_over_the_shipped_one(cli, tmp_path, flag):
    write(tmp_path, "transform/default.yaml", RANGES)
    assert settings_of(cli(flag, "-m", "seed=0"))["transform"]["rotation_max"] == 7


@pytest.mark.parametrize(
    ("name", "content", "arguments"),
    [
        ("transform/own.yaml", RANGES.replace(" ", "\xa0"), ["transform=own"]),
        ("transform/own.yaml", f"# réglé\n{RANGES}".encode("latin-1"), ["transform=own"]),
        ("transform/own.yaml", RANGES.replace("\n", "\r\n").encode("utf-16"), ["transform=own"]),
        ("transform/own.yaml", f"transform:\n  {RANGES.replace(chr(10), chr(10) + '  ')}", ["transform=own"]),
        ("experiment/own.yaml", EXPERIMENT, ["experiment=own"]),
        ("experiment/own.yaml", f"---\n# @package _global_\n{EXPERIMENT}", ["experiment=own"]),
        ("experiment/own.yaml", f"\ufeff# @package _global_\n{EXPERIMENT.replace(' ', chr(160))}", ["experiment=own"]),
        ("transform/default.yml", RANGES, []),
        ("transform/default.yaml", "rotation_max: 7\n", []),
        ("own.yaml", EXPERIMENT, ["--config-name", "own"]),
        ("config.yaml", f"defaults: [config, _self_]\n{EXPERIMENT}", []),
    ],
)
def test_a_file_as_people_save_it_gives_the_clean_files_result(program, tmp_path, name, content, arguments):
    write(tmp_path, name, content)
    assert "\ntransform:\n  rotation_max: 7\n  scale_min: 0.2" in composed_text(program, *arguments)


@pytest.mark.parametrize(
    ("content", "words"),
    [
        ("transform:\n\trotation_max: 7\n", "own.yaml, line 2: it has a tab"),
        ("seed: 1\n---\nseed: 2\n", "own.yaml, line 2: expected a single document"),
        ("seed: 1\nseed: 2\n", "own.yaml, line 2: while constructing a mapping found duplicate key seed"),
        ("seed: 1\nstore: café\n".encode("latin-1"), "own.yaml, line 2: it is not UTF-8"),
        ("- seed\n", "own.yaml, line 1: it holds a list"),
        ("#" * 1_000_001, "over the limit of 1 MB"),
    ],
    ids=range(6),
)
def test_a_file_that_cannot_be_read_gets_one_line_with_its_place(program, tmp_path, content, words):
    write(tmp_path, "experiment/own.yaml", content)
    outcome = program("--config-dir", "conf", "experiment=own")
    assert outcome.code == 2 and words in outcome.err and len(outcome.err.splitlines()) == 1


@pytest.mark.parametrize(("name", "arguments"), [("own", ["-cn", "own"]), ("experiment/own", ["experiment=own"])])
def test_the_output_of_cfg_job_runs_the_same_job(cli, program, tmp_path, name, arguments):
    job = ["attack=per_image", "defense=fns", "defense.limit=2", "test=as_trained"]
    write(tmp_path, f"{name}.yaml", cli(*job, "--cfg", "job").out)
    assert settings_of(program("--config-dir", "conf", *arguments)) == settings_of(cli(*job, folder="typed"))


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["-m", "seed=range(1000000000)"], "1,000,000,000 jobs, over the limit"),
        (["-m", "seed=range(1000)", "transform.rotation_max=range(0,100,0.1)"], "1,000,000 jobs"),
        (["test.joint=true", f"test.rotation={[*range(200)]}", f"test.scale={[0.1] * 200}"], "40,000 cells"),
        (["attack.steps=1000000", "attack.batch_size=1024"], "over the limit of 20,000,000"),
        (["--config-dir", "nowhere"], "no config folder"),
        (["logger.project=team/project"], "logger.entity"),
    ],
)
def test_what_is_past_a_limit_is_refused_at_once(cli, arguments, words):
    outcome = cli(*arguments)
    assert outcome.code == 2 and words in outcome.err and not outcome.folder.exists()


def test_a_file_that_would_lose_to_its_shipped_namesake_is_refused(cli, tmp_path):
    write(tmp_path, "transform/default.yaml", RANGES)
    assert "Use --config-dir" in cli(f"hydra.searchpath=[file://{tmp_path}/conf]").err


@pytest.mark.parametrize(("name", "arguments"), [("config", []), ("experiment/own", ["experiment=own"])])
def test_a_file_chooses_an_option_as_the_command_line_does(program, tmp_path, name, arguments):
    typed = program("--cfg", "job", "defense=fns", "victim=resnet50", "seed=3").out
    write(tmp_path, f"{name}.yaml", "defense: fns\nvictim: resnet50\nseed: 3\n")
    assert composed_text(program, *arguments) == typed


def test_the_version_is_ours(program):
    assert program("--version").out == f"patchsweep {version('patchsweep')}\n"
