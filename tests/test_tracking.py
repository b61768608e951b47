import json
import struct

import pandas as pd
import pytest
from wandb.proto.wandb_internal_pb2 import Record

BLOCK, HEADER = 32768, 7
WHOLE, LAST = 1, 4


def read_run(path):
    """The records of an offline run, which is a LevelDB log of protocol buffers after a seven-byte header."""
    data, position, pending, records = path.read_bytes(), HEADER, b"", []
    while position + HEADER <= len(data):
        if (left := BLOCK - position % BLOCK) < HEADER:
            position += left
            continue
        _, length, kind = struct.unpack_from("<IHB", data, position)
        pending += data[position + HEADER : position + HEADER + length]
        position += HEADER + length
        if kind in (WHOLE, LAST):
            records.append(Record.FromString(pending))
            pending = b""
    run = next(record.run for record in records if record.HasField("run"))
    history = [
        {"/".join(item.nested_key) or item.key: json.loads(item.value_json) for item in record.history.item}
        for record in records
        if record.HasField("history")
    ]
    return run, history, path.parent / "files"


def test_a_sweep_leaves_a_run_per_job_and_a_summary_run_in_one_group(cli, monkeypatch):
    monkeypatch.setenv("WANDB_RUN_ID", "left-over")
    outcome = cli("-m", "transform.rotation_max=0,36", "logger=wandb")
    assert "W&B" not in outcome.err
    runs = {run[0].display_name: run for run in map(read_run, outcome.folder.rglob("offline-run-*/*.wandb"))}
    assert set(runs) == {"job-0", "job-1", "summary"}
    assert len({run.run_group for run, *_ in runs.values()} - {""}) == 1
    assert len({run.run_id for run, *_ in runs.values()}) == 3

    run, history, media = runs["job-1"]
    config = {item.key: json.loads(item.value_json) for item in run.config.update}
    assert config["transform"]["rotation_max"] == 36
    losses = [step["loss/trained-2"] for step in history if "loss/trained-2" in step]
    assert losses == pytest.approx(pd.read_parquet(outcome.folder / "1/history.parquet").loss.tolist())
    assert (media / history[-1]["patches/filenames"][0]).read_bytes() == (outcome.folder / "1/patch-2.png").read_bytes()
    assert (media / history[-1]["rotation-grid/path"]).is_file()

    _, [logged], media = runs["summary"]
    assert (media / logged["rotation-grid/path"]).read_bytes() == (outcome.folder / "rotation-grid.png").read_bytes()
    table = json.loads((media / logged["summary/path"]).read_text())
    summary = pd.read_csv(outcome.folder / "summary.csv")
    assert pd.DataFrame(table["data"], columns=table["columns"]).value.tolist() == pytest.approx(summary.value.tolist())


def test_no_logger_leaves_no_run(cli):
    assert not list(cli("logger=none").folder.rglob("wandb"))


def test_online_without_a_key_is_refused_without_a_prompt(cli, monkeypatch, tmp_path):
    monkeypatch.delenv("WANDB_API_KEY", raising=False)
    for name, value in {"HOME": tmp_path, "NETRC": tmp_path / "netrc", "WANDB_BASE_URL": "http://127.0.0.1:9"}.items():
        monkeypatch.setenv(name, str(value))
    outcome = cli("logger=wandb", "logger.mode=online")
    assert outcome.code == 2 and "wandb login" in outcome.err


def test_a_wandb_failure_costs_no_result(cli, monkeypatch):
    monkeypatch.setattr("wandb.init", lambda **_: 1 / 0)
    outcome = cli("logger=wandb")
    assert outcome.code == 0 and "W&B logging failed" in outcome.err
    assert len(pd.read_csv(outcome.folder / "summary.csv"))


@pytest.mark.figures
def test_no_picture_of_a_test_image_is_logged(cli):
    folder = cli("attack=translucent", "logger=wandb").folder
    logged = {path.read_bytes() for path in folder.glob("wandb/**/*.png")}
    assert (folder / "gamma.png").read_bytes() in logged
    assert not {path.read_bytes() for path in [folder / "translucent.png", *folder.glob("examples/*")]} & logged
