"""Refusing a classifier that does not work on clean images, since no figure about it would describe the user's."""

from collections.abc import Sequence
from functools import lru_cache
from itertools import islice

import torch
from scipy.stats import binomtest
from timm.data import constants
from torch import Tensor

from patchsweep.data.example import Example, batches
from patchsweep.data.splits import Splits
from patchsweep.errors import InputError
from patchsweep.victims.base import Victim

FEWEST_IMAGES, MOST_IMAGES = 50, 256
# Unless the user sets a limit, the accuracy has to lie this share of the way from chance to 100%.
SHARE_ABOVE_CHANCE = 1 / 3
USUAL_NORMALISATIONS = [
    (constants.IMAGENET_DEFAULT_MEAN, constants.IMAGENET_DEFAULT_STD),
    (constants.IMAGENET_INCEPTION_MEAN, constants.IMAGENET_INCEPTION_STD),
    ((0, 0, 0), (1, 1, 1)),
]
SIGNIFICANCE = 0.001


def check_accuracy(victim: Victim, splits: Splits, min_accuracy: float | None, device: str) -> None:
    """Measure on the test images, and where those are few, on others from the same folder too."""
    spare = (example for example in splits.validation + splits.train if example.root == splits.test[0].root)
    examples = [*splits.test[:MOST_IMAGES], *islice(spare, max(0, FEWEST_IMAGES - len(splits.test)))]
    if min_accuracy != 0 and (labelled := tuple(example for example in examples if example.label is not None)):
        _check(victim, labelled, min_accuracy, device)


@lru_cache(maxsize=8)  # The jobs of a sweep mostly share their victim and images.
def _check(victim: Victim, examples: tuple[Example, ...], min_accuracy: float | None, device: str) -> None:
    is_right = _is_right(victim.to(device), examples)
    accuracy, chance = is_right.double().mean().item(), 1 / len(victim.classes)
    limit = chance + SHARE_ABOVE_CHANCE * (1 - chance) if min_accuracy is None else min_accuracy
    measured = f"{victim.name} has a clean accuracy of {accuracy:.0%} on {len(examples)} images"
    override = "If this is the model as you use it, set victim.min_accuracy to an accuracy that it reaches."
    if min_accuracy is None and not victim.has_own_normalisation and (better := _better(victim, examples, is_right)):
        raise InputError(f"{measured}, and of {better}. Set those to what it was trained with.\n{override}")
    if accuracy < limit:
        raise InputError(
            f"{measured}, under the limit of {limit:.0%}. The likely causes are classes in another order than its "
            "outputs (victim.class_names; training sorts folders as text: 0, 1, 10, 2), another normalisation "
            f"(victim.mean, victim.std), or another image size (victim.input_size, victim.crop_pct).\n{override}"
        )


def _better(victim: Victim, examples: Sequence[Example], is_right: Tensor) -> str | None:
    """Describe the usual normalisation under which the victim does best, if McNemar's test finds it clearly better."""
    wrong, right = ([e for e, ok in zip(examples, is_right.tolist(), strict=True) if ok == kind] for kind in (0, 1))
    gains = {}
    for usual in USUAL_NORMALISATIONS:
        won = int(_is_right(victim, wrong, usual).sum()) if len(wrong) > 9 else 0
        if 0.5**won < SIGNIFICANCE:  # Otherwise not even losing nothing would make it clear.
            lost = int((~_is_right(victim, right, usual)).sum())
            if binomtest(won, won + lost, alternative="greater").pvalue < SIGNIFICANCE:
                gains[usual] = won - lost
    if not gains:
        return None
    best = max(gains, key=gains.__getitem__)
    mean, std = (",".join(map(str, values)) for values in best)
    return f"{(len(right) + gains[best]) / len(examples):.0%} with victim.mean=[{mean}] victim.std=[{std}]"


def _is_right(victim: Victim, examples: Sequence[Example], normalisation: tuple | None = None) -> Tensor:
    outcomes = []
    for batch, images in batches(examples, victim.preprocessing):
        images = images.to(victim.device)
        if normalisation:  # The victim's own is undone in advance.
            mean, std = (images.new_tensor(values).view(3, 1, 1) for values in normalisation)
            images = (images - mean) / std * victim.std + victim.mean
        outcomes += [
            example.label == int(answer) for example, answer in zip(batch, victim.predict(images), strict=True)
        ]
    return torch.tensor(outcomes, dtype=torch.bool)
