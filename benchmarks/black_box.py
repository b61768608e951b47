"""The black-box search against random patches at random places, with equally many queries."""

import sys
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import torch

from benchmarks.common import fresh_job
from patchsweep.data.example import load_batch
from patchsweep.metrics.records import read_records
from patchsweep.runtime.files import read_json
from patchsweep.transforms.scenarios import scenario_mask

SIDE, QUERIES, TOGETHER = 20, 2000, 40


def main(folder: str, images: str = "32") -> None:
    overrides = [
        "data=folder",
        f"data.root={folder}",
        f"test.images={images}",
        "attack=black_box",
        "trainer.accelerator=auto",
        f"attack.size={SIDE}",
    ]
    with fresh_job(*overrides, f"attack.queries={QUERIES}") as job, TemporaryDirectory() as name:
        job.run(Path(name))
        rows = read_records(
            Path(name, "records.parquet"), ["image", "eligible", "success"], [("patch", "=", "trained")]
        )
        rows, effort = rows[rows.eligible], read_json(Path(name, "job.json"))["efforts"]
        print(f"Search: {rows.success.sum()} of {len(rows)}, {effort}", flush=True)
        random, passes = np.random.default_rng(0), []
        for example in (example for example in job.splits.test if example.name in set(rows.image)):
            clean, queries, is_fooled = load_batch([example], job.victim.preprocessing), 0, False
            while queries < QUERIES and not is_fooled:
                masks = torch.stack(
                    [scenario_mask("single", SIDE, job.victim.image_size, random) for _ in range(TOGETHER)]
                )
                colours = torch.from_numpy(random.integers(2, size=(TOGETHER, *clean.shape[1:]))).float()
                attacked = torch.where(masks[:, None], colours, clean).to(job.runtime.device)
                is_fooled = (job.victim.predict(attacked) != example.label).any()
                queries += TOGETHER
            passes.append((bool(is_fooled), queries))
        fooled, queries = np.sum(passes, axis=0)
        print(f"Random patches: {fooled} of {len(passes)}, {queries / len(passes):.0f} passes an image")


if __name__ == "__main__":
    main(*sys.argv[1:])
