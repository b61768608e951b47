"""Running the Python calls that evaluate a model or fit a defense."""

import json
import time
import uuid
import warnings
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import cache, partial
from os import PathLike
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import torch
from torch import nn

from patchsweep.api.configs import Config, as_defense, flattened, job_configs
from patchsweep.api.result import Result
from patchsweep.commands.evaluate import checked
from patchsweep.commands.job import Status
from patchsweep.commands.settings import Settings, check_each
from patchsweep.conf import FOLDER
from patchsweep.data.decode import inspect
from patchsweep.data.given import write_images
from patchsweep.data.listing import photograph_names
from patchsweep.data.splits import Splits
from patchsweep.defenses import saved
from patchsweep.defenses.base import DefendedModel
from patchsweep.errors import InputError, some_of
from patchsweep.runtime import layout
from patchsweep.runtime.devices import float32_arithmetic, use_threads, with_smaller_batches_if_needed
from patchsweep.runtime.files import write_json
from patchsweep.runtime.quiet import quiet_libraries
from patchsweep.runtime.settings import TrainerSettings
from patchsweep.schema import Schema, imported, qualified_name
from patchsweep.victims.factory import ModuleDetector, built_by_factory
from patchsweep.victims.module import ModuleVictim, victim_from
from patchsweep.victims.object_detector import BoxThresholds
from patchsweep.victims.preprocessing import SMALLEST_SIDE, Preprocessing
from patchsweep.victims.record import load_victim

SIZES_COMPARED = 8
SWEPT = ("attack", "defense")


def evaluate(model: Any, images: Any, attack: Any, defense: Any, settings: Mapping[str, Any]) -> Result:
    with _isolated() as scratch:
        configs = _configs(model, images, attack, defense, flattened(settings), scratch)
        plan = _plan(configs, flattened(settings))
        victim = cache(Settings.parse(configs[0]).victim.load)
        jobs = list(check_each(configs, partial(checked, load=victim)))
        _check_one_size(model, settings, jobs[0].splits)
        (root := scratch / "run").mkdir()
        write_json(root / layout.PLAN, plan)
        for number, (job, planned) in enumerate(zip(jobs, plan["jobs"], strict=True)):
            started, folder = time.monotonic(), root / planned["folder"]
            with_smaller_batches_if_needed(partial(job.run, folder))
            status = Status(folder / layout.STATUS, root, plan["id"], number)
            status.write("finished", seconds=round(time.monotonic() - started, 1))
        return Result.read(root, [job.attack.is_universal for job in jobs])


def fit_defense(model: Any, images: Any, defense: Any, settings: Mapping[str, Any]) -> DefendedModel:
    # Nothing is tested here, so the share that a sweep would test on helps to set a threshold.
    split = {"data.test_fraction": 0, "data.validation_fraction": 0.3, "data.labels": False}
    with _isolated() as scratch:
        config, *others = _configs(model, images, None, defense, split | flattened(settings), scratch)
        if others:
            raise InputError("fit_defense fits one defense. Call it once for each.")
        parsed = Settings.parse(config)
        parsed.check_defense_suits_victim()
        victim = parsed.victim.load()
        splits = parsed.data.clean_images(parsed.seed, victim.image_size)
        _check_one_size(model, settings, splits)
        threat = parsed.checked_threat(victim, splits)
        defended = parsed.defense.fit(victim, threat, splits, parsed.runtime())
    for warning in [*victim.warnings, *defended.warnings(threat)]:
        warnings.warn(warning, stacklevel=3)
    return defended


@float32_arithmetic()
def load_defense(path: Path, model: nn.Module | None, defense: Any) -> DefendedModel:
    about = saved.read_saved(path)
    thresholds = BoxThresholds.parse(about["decision"]) if "decision" in about else None
    if "victim" not in about:
        raise InputError(f"{path} is the store's own copy. Give the {layout.DETECTOR} in the folder of a run.")
    preprocessing = Preprocessing.of(about["preprocessing"])
    victim = load_victim(path, about) if model is None else victim_from(model, preprocessing, thresholds)
    own = defense.defense if isinstance(defense, DefendedModel) else as_defense(defense, path.parent)
    return saved.load(path, victim, None if isinstance(own, str) else own)


@contextmanager
def _isolated() -> Iterator[Path]:
    """Yield a folder that is deleted afterwards. The caller's modes, generators and threads stay as they are."""
    threads = torch.get_num_threads()
    built_by_factory.cache_clear()  # A notebook may have redefined the factory.
    modes = (torch.inference_mode(False), torch.enable_grad(), float32_arithmetic(), torch.random.fork_rng(devices=[]))
    with ExitStack() as stack:
        for mode in (*modes, quiet_libraries()):
            stack.enter_context(mode)
        stack.callback(lambda: use_threads(threads) if torch.get_num_threads() != threads else None)
        yield Path(stack.enter_context(TemporaryDirectory(prefix="patchsweep-")))


