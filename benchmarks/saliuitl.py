"""What Saliuitl costs on ResNet-50: its attributes, an image that is not flagged, and recovery.

Usage: python -m benchmarks.saliuitl FOLDER [override ...]
"""

import sys
import time
from collections.abc import Callable
from dataclasses import replace
from statistics import fmean, median

import numpy as np
import torch
from scipy.spatial.distance import pdist
from sklearn.cluster import DBSCAN

from benchmarks.common import fresh_job
from patchsweep import ensemble_attributes
from patchsweep.data.example import load_batch

IMAGES, ATTACKED, ROUNDS, THRESHOLDS = 32, 12, 5, 20


def papers_recipe(feature_map: np.ndarray) -> np.ndarray:
    """scikit-learn's DBSCAN at each threshold, and a distance matrix for each cluster."""
    curves = []
    for step in range(THRESHOLDS):
        points = np.argwhere(feature_map >= step / THRESHOLDS * feature_map.max())
        labels = DBSCAN(1, min_samples=4).fit_predict(points)
        clusters = [points[labels == label] for label in range(labels.max() + 1)]
        means = [pdist(cluster).mean() for cluster in clusters if len(cluster) > 1] or [0]
        curves.append([len(points), len(clusters), np.mean(means), np.std(means)])
    return np.transpose(curves)


def seconds(work: Callable, *arguments: object) -> float:
    started = time.perf_counter()
    work(*arguments)
    return time.perf_counter() - started


def main(folder: str, *overrides: str) -> None:
    settings = ["victim=resnet50", "defense=saliuitl", "attack=per_image", "data=folder", f"data.root={folder}"]
    with fresh_job(*settings, "data.labels=false", f"test.images={IMAGES}", *overrides) as job:
        defended, victim, tested = job.fit_defense(), job.victim, job.splits.test
        clean = load_batch(tested, victim.preprocessing)
        first = replace(job.splits, test=tested[:ATTACKED])
        trained, *_ = job.attack.run(job.undefended, job.threat, [], first, job.runtime).perturbations
        attacked, _ = trained.apply(first.test, clean[:ATTACKED], (), job.threat.support)

    maps = defended.extractor.maps(torch.cat([clean[:ATTACKED], attacked])).double()
    error = np.abs(ensemble_attributes(maps).numpy() - [papers_recipe(one) for one in maps.numpy()]).max()
    pairs = [(seconds(papers_recipe, one.numpy()), seconds(ensemble_attributes, one[None])) for one in maps]
    slow, quick = map(fmean, zip(*pairs, strict=True))
    print(f"Attributes of {len(maps)} maps: {1000 * slow:.0f} ms by the paper's recipe, {1000 * quick:.2f} ms here")
    print(f"  {slow / quick:.0f} times quicker; they differ by at most {error:.0e}")

    passing, caught = clean[~defended(clean).flagged], attacked[defended(attacked).flagged]
    for size in (1, 8):
        # Back to back, so that the host's changing speed falls on both alike.
        times = [(seconds(victim.predict, x), seconds(defended, x)) for _ in range(ROUNDS) for x in passing.split(size)]
        ratio, bare = median(b / a for a, b in times), median(a for a, _ in times) / size
        print(f"{len(passing)} images not flagged, in batches of {size}: {ratio:.3f} times {1000 * bare:.0f} ms each")

    for name, images in [("flagged attacks", caught), ("false alarms (forced)", passing[:ATTACKED])]:
        bare = fmean(seconds(victim.predict, x) for x in images.split(1))
        whole = fmean(seconds(lambda x: defended.run(x, all_values=True), x) for x in images.split(1))
        passes = fmean(defended.run(images, all_values=True).passes)
        print(f"Recovery of {len(images)} {name}: {passes:.1f} passes, and the time of {whole / bare - 1:.1f}")


if __name__ == "__main__":
    main(*sys.argv[1:])
