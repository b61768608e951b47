"""Loading a user's own weights into an architecture, so that every tensor of their model is accounted for."""

import logging
import re
import sys
from collections import Counter
from collections.abc import Callable, Mapping, Set
from contextlib import suppress
from dataclasses import dataclass
from itertools import takewhile
from pathlib import Path
from typing import Any

import timm
import torch
from torch import Tensor

from patchsweep.errors import InputError, first_line, some_of
from patchsweep.victims.checkpoint_file import (
    named_tensors,
    read_checkpoint,
    recorded_classes,
    recorded_image_size,
    recorded_normalisation,
)

log = logging.getLogger(__name__)
Weights = dict[str, Tensor]
# The parts of a name that mark the state of a training run, which is no part of the model.
TRAINING_STATE = re.compile(r"optim|(\w+_)?(optimizer|scheduler|rng)s?(_\w+)?|loops|callbacks|hyper_parameters")
# These mark it only for a number or a vector, since a loss may also hold a layer.
SMALL_TRAINING_STATE = re.compile(
    r"(\w+_)?(criterion|loss(es)?)(_\w+)?|opt|history|metrics|n_averaged|num_updates|initted|decay|step"
)
AVERAGED = re.compile(r"(?<![a-z])(ema|swa)(?![a-z])")
STATISTIC = re.compile(r"(?:.*[._])?(?<!running_)(means?|mu|stds?|sigma)")
# ITU-R 601's weights, by which Pillow and torchvision turn colours to grey.
LUMA = (0.299, 0.587, 0.114)


@dataclass(frozen=True)
class Checkpoint:
    model: Any
    normalisation: dict[str, tuple[float, ...]]  # The mean and the std, if the file stores them.
    classes: Any
    is_grey: bool
    image_size: tuple[int, int] | None


def load_checkpoint(name: str, path: Path, key: str | None, image_size: tuple[int, int] | None) -> Checkpoint:
    """Build the architecture `name` with the file's weights, classes and input channels. `key` picks a network."""
    content = read_checkpoint(path)
    image_size = image_size or recorded_image_size(content)
    model = _create(name, image_size)
    try:
        prefix, weights, others = _network(_tensors(content), model.state_dict().keys(), key)
        normalisation = _take_normalisation(weights, others)
        weights = _in_timms_layout(weights, model)
        model, is_grey = _fitted_to(weights, model, name, image_size)
        normalisation = normalisation or _take_normalisation(recorded_normalisation(content, is_grey=is_grey))
        _check_match(weights, others, model, name, prefix)
    except InputError as error:
        raise InputError(f"victim.checkpoint={path} {error}") from error
    if others:
        log.info("The checkpoint's training state is not loaded: %s", some_of(others, 3))
    model.load_state_dict(weights, strict=False)
    return Checkpoint(model, normalisation, recorded_classes(content), is_grey, image_size)


def load_into(build: Callable[[int | None], Any], name: str, path: Path, key: str | None, classes: int) -> Checkpoint:
    """Do the same for another library. `build` takes a number of classes, or None for its usual `classes`."""
    content, model = read_checkpoint(path), build(None)
    try:
        prefix, weights, others = _network(_tensors(content), (usual := model.state_dict()).keys(), key)
        normalisation = _take_normalisation(weights, others) or _take_normalisation(
            recorded_normalisation(content, is_grey=False)
        )
        # Every head's outputs are a multiple of the classes.
        heads = [n for n, own in weights.items() if n in usual and own.shape[:1] != usual[n].shape[:1]]
        if len(counts := {classes * len(weights[n]) / len(usual[n]) for n in heads}) == 1:
            model = build(max(1, round(counts.pop())))
        _check_match(weights, others, model, name, prefix)
    except InputError as error:
        raise InputError(f"victim.checkpoint={path} {error}") from error
    model.load_state_dict(weights, strict=False)
    return Checkpoint(model, normalisation, recorded_classes(content), False, recorded_image_size(content))


def _tensors(content: Mapping[str, Any]) -> Weights:
    tensors = dict(named_tensors(content))
    # Beside a state dict, and not in it, a single number is a score or a counter.
    if any(isinstance(content.get(_top(tensor)), Mapping) for tensor in tensors):
        return {n: value for n, value in tensors.items() if "." in n or value.ndim or _is_statistic(n, value)}
    return tensors


