"""Sweeps that are killed at random moments and run again, against one that is left alone."""

import os
import random
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import timm
import torch

from benchmarks.memory import write_images

KILLS = 20
# A small victim, so that the time goes to every stage alike: patches, the detector, tuning, tests, report and W&B.
SWEEP = [
    *(
        "-m",
        "attack=eot,translucent",
        "defense=none,saliuitl_fixed,fns",
        "++attack.steps=100",
        "target.classes=[1,2,3]",
    ),
    *("victim.name=test_resnet", "victim.input_size=64", "data=folder"),
    *("data.root=../images", "test.rotation=[0,90]", "test.scale=[]", "test.timed=0", "trainer.accelerator=cpu"),
    *("trainer.bank_size=2", "trainer.checkpoint_seconds=0.3", "hydra.sweep.dir=out"),
]
COMPARED = ("*.csv", "*/records.parquet", "*/history.parquet", "*/patch-*.png", "*/opaque-*.png", "*/*.safetensors")


def started(folder: Path) -> subprocess.Popen:
    """Once the sweep is planned, since until then nothing is written."""
    folder.mkdir(exist_ok=True)
    plan, before = folder / "out/sweep.json", time.time()
    with (folder / "log").open("a") as log:
        command = [sys.executable, "-m", "patchsweep", *SWEEP, f"victim.checkpoint={folder.parent}/weights.pt"]
        process = subprocess.Popen(command, cwd=folder, stdout=log, stderr=log, start_new_session=True)
    while process.poll() is None and not (plan.exists() and plan.stat().st_mtime > before):
        time.sleep(0.05)
    return process


def results(process: subprocess.Popen, folder: Path) -> dict[Path, bytes]:
    if process.wait():
        sys.exit(f"The sweep failed:\n{(folder / 'log').read_text()[-3000:]}")
    return {path.relative_to(folder): path.read_bytes() for kind in COMPARED for path in folder.glob(f"out/{kind}")}


def main() -> None:
    draws = random.Random(0)
    signal.signal(signal.SIGINT, signal.default_int_handler)  # In the background, the sweeps would ignore it.
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        write_images(folder / "images", 60, seed=0)
        torch.manual_seed(0)
        torch.save(timm.create_model("test_resnet", zero_init_last=False).state_dict(), folder / "weights.pt")
        process, start = started(folder / "alone"), time.monotonic()
        expected, whole = results(process, folder / "alone"), time.monotonic() - start

        kills = sweeps = 0
        while kills < KILLS:
            process = started(folder / "killed")
            try:
                process.wait(moment := draws.uniform(0, whole / 2))
            except subprocess.TimeoutExpired:
                os.killpg(process.pid, how := signal.SIGINT if kills % 4 == 3 else signal.SIGKILL)
                process.wait()
                last = (folder / "killed/log").read_text().strip().splitlines()[-1:]
                print(f"{how.name} at {moment:.1f} s of {whole:.0f}, after: {''.join(last)[:70]}", flush=True)
                if (kills := kills + 1) < KILLS:
                    continue
                process = started(folder / "killed")
            found = results(process, folder / "killed")
            if differing := [str(path) for path in expected | found if expected.get(path) != found.get(path)]:
                sys.exit(f"These files differ: {', '.join(differing)}")
            sweeps += 1
            shutil.rmtree(folder / "killed")
    print(f"{kills} kills over {sweeps} sweeps: each sweep's {len(expected)} result files are the same to the byte")


if __name__ == "__main__":
    main()
