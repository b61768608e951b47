"""Online W&B, with the real SDK against a stand-in server."""

import json
import re
import shutil

import pandas as pd
import pytest

from tests.wandb_server import WandbServer

pytestmark = pytest.mark.cluster

ONLINE = ["logger=wandb", "logger.mode=online"]
DASHBOARD = ["task=dashboard", "logger.mode=online"]


@pytest.fixture
def service(monkeypatch, tmp_path):
    with WandbServer() as server:
        monkeypatch.setenv("WANDB_BASE_URL", server.url)
        monkeypatch.setenv("WANDB_API_KEY", "0" * 40)
        for name in ("NETRC", "WANDB_CONFIG_DIR", "WANDB_CACHE_DIR", "WANDB_DATA_DIR"):
            monkeypatch.setenv(name, str(tmp_path / name))
        yield server
        server.shutdown()
    assert not server.unknown


def runs_of(service):
    assert len({run["displayName"] for run in service.runs.values()}) == len(service.runs)
    return {run["displayName"]: name for name, run in service.runs.items()}


def losses(service, run):
    return [row["mean/loss"] for row in service.history(run) if "mean/loss" in row]


def test_an_offline_sweep_uploads_from_a_moved_folder_once_and_fills_every_panel(cli, program, service, tmp_path):
    sweep = ["-m", "defense=fns,themis", "attack=translucent", "test.location=[random]", "data.labels=false"]
    made = cli(*sweep, "logger=wandb", "test.timed=1")
    assert made.code == 0 and not service.runs
    moved = shutil.move(made.folder, tmp_path / "another machine")
    shutil.rmtree(tmp_path / "outputs/store")

    for saves in (1, 2):
        outcome = program(*DASHBOARD, f"report.runs={moved}", folder="upload")
        assert outcome.code == 0 and "/team/patchsweep?nw=patchsweep" in outcome.out, outcome.err
        [view], runs = service.views, runs_of(service)
        assert view["saves"] == saves and set(runs) == {"job-0", "job-1", "summary"}
        history = pd.read_parquet(moved / "1/history.parquet").query("patch == 'trained'")
        assert losses(service, runs["job-1"]) == pytest.approx(history.loss.tolist())

    [patch] = service.summary(runs["job-1"])["patches"]["filenames"]
    assert service.files[f"{runs['job-1']}/{patch}"] == (moved / "1/patch-2.png").read_bytes()
    board = json.loads(service.files[f"{runs['summary']}/{service.summary(runs['summary'])['table1']['path']}"])
    uploaded, expected = pd.DataFrame(board["data"], columns=board["columns"]), pd.read_csv(moved / "table1.csv")
    assert uploaded.value.astype(float).tolist() == pytest.approx(expected.value.tolist(), nan_ok=True)

    sections = json.loads(view["spec"])["section"]["panelBankConfig"]["sections"]
    assert [section["name"] for section in sections] == ["Shift grids", "Training", "Patches", "Defense leaderboard"]
    logged = {key for run in runs.values() for key in service.summary(run)}
    # A table's panel names its key deep inside a query.
    shown = {
        key
        for panel in (panel["config"] for section in sections for panel in section["panels"])
        for key in panel.get("mediaKeys")
        or panel.get("metrics")
        or re.findall(r'"val": "(\w+)"', json.dumps(panel))[-1:]
    }
    # This sweep has no joint grid, and no detector.
    assert len(shown) == 15 and shown - logged == {"joint-grid", "table2"}


@pytest.mark.parametrize("down_for", [".", "file_stream|upload"], ids=["from the start", "during the upload"])
def test_an_outage_costs_no_result_and_is_made_good_later(cli, program, service, down_for):
    service.down_for = down_for
    outcome = cli(*ONLINE, "logger.timeout=3")
    assert outcome.code == 0 and outcome.err.count("task=dashboard uploads them") == 2
    assert len(pd.read_csv(outcome.folder / "summary.csv"))
    upload = [*DASHBOARD, f"report.runs={outcome.folder}"]
    assert program(*upload, "logger.timeout=3", folder="upload").code == 1

    service.down_for = None
    assert program(*upload, folder="upload").code == 0
    assert set(runs := runs_of(service)) == {"job-0", "summary"}
    expected = pd.read_parquet(outcome.folder / "history.parquet").loss.tolist()
    assert losses(service, runs["job-0"]) == pytest.approx(expected)


def test_an_online_sweep_is_one_group_and_gets_its_view(cli, program, service):
    missing = program(*DASHBOARD, folder="view")
    assert missing.code == 1 and "`team/patchsweep` not found" in missing.err
    assert cli("-m", "seed=0,1", *ONLINE).code == 0
    assert len(service.runs) == 3 and len({run["groupName"] for run in service.runs.values()}) == 1
    assert program(*DASHBOARD, folder="view").code == 0 and len(service.views) == 1


def test_the_dashboard_sends_nothing_unless_asked(cli, program, service):
    outcome = program("task=dashboard", f"report.runs={cli().folder}", folder="upload")
    assert outcome.code == 2 and "logger.mode=online" in outcome.err
    assert not service.runs and not service.views


def test_a_fine_tuning_run_uploads_too(cli, program, service):
    tuned = cli("task=finetune").folder
    assert program(*DASHBOARD, f"report.runs={tuned}", folder="upload").code == 0
    [run] = service.runs
    logged = [row["head/validation_loss"] for row in service.history(run)]
    assert logged == pytest.approx(pd.read_parquet(tuned / "epochs.parquet").validation_loss.tolist())


@pytest.mark.parametrize("refusal", [409, 410])
def test_a_deleted_run_goes_up_again_under_one_new_id(cli, program, service, refusal):
    made = cli("-m", "seed=0,1", "test=as_trained", *ONLINE)
    service.refusal = refusal
    report = program("task=report", f"report.runs={made.folder}", "logger=none", folder="upload").folder / "report.html"
    service.delete(deleted := runs_of(service)["job-0"])
    for _ in range(2):
        outcome = program(*DASHBOARD, f"report.runs={made.folder}", "logger.timeout=8", folder="upload")
        runs = runs_of(service)
        assert outcome.code == 0 and set(runs) == {"job-0", "job-1", "summary"} and runs["job-0"] != deleted
        assert len(losses(service, runs["job-0"])) == 4 and report.exists()


def test_asking_for_an_upload_outweighs_the_environments_mode(cli, service, monkeypatch, tmp_path):
    monkeypatch.setenv("WANDB_MODE", "offline")
    assert cli("test=as_trained", *ONLINE).code == 0 and set(runs_of(service)) == {"job-0", "summary"}
    to_device_of = json.dumps([service.runs, list(service.streams.values())]).encode() + b"".join(
        service.files.values()
    )
    assert str(tmp_path.parent).encode() not in to_device_of