def _create(name: str, image_size: tuple[int, int] | None, **options: Any) -> Any:
    try:
        model: Any = timm.create_model(name, **options)
        if image_size and model.pretrained_cfg.get("fixed_input_size"):
            return timm.create_model(name, img_size=image_size, **options)
    except Exception as error:  # Each architecture checks its arguments in its own way, and a hub name needs the hub.
        raise InputError(f"timm cannot build {name} ({first_line(error)[:160]}). Check victim.input_size.") from error
    return model


def _is_training_state(name: str, value: Tensor) -> bool:
    patterns = [TRAINING_STATE] + [SMALL_TRAINING_STATE] * (value.ndim <= 1)
    return any(pattern.fullmatch(part) for pattern in patterns for part in name.split("."))


def _top(name: str) -> str:
    return name.partition(".")[0]


def _network(tensors: Weights, needed: Set[str], key: str | None) -> tuple[str, Weights, Weights]:
    """Return the network's prefix, its weights without that, and the tensors that belong to no copy of it."""
    if key:
        inside = {name: value for name, value in tensors.items() if name.startswith(f"{key}.")}
        if not inside:
            choices = [prefix.rstrip(".") for prefix in _prefixes(tensors, needed)]
            raise InputError(
                f"has nothing under victim.checkpoint_key={key}. It has {some_of(choices) or 'no network'}."
            )
        # A normalising layer applies to whichever network is chosen.
        tensors = inside | {name: value for name, value in tensors.items() if _is_statistic(name, value)}
    if not (prefixes := _prefixes(tensors, needed)):
        raise InputError("holds no weights. Save it with torch.save(model.state_dict(), path).")
    [chosen, *rivals] = [prefix for prefix in prefixes if AVERAGED.search(prefix.lower())] or prefixes
    if rivals:
        raise InputError(
            f"does not match one network, but holds several: {some_of(prefix.rstrip('.') for prefix in prefixes)}. "
            "Choose one with victim.checkpoint_key=."
        )
    if len(prefixes) > 1:
        log.info("The checkpoint's averaged weights are used: %s (victim.checkpoint_key)", chosen.rstrip("."))

    def owner(name: str) -> str | None:
        return max((prefix for prefix in prefixes if name.startswith(prefix)), key=len, default=None)

    weights = {name.removeprefix(chosen): value for name, value in tensors.items() if owner(name) == chosen}
    others = {name: value for name, value in tensors.items() if owner(name) is None}
    for name in [name for name in weights if name not in needed and _is_training_state(name, weights[name])]:
        others[name] = weights.pop(name)
    return chosen, weights, others


def _prefixes(tensors: Weights, needed: Set[str]) -> list[str]:
    """Return the prefix of each copy of the network, such as `state_dict.model.`."""
    starts = ((name, match.end()) for name in tensors for match in re.finditer(r"^|\.", name))
    votes = Counter(name[:start] for name, start in starts if name[start:] in needed)
    if found := [prefix for prefix, count in votes.items() if 2 * count > len(needed)]:
        return found
    # In another library's layout, a copy is known only by the dictionary that holds it.
    names = [
        name for name, value in tensors.items() if not (_is_training_state(name, value) or _is_statistic(name, value))
    ]
    averaged = [name for name in names if AVERAGED.search(_top(name).lower())]
    copies = [copy for copy in (averaged, sorted(set(names) - set(averaged))) if copy]
    return [*map(_shared_prefix, copies)]


def _shared_prefix(names: list[str]) -> str:
    steps = zip(*(name.split(".")[:-1] for name in names), strict=False)
    return "".join(f"{step[0]}." for step in takewhile(lambda step: len(set(step)) == 1, steps))


def _is_statistic(name: str, value: Tensor) -> bool:
    return value.numel() in (1, 3) and STATISTIC.fullmatch(name) is not None and not _is_training_state(name, value)