def _configs(model: Any, images: Any, attack: Any, defense: Any, settings: Config, scratch: Path) -> list[Config]:
    if not isinstance(model, str | nn.Module):
        raise InputError(f"model must be a torch.nn.Module or a name, not {type(model).__name__}.")
    given: Config = {"store": scratch / "store"} | ({} if images is None else {"data": "folder"})
    if isinstance(images, str | PathLike):
        given["data.root"] = images
    if isinstance(model, str):
        is_option = model in {path.stem for path in FOLDER.glob("victim/*.yaml")} and "victim" not in settings
        given["victim" if is_option else "victim.name"] = model
    first, *_ = configs = job_configs(attack, defense, given | settings, scratch)
    trainer = TrainerSettings.parse(first["trainer"])
    trainer.check_hardware()
    if trainer.threads:
        use_threads(trainer.threads)
    data, victim = first["data"], first["victim"]
    if images is not None and not isinstance(images, str | PathLike):
        data = data | write_images(
            images,
            scratch / "images",
            data["max_images"],
            first["seed"],
            task=imported(victim["_target_"]).task.name if data["labels"] else None,
            # A module's outputs have no names of their own, and follow the data set's numbers.
            by_name=not isinstance(model, nn.Module) or "victim.class_names" in settings,
            show=trainer.enable_progress_bar,
        )
    if isinstance(model, nn.Module):
        victim = _module_victim(model, victim, data, settings)
    return [config | {"data": data, "victim": victim} for config in configs]


def _module_victim(model: nn.Module, keys: Config, data: Config, settings: Config) -> Config:
    unused = [key for key in ("victim.name", "victim.checkpoint", "victim.factory") if key in settings]
    if unused or settings.get("victim", "detector") != "detector":
        raise InputError(f"model is a module, so {some_of(unused or ['victim'])} has no use. Leave it out.")
    kind = ModuleDetector if "victim" in settings else ModuleVictim
    own = {"_target_": kind, "module": model, "input_size": keys["input_size"] or _own_size(data)}
    named = {"factory": type(model).__name__} if kind is ModuleDetector else {}
    return {key: value for key, value in keys.items() if key in kind.model_fields} | own | named


def _own_size(data: Config) -> tuple[int, int]:
    if not data["root"] or data["name"] not in ("given", "folder"):
        raise InputError("Set victim.input_size to the size of image that the model takes.")
    root = Path(data["root"]).expanduser()
    names = list(data["classes"]) if "classes" in data else photograph_names(root, labelled=data["labels"])[0]
    return _only_size({inspect(root / name, data["bit_depth"]).size for name in names[:SIZES_COMPARED]})


def _check_one_size(model: Any, settings: Mapping[str, Any], splits: Splits) -> None:
    if isinstance(model, nn.Module) and "victim.input_size" not in flattened(settings):
        _only_size({example.size for example in splits.train + splits.validation + splits.test})


def _only_size(sizes: set[tuple[int, int]]) -> tuple[int, int]:
    if len(sizes) > 1:
        raise InputError(
            f"The images have different sizes ({some_of((f'{h} × {w}' for h, w in sorted(sizes)), 3)}). "
            "Set victim.input_size, to which they are then resized and cropped."
        )
    if min(size := sizes.pop()) < SMALLEST_SIDE:
        raise InputError(
            f"The images have {size[0]} × {size[1]} px, and a patch needs at least {SMALLEST_SIDE} a side."
        )
    return size


def _plan(configs: list[Config], settings: Config) -> Config:
    """Return the sweep.json of these jobs."""
    jobs = json.loads(json.dumps([config | {"data": _recorded(config["data"])} for config in configs], default=_text))
    planned = [
        {"arguments": [], "choices": {}, "settings": job, "folder": str(number) if len(jobs) > 1 else "", "parts": []}
        | {"overrides": {key: _text(value) for key, value in settings.items()} | {g: job[g]["name"] for g in SWEPT}}
        for number, job in enumerate(jobs)
    ]
    swept = [group for group in SWEPT if len({job[group]["name"] for job in jobs}) > 1]
    return {"id": uuid.uuid4().hex, "started": time.time(), "swept": swept, "jobs": planned}


def _recorded(data: Config) -> Config:
    return (
        {key: value for key, value in data.items() if key not in ("classes", "notes", "root")}
        if "classes" in data
        else data
    )


def _text(value: Any) -> str:
    return qualified_name(value) if callable(value) or isinstance(value, Schema) else str(value)
