"""`victim=onnx` and `victim=onnx_detector`: a file that onnxruntime runs. It has no gradient."""

import hashlib
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import torch
import yaml
from torch import Tensor, nn

from patchsweep.errors import InputError, first_line, some_of
from patchsweep.schema import UserPath
from patchsweep.victims.base import Victim
from patchsweep.victims.class_file import aliases_from
from patchsweep.victims.classes import Classes
from patchsweep.victims.classifier import Classifier
from patchsweep.victims.module import UNNORMALISED, usual_classes
from patchsweep.victims.object_detector import DetectorSource, ObjectDetector
from patchsweep.victims.preprocessing import InputSettings, Mean, Preprocessing, Size, Std
from patchsweep.victims.source import StoredVictim, optional_library
from patchsweep.victims.ultralytics_yolo import proposals_of

INPUT_TYPES = {"tensor(float)": np.float32, "tensor(float16)": np.float16, "tensor(double)": np.float64}


class OnnxSource(StoredVictim):
    checkpoint: UserPath
    class_names: UserPath | None

    def completed(self, victim: Any, graph: _Graph) -> Any:
        """Name the victim's classes. Weights may lie in a second file, so its outputs enter its fingerprint."""
        if self.class_names or not graph.names:
            victim.classes = usual_classes(victim, self.class_names)
        else:
            victim.classes = Classes(aliases_from(graph.names, victim.class_count()))
        victim.gradient_advice = "An ONNX file takes attack=black_box, attack=file, or attack.surrogates=[...]."
        victim.add_response_to_fingerprint()
        return victim


class OnnxClassifier(OnnxSource, InputSettings):
    kind = "onnx"

    def build(self) -> Victim:
        graph = _Graph(self.checkpoint)
        preprocessing = self.over(UNNORMALISED | {"input_size": (3, *graph.checked_size(self.input_size))})
        victim = Classifier(self.checkpoint.name, _Scores(graph), preprocessing, Classes([]), source=self.source())
        if self.mean is None and self.std is None:
            victim.warnings.append(
                "The model got images in [0, 1]. Unless it normalises them itself, set victim.mean and victim.std."
            )
        return self.completed(victim, graph)


class OnnxDetector(OnnxSource, DetectorSource):
    kind = "onnx_detector"

    input_size: Size | None
    mean: Mean
    std: Std

    def build(self) -> Victim:
        graph = _Graph(self.checkpoint)
        size = graph.checked_size(self.input_size)
        preprocessing = Preprocessing.letterbox(size, self.mean, self.std, stretch=self.letterbox is False)
        parts = (self.checkpoint.name, _Proposing(graph), preprocessing, Classes([]), self)
        return self.completed(ObjectDetector(*parts, source=self.source()), graph)


class _Graph(nn.Module):
    """Runs the file on the CPU, in the layout, the type and the batches that its input declares."""

    def __init__(self, path: Path) -> None:
        super().__init__()
        if not path.is_file():
            raise InputError(f"victim.checkpoint={path} is not a file. Give the path of an .onnx file.")
        self.path = path.absolute()
        with path.open("rb") as file:  # This stands for the weights wherever a victim's are compared.
            self.register_buffer("digest", torch.tensor([*hashlib.file_digest(file, "sha256").digest()]))
        images, *others = self.session.get_inputs()
        if others or images.type not in INPUT_TYPES or len(images.shape) != 4 or 3 not in images.shape[1::2]:
            given = some_of(f"{one.name}: {one.type} {one.shape}" for one in (images, *others))
            raise InputError(f"{path} takes {given}. Export it with one input, a batch of RGB images as floats.")
        shape = [side if isinstance(side, int) and side > 0 else None for side in images.shape]
        self.input, self.dtype, self.batch = images.name, INPUT_TYPES[images.type], shape[0]
        self.is_channels_last = shape[1] != 3
        self.size = tuple(shape[1:3] if self.is_channels_last else shape[2:])
        # Ultralytics writes its classes there, as the text of a dictionary.
        self.names = yaml.safe_load(self.session.get_modelmeta().custom_metadata_map.get("names", ""))

    @cached_property
    def session(self) -> Any:
        runtime = optional_library("onnxruntime", "An ONNX victim", "onnx")
        runtime.disable_telemetry_events()
        options = runtime.SessionOptions()
        options.intra_op_num_threads, options.log_severity_level = torch.get_num_threads(), 4
        # Between two runs, its threads would keep the cores from PyTorch.
        options.add_session_config_entry("session.intra_op.allow_spinning", "0")
        try:
            return runtime.InferenceSession(self.path, options, providers=["CPUExecutionProvider"])
        except Exception as error:  # onnxruntime's errors share no base class.
            raise InputError(f"onnxruntime cannot load {self.path} ({first_line(error)[-200:]}).") from error

    def __getstate__(self) -> dict[str, Any]:
        return {key: value for key, value in super().__getstate__().items() if key != "session"}

    def checked_size(self, given: Size | None) -> tuple[int, int]:
        size: Any = (given, given) if isinstance(given, int) else given or self.size
        if None in size:
            raise InputError(f"{self.path.name} takes images of any size. Set victim.input_size.")
        if any(own and own != side for own, side in zip(self.size, size, strict=True)):
            raise InputError(f"{self.path.name} takes images of {self.size} px. Leave out victim.input_size.")
        return size

    def forward(self, images: Tensor) -> list[Tensor]:
        pixels = (images.movedim(1, 3) if self.is_channels_last else images).detach().float().cpu().numpy()
        batch, runs = self.batch or len(images), []
        for start in range(0, len(images), batch):
            rows = np.arange(start, start + batch).clip(max=len(images) - 1)  # A fixed batch is filled up.
            runs.append(self.session.run(None, {self.input: np.ascontiguousarray(pixels[rows], self.dtype)}))
        joined = (np.concatenate(parts)[: len(images)] for parts in zip(*runs, strict=True))
        return [torch.from_numpy(output).to(images.device) for output in joined]


class _Scores(nn.Module):
    def __init__(self, graph: _Graph) -> None:
        super().__init__()
        self.graph = graph
        names = [output.name for output in graph.session.get_outputs()]
        if len(names) > 1 and "logits" not in names:
            raise InputError(
                f"{graph.path} has the outputs {some_of(names)}. Export it with the scores alone, or call them "
                "logits. A detector needs victim=onnx_detector."
            )
        self.position = names.index("logits") if len(names) > 1 else 0

    def forward(self, images: Tensor) -> Tensor:
        scores = self.graph(images)[self.position].float()
        return scores.flatten(1) if scores.shape[2:] == (1, 1) else scores


class _Proposing(nn.Module):
    def __init__(self, graph: _Graph) -> None:
        super().__init__()
        self.graph = graph

    def forward(self, images: Tensor) -> tuple[Tensor, ...]:
        first, *others = self.graph(images)
        if others:
            return tuple(output.float() for output in (first, *others))
        if not self.graph.names or first.ndim != 3 or first.shape[1] != 4 + len(self.graph.names):
            raise InputError(
                f"{self.graph.path} gives one output of the shape {tuple(first.shape)}. Export boxes and scores before "
                "any suppression, as two outputs or with Ultralytics' own exporter."
            )
        return proposals_of(first)