def _take_normalisation(*parts: Weights) -> dict[str, tuple[float, ...]]:
    """Remove the mean and the std of a normalising layer from `parts`, and return them for images in [0, 1]."""
    places = [(part, name) for part in parts for name, value in part.items() if _is_statistic(name, value)]
    found: dict[str, set[tuple[float, ...]]] = {"mean": set(), "std": set()}
    for part, name in places:
        found["mean" if name.endswith(("mean", "means", "mu")) else "std"].add(
            tuple(part[name].flatten().expand(3).tolist())
        )
    if any(len(values) != 1 for values in found.values()):
        return {}  # What is not understood stays, and is refused by name.
    for part, name in places:
        del part[name]
    [mean], [std] = found.values()
    scale = 255 if max(*mean, *std) > 2 else 1
    return {key: tuple(round(value / scale, 6) for value in values) for key, values in (("mean", mean), ("std", std))}


def _in_timms_layout(weights: Weights, model: Any) -> Weights:
    """Apply the conversion that timm has for the architecture, unless it would drop or resample a tensor."""
    convert = getattr(sys.modules[type(model).__module__], "checkpoint_filter_fn", None)
    if convert is None or weights.keys() <= model.state_dict().keys():
        return weights
    # The model computes these itself, and so keeps them out of its own state dict.
    derived = {name.rpartition(".")[2] for name, _ in model.named_buffers() if name not in model.state_dict()}

    def size(tensors: Mapping[str, Tensor]) -> int:
        return sum(value.numel() for name, value in tensors.items() if name.rpartition(".")[2] not in derived)

    with suppress(Exception):  # A conversion fails in its own way on weights that it was not written for.
        converted = dict(convert(dict(weights), model))
        if size(converted) == size(weights):
            return converted
    return weights


def _fitted_to(weights: Weights, model: Any, name: str, image_size: tuple[int, int] | None) -> tuple[Any, bool]:
    """Return a model with as many classes as the weights have, and whether they were trained on one channel.

    Such weights are spread over the three colours, which gives the same outputs as turning the image grey.
    """
    heads, stems = (model.pretrained_cfg.get(part) or "" for part in ("classifier", "first_conv"))
    head = weights.get(f"{heads if isinstance(heads, str) else heads[0]}.weight")
    if head is not None and len(head) != model.num_classes:
        model = _create(name, image_size, num_classes=len(head))
    kernels = [key for stem in ([stems] if isinstance(stems, str) else stems) if (key := f"{stem}.weight") in weights]
    channels = {weights[key].shape[1] for key in kernels if weights[key].ndim == 4}
    if channels - {1, 3}:
        raise InputError(f"takes images of {max(channels)} channels. Only grey and RGB victims can be tested.")
    for key in kernels if channels == {1} else []:
        weights[key] = weights[key].float() * torch.tensor(LUMA).view(1, 3, 1, 1)
    return model, channels == {1}


def _check_match(weights: Weights, others: Weights, model: Any, name: str, prefix: str) -> None:
    if left_over := [other for other, value in others.items() if not _is_training_state(other, value)]:
        raise InputError(
            f"holds {some_of(left_over, 4)} beside the weights of {name}, so that architecture alone is not your "
            "model. Load it as a victim of your own (docs/extending.md). "
            f"Only if they play no part in its predictions, add victim.checkpoint_key={prefix.rstrip('.')}"
        )
    needed, given = (
        {key: value.shape for key, value in state.items() if "num_batches_tracked" not in key}
        for state in (model.state_dict(), weights)
    )
    extra, missing = [key for key in given if key not in needed], [key for key in needed if key not in given]
    reshaped = [key for key in needed if given.get(key, needed[key]) != needed[key]]
    if not (extra or missing or reshaped):
        return
    if AVERAGED.search(prefix.lower()) and not (extra or reshaped):
        advice = "Its averaged weights are incomplete. Choose the others with victim.checkpoint_key=."
    elif len(extra + missing + reshaped) > len(needed) / 4:
        advice = "Set victim.name to the architecture that it was trained with."
    elif any(re.search("pos|token", key) for key in reshaped):
        advice = "It was trained on images of another size: set victim.input_size to that."
    else:
        advice = "If your model has layers of its own, load it as a victim of your own (docs/extending.md)."
    lists = {"extra": extra, "missing": missing, "of another shape": reshaped}
    problems = "; ".join(f"{kind}: {some_of(keys, 3)}" for kind, keys in lists.items() if keys)
    raise InputError(f"does not match {name} ({problems}). {advice}")
