"""Models and image processors of the transformers library, from the hub or from a folder."""

import math
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from patchsweep.errors import InputError, first_line, some_of
from patchsweep.victims.classes import Classes
from patchsweep.victims.source import optional_library

# The ends of the architectures' names, and the option that loads each.
HEADS = {"ForImageClassification": "hf", "ForObjectDetection": "hf_detector"}


def pretrained(architecture: str, name: str, *, key: str, extra: str) -> Any:
    """Load a model. `key` is the setting that gave `name`, and `extra` the one that installs the library."""
    library = _transformers(f"{key}={name}", extra)
    with _fetching(name, key):
        model, loading = getattr(library, architecture).from_pretrained(
            os.path.expanduser(name),  # noqa: PTH111 (a hub name keeps its slash on Windows)
            output_loading_info=True,
            trust_remote_code=False,
        )
    kind = type(model).__name__
    # transformers would leave these random.
    if missing := len(loading["missing_keys"]):
        raise InputError(f"{key}={name} lacks {missing} of the weights of a {kind}. Choose one of those.")
    # With a tensor that has no place, the model that is measured would not be the one that was saved.
    if unused := sorted(tensor for tensor in loading["unexpected_keys"] if "num_batches_tracked" not in tensor):
        raise InputError(f"{key}={name} holds {some_of(unused, 3)}, which a {kind} does not have.")
    return model.float()


def hub_victim(head: str, name: str) -> Any:
    """Load the model of `victim.name`, after its configuration has shown that it has this head."""
    library = _transformers(f"victim.name={name}", "hf")
    with _fetching(name, "victim.name"):
        config, _ = library.PreTrainedConfig.get_config_dict(os.path.expanduser(name))  # noqa: PTH111
    if not config:
        raise InputError(f"victim.name={name} has no config.json. Give a folder that save_pretrained wrote.")
    if any(key.startswith(("AutoModel", "AutoConfig")) for key in config.get("auto_map", {})):
        raise InputError(
            f"victim.name={name} needs remote code, which is never run. If you trust it, load it in a function of "
            "your own, and give that to victim=classifier or victim=detector as victim.factory."
        )
    if "pretrained_cfg" in config:
        place = "local-dir" if Path(name).is_dir() else "hf-hub"
        raise InputError(f"victim.name={name} is a timm model. Leave victim out, and set victim.name={place}:{name}.")
    if (architectures := config.get("architectures")) and not any(head in one for one in architectures):
        other = next((option for end, option in HEADS.items() if end in architectures[0]), None)
        advice = f"Use victim={other}." if other else "Only image classifiers and object detectors can be tested."
        raise InputError(f"victim.name={name} is a {architectures[0]}, which is made for another task. {advice}")
    if config.get("problem_type") == "multi_label_classification":
        raise InputError(f"victim.name={name} gives several labels to an image. Only one label can be tested.")
    return pretrained(f"AutoModel{head}", name, key="victim.name", extra="hf")


def image_processor(name: str) -> Any:
    """Return the model's processor, or None for a folder that was saved without one."""
    folder, library = Path(name).expanduser(), _transformers(f"victim.name={name}", "hf")
    if folder.is_dir() and not any(folder.glob("*processor_config.json")):
        return None
    with _fetching(name, "victim.name"):
        return library.AutoImageProcessor.from_pretrained(folder if folder.is_dir() else name, trust_remote_code=False)


def processed(processor: Any, image: Image.Image) -> np.ndarray:
    return processor(images=image, return_tensors="pt")["pixel_values"][0].double().numpy()


def normalisation_of(processor: Any) -> tuple[dict[str, tuple[float, ...]], bool]:
    """Return the mean and the std that a processor applies to RGB in [0, 1], and whether it then reverses them.

    They are measured, because processors rescale, offset and normalise by many different keys.
    """
    plain = (processed(processor, Image.new("RGB", (512, 512), colour)) for colour in ("black", "white", "red"))
    # The middle, since a processor may pad.
    black, white, red = (pixels[:, pixels.shape[1] // 2, pixels.shape[2] // 2] for pixels in plain)
    is_bgr = not math.isclose(red[0], white[0], abs_tol=1e-4)
    mean, std = (values[:: -1 if is_bgr else 1] for values in (-black / (white - black), 1 / (white - black)))
    return {"mean": tuple((mean.round(6) + 0).tolist()), "std": tuple(std.round(6).tolist())}, is_bgr


def require(settings: Any, *keys: str) -> None:
    """Refuse to guess the preprocessing of a model that has no processor."""
    if unset := [f"victim.{key}" for key in keys if getattr(settings, key) is None]:
        raise InputError(
            f"victim.name={settings.name} has no preprocessor_config.json. Save its image processor into that folder, "
            f"or set {some_of(unset)}."
        )


def hub_classes(settings: Any, id2label: dict[int, str], count: int) -> Classes:
    if settings.class_names:
        return Classes.from_file(settings.class_names, count)
    # The model may have been trained on these ids or on their ranks, and nothing in its files tells which.
    if sorted(id2label) != list(range(count)):
        raise InputError(
            f"The id2label of {settings.name} runs from {min(id2label)} to {max(id2label)}, but its outputs from 0 to "
            f"{count - 1}. Set victim.class_names to a file with one name a line, in the order of the outputs."
        )
    return Classes([[id2label[index]] for index in range(count)])


def display_name(name: str) -> str:
    return folder.resolve().name if (folder := Path(name).expanduser()).is_dir() else name


def _transformers(needed_by: str, extra: str) -> Any:
    # For a model without safetensors, the library would ask a service on the hub to convert it.
    os.environ.setdefault("DISABLE_SAFETENSORS_CONVERSION", "1")
    library = optional_library("transformers", needed_by, extra)
    library.logging.set_verbosity_error()
    library.logging.disable_progress_bar()
    return library


@contextmanager
def _fetching(name: str, key: str) -> Iterator[None]:
    if name.startswith((".", "/", "~")) and not Path(name).expanduser().is_dir():
        raise InputError(
            f"{key}={name} is not a folder. Give the one that save_pretrained wrote, or a name on the hub."
        )
    try:
        yield
    except Exception as error:  # The hub client's errors share no base class with its HTTP library's.
        is_local = Path(name).expanduser().is_dir()
        advice = f"Check the name and the connection to huggingface.co, or give a saved model's folder as {key}."
        raise InputError(
            f"Cannot get the weights of {name} ({first_line(error)[:160]}).\n"
            + ("Save the model again with save_pretrained." if is_local else advice)
        ) from error
