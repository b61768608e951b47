"""Refusing a classifier that does not work on clean images, since no figure about it would describe the user's."""

from collections.abc import Sequence
from itertools import islice
from statistics import fmean
from typing import Any

import numpy as np
import torch
from scipy.stats import wilcoxon
from timm.data import constants
from torch import Tensor
from torch.nn import functional

from patchsweep.data.example import Example
from patchsweep.data.results import Request, compute_missing, short_key
from patchsweep.data.splits import Splits
from patchsweep.errors import InputError, some_of
from patchsweep.runtime.chunks import ChunkedTable
from patchsweep.runtime.settings import Runtime
from patchsweep.victims.base import Victim
from patchsweep.victims.clean import clean_predictions

FEWEST_IMAGES, MOST_IMAGES = 50, 256
# Unless the user sets a limit, the accuracy has to lie this share of the way from chance to 100%.
SHARE_ABOVE_CHANCE = 1 / 3
USUAL_NORMALISATIONS = [
    (constants.IMAGENET_DEFAULT_MEAN, constants.IMAGENET_DEFAULT_STD),
    (constants.IMAGENET_INCEPTION_MEAN, constants.IMAGENET_INCEPTION_STD),
    ((0, 0, 0), (1, 1, 1)),
]
SIGNIFICANCE, COMPARED_IMAGES = 0.001, 128


def check_accuracy(victim: Victim, splits: Splits, min_accuracy: float | None, runtime: Runtime) -> None:
    """Measure on the test images, and where those are few, on others from the same folder too."""
    labels = {example.label for example in splits.train + splits.validation + splits.test} - {None}
    if unknown := labels - set(range(len(victim.classes))):
        raise InputError(f"The labels {some_of(unknown)} lie outside the victim's, 0 to {len(victim.classes) - 1}.")
    tested = [example for example in splits.test[:MOST_IMAGES] if example.label is not None]
    fitted = (example for example in splits.validation + splits.train if example.label is not None)
    spare = (example for example in fitted if not tested or example.root == tested[0].root)
    examples = (*tested, *islice(spare, max(0, FEWEST_IMAGES - len(tested))))
    if min_accuracy == 0 or not examples:
        return
    pairs = zip(examples, clean_predictions(victim, examples, runtime), strict=True)
    accuracy, chance = fmean(example.label == int(clean) for example, clean in pairs), 1 / len(victim.classes)
    limit = chance + SHARE_ABOVE_CHANCE * (1 - chance) if min_accuracy is None else min_accuracy
    measured = f"{victim.name} has a clean accuracy of {accuracy:.0%} on {len(examples)} images"
    override = "If this is the model as you use it, set victim.min_accuracy to an accuracy that it reaches."
    is_guessed = min_accuracy is None and not victim.has_own_normalisation
    if is_guessed and (better := _better_normalisation(victim, examples[:COMPARED_IMAGES], limit, runtime)):
        raise InputError(f"{measured}, and of {better}. Set those to what it was trained with.\n{override}")
    if accuracy < limit:
        raise InputError(
            f"{measured}, under the limit of {limit:.0%}. The likely causes are classes in another order than its "
            "outputs (victim.class_names; training sorts folders as text: 0, 1, 10, 2), labels that count from 1, "
            f"another normalisation (victim.mean, victim.std), or another image size (victim.input_size, "
            f"victim.crop_pct).\n{override}"
        )


def _better_normalisation(victim: Victim, examples: Sequence[Example], limit: float, runtime: Runtime) -> str | None:
    """Describe a usual normalisation that raises the accuracy and, by Wilcoxon's test, clearly lowers the loss.

    A wrong one may cost only a few points of accuracy, and still take a quarter off a patch's success.
    """
    own, accuracies = (victim.preprocessing.mean, victim.preprocessing.std), {}
    is_right, losses = _outcomes(victim, examples, own, runtime)
    for usual in set(USUAL_NORMALISATIONS) - {own}:
        now_right, new_losses = _outcomes(victim, examples, usual, runtime)
        is_more_accurate = now_right.mean() > is_right.mean() and now_right.mean() >= limit
        if is_more_accurate and wilcoxon(losses - new_losses, alternative="greater").pvalue < SIGNIFICANCE:
            accuracies[usual] = now_right.mean()
    if not accuracies:
        return None
    best = max(accuracies, key=accuracies.__getitem__)
    mean, std = (",".join(map(str, values)) for values in best)
    return f"{accuracies[best]:.0%} with victim.mean=[{mean}] victim.std=[{std}]"


def _outcomes(victim: Victim, examples: Sequence[Example], normalisation: tuple, runtime: Runtime) -> list[np.ndarray]:
    """Return whether each image is classified rightly under this mean and std, and its cross-entropy."""

    def compute(batch: list[Example], images: Tensor) -> dict[str, Any]:
        mean, std = (torch.tensor(values).view(3, 1, 1) for values in normalisation)
        # The victim's own normalisation is undone in advance.
        images = ((images - mean) / std).to(runtime.device) * victim.to(runtime.device).std + victim.mean
        logits, labels = victim.outputs(images).cpu().double(), torch.tensor([example.label for example in batch])
        losses = functional.cross_entropy(logits, labels, reduction="none")
        return {"is_right": (logits.argmax(dim=1) == labels).numpy(), "loss": losses.numpy()}

    table = ChunkedTable(runtime.store, {"victim": victim.fingerprint, "normalisation": normalisation})
    request = Request(table, [short_key(example.identity, example.label) for example in examples], {"": compute})
    compute_missing([request], examples, victim.preprocessing, runtime, "Checking the victim")
    return [column.to_numpy() for column in request.read().select(["is_right", "loss"]).columns]
