"""Refusing a classifier that does not work on clean images, since no figure about it would describe the user's."""

from collections.abc import Sequence
from itertools import islice
from weakref import WeakKeyDictionary

import torch
from scipy.stats import wilcoxon
from timm.data import constants
from torch import Tensor
from torch.nn import functional

from patchsweep.data.example import Example, batches
from patchsweep.data.splits import Splits
from patchsweep.errors import InputError
from patchsweep.progress import progress_bar
from patchsweep.victims.base import Victim

FEWEST_IMAGES, MOST_IMAGES = 50, 256
# Unless the user sets a limit, the accuracy has to lie this share of the way from chance to 100%.
SHARE_ABOVE_CHANCE = 1 / 3
USUAL_NORMALISATIONS = [
    (constants.IMAGENET_DEFAULT_MEAN, constants.IMAGENET_DEFAULT_STD),
    (constants.IMAGENET_INCEPTION_MEAN, constants.IMAGENET_INCEPTION_STD),
    ((0, 0, 0), (1, 1, 1)),
]
SIGNIFICANCE, COMPARED_IMAGES = 0.001, 128
# The jobs of a sweep mostly share their victim and images.
_passed: WeakKeyDictionary[Victim, set[tuple]] = WeakKeyDictionary()


def check_accuracy(victim: Victim, splits: Splits, min_accuracy: float | None, device: str) -> None:
    """Measure on the test images, and where those are few, on others from the same folder too."""
    tested = [example for example in splits.test[:MOST_IMAGES] if example.label is not None]
    fitted = (example for example in splits.validation + splits.train if example.label is not None)
    spare = (example for example in fitted if not tested or example.root == tested[0].root)
    examples = (*tested, *islice(spare, max(0, FEWEST_IMAGES - len(tested))))
    if min_accuracy != 0 and examples and (examples, min_accuracy) not in _passed.setdefault(victim, set()):
        _check(victim, examples, min_accuracy, device)
        _passed[victim].add((examples, min_accuracy))


def _check(victim: Victim, examples: Sequence[Example], min_accuracy: float | None, device: str) -> None:
    is_right, losses = _outcomes(victim.to(device), examples)
    accuracy, chance = is_right.mean().item(), 1 / len(victim.classes)
    limit = chance + SHARE_ABOVE_CHANCE * (1 - chance) if min_accuracy is None else min_accuracy
    measured = f"{victim.name} has a clean accuracy of {accuracy:.0%} on {len(examples)} images"
    override = "If this is the model as you use it, set victim.min_accuracy to an accuracy that it reaches."
    if min_accuracy is None and not victim.has_own_normalisation:
        first = slice(COMPARED_IMAGES)
        if better := _better_normalisation(victim, examples[first], is_right[first], losses[first], limit):
            raise InputError(f"{measured}, and of {better}. Set those to what it was trained with.\n{override}")
    if accuracy < limit:
        raise InputError(
            f"{measured}, under the limit of {limit:.0%}. The likely causes are classes in another order than its "
            "outputs (victim.class_names; training sorts folders as text: 0, 1, 10, 2), another normalisation "
            f"(victim.mean, victim.std), or another image size (victim.input_size, victim.crop_pct).\n{override}"
        )


def _better_normalisation(
    victim: Victim, examples: Sequence[Example], is_right: Tensor, losses: Tensor, limit: float
) -> str | None:
    """Describe a usual normalisation that raises the accuracy and, by Wilcoxon's test, clearly lowers the loss.

    A wrong one may cost only a few points of accuracy, and still take a quarter off a patch's success.
    """
    accuracies = {}
    for usual in set(USUAL_NORMALISATIONS) - {(victim.preprocessing.mean, victim.preprocessing.std)}:
        now_right, new_losses = _outcomes(victim, examples, usual)
        is_more_accurate = now_right.mean() > is_right.mean() and now_right.mean() >= limit
        if is_more_accurate and wilcoxon(losses - new_losses, alternative="greater").pvalue < SIGNIFICANCE:
            accuracies[usual] = now_right.mean().item()
    if not accuracies:
        return None
    best = max(accuracies, key=accuracies.__getitem__)
    mean, std = (",".join(map(str, values)) for values in best)
    return f"{accuracies[best]:.0%} with victim.mean=[{mean}] victim.std=[{std}]"


def _outcomes(victim: Victim, examples: Sequence[Example], normalisation: tuple | None = None) -> tuple[Tensor, Tensor]:
    """Return 1 or 0 for whether each image is classified rightly, and its cross-entropy."""
    parts = []
    with progress_bar("Checking the victim", len(examples), "image", delay=3) as bar:
        for batch, images in batches(examples, victim.preprocessing):
            images = images.to(victim.device)
            if normalisation:  # The victim's own is undone in advance.
                mean, std = (images.new_tensor(values).view(3, 1, 1) for values in normalisation)
                images = (images - mean) / std * victim.std + victim.mean
            parts.append(victim.outputs(images).cpu().double())
            bar.update(len(batch))
    logits, labels = torch.cat(parts), torch.tensor([example.label for example in examples])
    return (logits.argmax(dim=1) == labels).double(), functional.cross_entropy(logits, labels, reduction="none")
