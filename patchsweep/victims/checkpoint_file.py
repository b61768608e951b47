"""Reading the tensors and the class names out of a checkpoint, without running anything that it holds."""

import argparse
import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch
from safetensors.torch import load_file
from torch import Tensor

from patchsweep.errors import InputError, some_of

# Training scripts save their arguments beside the weights. Objects of these kinds are not built.
SETTINGS_TYPES = re.compile(
    r"(pathlib|omegaconf|datetime|typing)\..+|types\.SimpleNamespace|collections\.defaultdict"
    r"|torch\.torch_version\.TorchVersion|builtins\.(dict|list|int|float|str|bool|tuple)"
)
_ARRAY_BUILDERS = [np.float64(0).__reduce__()[0], np.zeros(0).__reduce__()[0]]
NUMPY_TYPES: list[Any] = [
    *(np.ndarray, np.dtype, *{type(np.dtype(code)) for code in "?bhilqBHILQefdU"}, *_ARRAY_BUILDERS),
    *((builder, f"numpy.core.multiarray.{builder.__name__}") for builder in _ARRAY_BUILDERS),  # type: ignore[union-attr]
]
SETTINGS_KEYS = ("hyper_parameters", "config", "cfg", "args", "meta")
SIZE_KEYS = ("crop_size", "val_crop_size", "input_size", "img_size", "image_size")
CLASS_KEYS = ("classes", "class_names", "class_to_idx", "idx_to_class", "id2label", "label2id")


class Inert:
    """Takes the place of a pickled object. It keeps the object's attributes as `state`, and runs none of its code."""

    state: Any = None

    def __init__(self, *_: object) -> None:
        pass

    def __setstate__(self, state: object) -> None:
        self.state = state


def read_checkpoint(path: Path, inert: re.Pattern[str] = SETTINGS_TYPES) -> Mapping[str, Any]:
    """Read a dictionary of tensors and plain values. Objects whose type's name matches `inert` become Inert."""
    if not path.is_file():
        raise InputError(f"victim.checkpoint={path} is not a file. Give the path of a state dict or safetensors file.")
    if path.suffix.lower() == ".onnx":
        raise InputError(f"victim.checkpoint={path} is an ONNX file. Add victim=onnx, or victim=onnx_detector.")
    advice = "Save it with torch.save(model.state_dict(), path) or as safetensors."
    with path.open("rb") as file:
        start = file.read(1024)
    if start.startswith(b"version https://git-lfs"):
        raise InputError(f"victim.checkpoint={path} is a Git LFS pointer. Fetch the weights with: git lfs pull")
    others: list[str] = []
    try:
        if start[8:9] == b"{":
            return load_file(path)
        if start.startswith(b"PK"):
            others = sorted(torch.serialization.get_unsafe_globals_in_checkpoint(path))
        stand_ins = [(Inert, name) for name in others if inert.fullmatch(name)]
        with torch.serialization.safe_globals([argparse.Namespace, *NUMPY_TYPES, *stand_ins]), path.open("rb") as file:
            content = torch.load(file, map_location="cpu", weights_only=True)
    except Exception as error:  # A damaged or foreign file fails in ways that differ by format.
        if "torchscript" in str(error).lower():
            raise InputError(f"victim.checkpoint={path} is TorchScript, which is a program. {advice}") from error
        if unsafe := [name for name in others if not (inert.fullmatch(name) or name.startswith(("numpy", "argparse")))]:
            raise InputError(
                f"victim.checkpoint={path} holds more than tensors and plain values: {some_of(unsafe, 3)}. "
                f"Loading those could run code. {advice}"
                + " A YOLO needs victim=ultralytics."
                * any(name.startswith("ultralytics") for name in unsafe)
            ) from error
        raise InputError(f"victim.checkpoint={path} is damaged, or is no PyTorch checkpoint. {advice}") from error
    if not isinstance(content, Mapping):
        raise InputError(f"victim.checkpoint={path} holds a {type(content).__name__}, not a dictionary. {advice}")
    return content


def named_tensors(content: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Tensor]]:
    """Yield the tensors of nested dictionaries under dotted names."""
    for key, value in content.items():
        name = f"{prefix}{key}".replace("_orig_mod.", "")  # torch.compile adds this.
        if isinstance(value, Mapping):
            yield from named_tensors(value, f"{name}.")
        elif isinstance(value, Tensor):
            yield name, value
        elif isinstance(value, list | tuple):
            yield from named_tensors({str(number): item for number, item in enumerate(value)}, f"{name}.")


def recorded_classes(content: Mapping[str, Any]) -> Any:
    """Return the list or the dictionary of class names that a training script saved, or None."""
    values = (settings.get(key) for settings in _settings(content) for key in CLASS_KEYS)
    return next((value for value in values if isinstance(value, list | tuple | Mapping)), None)


def recorded_normalisation(content: Mapping[str, Any], *, is_grey: bool) -> dict[str, Tensor]:
    """Return the mean and the std that a training script saved. Beside a colour model, single numbers may be scores."""
    kinds = (list, tuple, np.ndarray, *[float] * is_grey)
    for settings in _settings(content):
        if all(isinstance(settings.get(key), kinds) for key in ("mean", "std")):
            return {key: torch.tensor(np.array(settings[key], float)) for key in ("mean", "std")}
    return {}


def recorded_image_size(content: Mapping[str, Any]) -> tuple[int, int] | None:
    """Return the height and the width that a training script saved, as a side, a pair or a shape with channels."""
    for value in (settings.get(key) for settings in _settings(content) for key in SIZE_KEYS):
        sides: list[Any] = list(value)[-2:] if isinstance(value, list | tuple) else [value] * 2
        if len(sides) == 2 and all(isinstance(side, int) and 16 <= side <= 2048 for side in sides):
            return sides[0], sides[1]
    return None


def _settings(content: Mapping[str, Any]) -> list[Mapping[str, Any]]:
    found = [content, *map(content.get, SETTINGS_KEYS)]
    found = [vars(one) if isinstance(one, argparse.Namespace) else one for one in found]
    return [one for one in found if isinstance(one, Mapping)]
