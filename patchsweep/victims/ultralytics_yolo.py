"""`victim=ultralytics`: a YOLO detector from its .pt file, of which no code is run."""

import os
import re
from collections.abc import Iterator
from functools import cache
from tempfile import TemporaryDirectory
from typing import Any
from unittest.mock import patch

import torch
from PIL import Image
from torch import Tensor, nn
from torchvision.ops import box_convert

from patchsweep.errors import InputError, first_line, some_of
from patchsweep.schema import UserPath
from patchsweep.victims.checkpoint_file import SETTINGS_TYPES, Inert, read_checkpoint
from patchsweep.victims.class_file import aliases_from
from patchsweep.victims.classes import Classes
from patchsweep.victims.object_detector import DetectorSource, ObjectDetector
from patchsweep.victims.preprocessing import Preprocessing, Size
from patchsweep.victims.source import StoredVictim, optional_library

PICKLED_TYPES = re.compile(
    rf"(ultralytics|models|torch\.nn|torchvision)\..+|builtins\.getattr|{SETTINGS_TYPES.pattern}"
)
# Ultralytics gives this entry of a model's description to eval().
PLAIN_ACTIVATION = re.compile(rf"(torch\.)?nn\.({'|'.join(nn.modules.activation.__all__)})\([\d., ]*\)")
HEADS = ("Detect", "v10Detect")
USUAL_SIZE = 640


class UltralyticsVictim(StoredVictim, DetectorSource):
    kind = "ultralytics"

    checkpoint: UserPath
    class_names: UserPath | None
    input_size: Size | None
    end2end: bool

    def build(self) -> ObjectDetector:
        content = read_checkpoint(self.checkpoint, PICKLED_TYPES)
        saved = content.get("ema") or content.get("model")
        if not (isinstance(saved, Inert) and isinstance(saved.state, dict) and "yaml" in saved.state):
            raise InputError(f"victim.checkpoint={self.checkpoint} holds no YOLO. Give a .pt that Ultralytics wrote.")
        try:
            model = _rebuilt(saved.state, self.end2end)
        except InputError as error:
            raise InputError(f"victim.checkpoint={self.checkpoint} {error}") from error
        count, names = model.model[-1].nc, saved.state.get("names")
        if self.class_names:
            classes = Classes.from_file(self.class_names, count)
        else:
            classes = Classes(aliases_from(names, count)) if names else Classes.numbered(count)
        side = self.input_size or (content.get("train_args") or {}).get("imgsz") or USUAL_SIZE
        preprocessing = Preprocessing.letterbox(side, stretch=self.letterbox is False)
        thresholds = self.model_copy(update={"nms_iou": 1}) if self.end2end else self
        name = self.checkpoint.name
        return ObjectDetector(name, _Proposing(model), preprocessing, classes, thresholds, source=self.source())


def proposals_of(predictions: Tensor) -> tuple[Tensor, Tensor]:
    """Split Ultralytics' (N, 4 + classes, A) outputs into corners and scores."""
    rows = predictions.mT.float()
    return box_convert(rows[..., :4], "cxcywh", "xyxy"), rows[..., 4:]


class _Proposing(nn.Module):
    def __init__(self, yolo: nn.Module) -> None:
        super().__init__()
        self.yolo = yolo

    def forward(self, images: Tensor) -> tuple[Tensor, Tensor]:
        predictions, raw = self.yolo(images)
        # From the logits, since in bfloat16 a sure score would round to 1 and lose its gradient.
        return proposals_of(predictions)[0], raw["scores"].mT.float().sigmoid()


@cache
def offline_tasks() -> Any:
    """Import the library's models, with no look at the network and no change to the user's settings file."""
    quiet = {"YOLO_OFFLINE": "true", "YOLO_AUTOINSTALL": "false", "YOLO_VERBOSE": "false"}
    with (
        TemporaryDirectory() as folder,
        patch.dict(os.environ, quiet | {"YOLO_CONFIG_DIR": folder}),
        # The import replaces these two. Its Image.open installs a package when it meets a damaged file.
        patch.object(Image, "open", Image.open),
        patch.object(torch, "save", torch.save),
    ):
        return optional_library("ultralytics.nn.tasks", "victim=ultralytics", "ultralytics")


def _rebuilt(saved: dict[str, Any], end2end: bool) -> Any:
    """Build the network from its description, and fill it with the pickled one's tensors."""
    tasks = offline_tasks()
    try:
        _check_description(saved["yaml"], tasks)
        model = tasks.DetectionModel(dict(saved["yaml"]), verbose=False)
        model.load_state_dict(dict(_tensors(saved)))
    except InputError:
        raise
    except Exception as error:  # Each layer checks its arguments in its own way.
        raise InputError(
            f"does not match the network that it describes ({first_line(error)[:160]}). Give the file that training "
            "wrote, before any fusing or pruning. For any other, use victim=detector or victim=onnx_detector."
        ) from error
    head = model.model[-1]
    if end2end:
        if getattr(head, "one2one_cv2", None) is None:
            raise InputError("has no head that does without suppression. Leave out victim.end2end.")
        head.cv2, head.cv3 = head.one2one_cv2, head.one2one_cv3
    head.one2one_cv2 = head.one2one_cv3 = None
    return model.eval().fuse(verbose=False)


def _check_description(description: dict[str, Any], tasks: Any) -> None:
    layers = [str(layer[2]) for layer in description["backbone"] + description["head"]]
    if "anchors" in description or layers[-1] not in HEADS:
        raise InputError(
            f"ends in a {'YOLOv5 anchor' if 'anchors' in description else layers[-1]} head, and only "
            f"{' and '.join(HEADS)} of the ultralytics package can be loaded. Use victim=detector for another detector."
        )

    def is_layer(name: str) -> bool:
        found = getattr(nn, name[3:], None) if name.startswith("nn.") else getattr(tasks, name, None)
        is_module = isinstance(found, type) and issubclass(found, nn.Module)
        # Whole models would read the description's arguments as files, and TorchVision downloads weights.
        return is_module and ".modules." in found.__module__ and name != "TorchVision"

    unknown = [name for name in layers if name != "Silence" and not is_layer(name)]
    if (activation := description.get("activation")) and not PLAIN_ACTIVATION.fullmatch(str(activation)):
        unknown.append(f"the activation {activation!r:.60}")
    if unknown:
        raise InputError(f"describes {some_of(unknown, 3)}, which could run code. Load it with victim=detector.")


def _tensors(module: dict[str, Any], prefix: str = "") -> Iterator[tuple[str, Tensor]]:
    own = {**module["_parameters"], **module["_buffers"]}
    yield from ((prefix + name, tensor) for name, tensor in own.items() if tensor is not None)
    for name, child in module["_modules"].items():
        if child is not None:
            yield from _tensors(child.state, f"{prefix}{name}.")
