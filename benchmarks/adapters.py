"""A training step on each kind of victim, against the bare forward and backward pass of its library's model.

A step's time does not depend on the weights, so most are random. Annotated photographs place the detectors' patches.
"""

import statistics
import sys
import time
from collections.abc import Callable
from pathlib import Path
from tempfile import TemporaryDirectory
from unittest.mock import patch

import torch
import torchvision
import transformers

from benchmarks.common import fresh_job, timed_fit
from patchsweep.attacks.bank import PatchBank
from patchsweep.attacks.validation import Validation
from patchsweep.victims.prepare import tensors_of
from patchsweep.victims.ultralytics_yolo import offline_tasks

STEPS, WARM_UP = 14, 2
PERSON = {0: "person", 1: "other"}


def convnext() -> torch.nn.Module:
    return torchvision.models.convnext_tiny()


def from_torchvision(folder: Path, option: str, name: str, **keys: object) -> list[str]:
    torch.save(torchvision.models.get_model(name, **keys).state_dict(), folder / "own.pt")
    return [f"victim={option}", f"victim.name={name}", f"victim.checkpoint={folder}/own.pt"]


def from_transformers(folder: Path, name: str, **keys: object) -> list[str]:
    config = getattr(transformers, f"{name}Config")(id2label=PERSON, **keys)
    transformers.AutoModelForObjectDetection.from_config(config).save_pretrained(folder)
    getattr(transformers, f"{name}ImageProcessor")().save_pretrained(folder)
    return ["victim=hf_detector", f"victim.name={folder}"]


def from_ultralytics(folder: Path) -> list[str]:
    model = offline_tasks().DetectionModel("yolo11n.yaml", nc=len(PERSON), verbose=False)
    model.names = PERSON
    torch.save({"model": model}, folder / "own.pt")
    return ["victim=ultralytics", f"victim.checkpoint={folder}/own.pt"]


YOLOS_TINY = {"hidden_size": 192, "num_attention_heads": 3, "intermediate_size": 768}
CLASSIFIERS: dict[str, Callable[[Path], list[str]]] = {
    "hf, ViT-B": lambda _: ["victim=hf"],
    "hf, ResNet-50": lambda _: ["victim=hf", "victim.name=microsoft/resnet-50"],
    "torchvision, MobileNetV3": lambda folder: from_torchvision(folder, "torchvision", "mobilenet_v3_large"),
    "classifier, ConvNeXt-T": lambda _: [
        "victim=classifier",
        "victim.factory=benchmarks.adapters:convnext",
        "victim.input_size=224",
    ],
}
DETECTORS: dict[str, Callable[[Path], list[str]]] = {
    "hf_detector, DETR": lambda _: ["victim=detr"],
    "hf_detector, YOLOS-tiny": lambda folder: from_transformers(folder, "Yolos", **YOLOS_TINY),
    "hf_detector, RT-DETR": lambda folder: from_transformers(folder, "RTDetr"),
    "torchvision_detector, SSDlite": lambda folder: from_torchvision(
        folder, "torchvision_detector", "ssdlite320_mobilenet_v3_large", weights_backbone=None
    ),
    "torchvision_detector, Faster R-CNN": lambda folder: from_torchvision(
        folder, "torchvision_detector", "fasterrcnn_mobilenet_v3_large_320_fpn", weights_backbone=None
    ),
    "ultralytics, YOLO11n": from_ultralytics,
}


def timed(overrides: list[str]) -> tuple[float, float]:
    """Return the median seconds of a step and of the bare passes. They alternate, so that a drift hits both alike."""
    steps, bare, ends = [], [], []

    def between_steps(bank: PatchBank, *_: object) -> None:
        started = time.process_time()
        steps.extend(started - end for end in ends[-1:])
        images = torch.randn(bank.settings.batch_size, 3, *bank.victim.image_size, requires_grad=True)
        sum(output.sum() for output in tensors_of(bank.victim.original(images))).backward()
        ends.append(time.process_time())
        bare.append(ends[-1] - started)

    fixed = [f"attack.steps={STEPS}", "victim.min_accuracy=0", "trainer.threads=1"]
    with (
        fresh_job(*overrides, *fixed) as job,
        patch.object(PatchBank, "on_train_batch_start", between_steps),
        patch.object(Validation, "success", return_value=(0, 0)),  # Validating is no part of a step.
    ):
        timed_fit(job)
    return statistics.median(steps[WARM_UP:]), statistics.median(bare[WARM_UP:])


def main(voc: str, *rows: str) -> None:
    torch.set_num_threads(1)
    for name, saved in (CLASSIFIERS | DETECTORS).items():
        if rows and not any(row in name for row in rows):
            continue
        torch.manual_seed(0)
        keys = ["data.skip_unknown_classes=true", "victim.input_size=320"] if name in DETECTORS else []
        with TemporaryDirectory() as folder:
            step, bare = timed([*saved(Path(folder)), "data=voc", f"data.root={voc}", *keys])
        print(f"{name}: {1000 * step:.0f} ms a step, {step / bare:.2f}× the bare passes", flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
