"""The bare demo, and the demo again, side by side with version 0.5.0. It needs the repository's history."""

import subprocess
import tarfile
import tempfile
from pathlib import Path

import patchsweep
from benchmarks.common import measured_command

RELEASE = "da0442a"
DEMO = ["-m", "transform.rotation_max=0,36,72", "trainer.enable_progress_bar=false"]


def check_out(folder: Path) -> Path:
    subprocess.run(["git", "archive", f"--output={folder}/old.tar", RELEASE], check=True)
    with tarfile.open(folder / "old.tar") as archive:
        archive.extractall(source := folder / "source", filter="data")
    (source / "conf").rename(source / "patchsweep/conf")
    return source


def main() -> None:
    seconds = {}
    with tempfile.TemporaryDirectory() as name:
        for version, source in {"0.5.0": check_out(Path(name)), "this version": None}.items():
            (folder := Path(name) / version).mkdir()
            runs = (measured_command(folder, *DEMO, f"hydra.sweep.dir={run}", source=source) for run in "ab")
            first, again = seconds[version] = [time for time, _ in runs]
            rows = patchsweep.read_sweep(folder / "a").query("metric == 'success_rate' and patch == 'trained'")
            rows = rows[rows.test_scale.isna()]  # Version 0.5.0 tested each job's scales at that job's own angles.
            as_trained, by_angle = (rows[rows.test_rotation.notna() == flag].value.mean() for flag in (False, True))
            print(f"{version}: {first:.0f} s, again {again:.0f} s", end="; ")
            print(f"success {as_trained:.1%} as trained, {by_angle:.1%} over the angles", flush=True)
    first, again = (old / new for old, new in zip(*seconds.values(), strict=True))
    print(f"The first run is {first:.2f}× as quick, and the second {again:.1f}×")


if __name__ == "__main__":
    main()
