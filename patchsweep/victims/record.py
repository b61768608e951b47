"""What a saved defense records of its victim, so that it can refuse another one and load its own."""

from dataclasses import asdict
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from patchsweep.errors import InputError
from patchsweep.runtime import layout
from patchsweep.runtime.files import read_about, read_json, write_json, write_tensors
from patchsweep.runtime.privacy import is_path, last_part
from patchsweep.victims.base import Victim
from patchsweep.victims.darknet.source import DarknetVictim
from patchsweep.victims.hf_classifier import HfClassifier
from patchsweep.victims.hf_detector import DetrVictim, HfDetector
from patchsweep.victims.onnx_models import OnnxClassifier, OnnxDetector
from patchsweep.victims.preprocessing import Preprocessing
from patchsweep.victims.source import FROM_FOLDERS
from patchsweep.victims.timm_victim import TimmVictim
from patchsweep.victims.torchvision_detectors import TorchvisionDetector
from patchsweep.victims.torchvision_models import TorchvisionClassifier
from patchsweep.victims.ultralytics_yolo import UltralyticsVictim

# The groups of settings that may hold paths.
PRIVATE = ("source", "defense")
# The list is closed, because a file must not be able to name code to run.
KINDS: dict[str, Any] = {
    source.kind: source
    for source in (
        *(TimmVictim, HfClassifier, TorchvisionClassifier, OnnxClassifier),
        *(DarknetVictim, DetrVictim, HfDetector, TorchvisionDetector, UltralyticsVictim, OnnxDetector),
    )
}


def identity_of(victim: Victim) -> dict[str, Any]:
    """Return what identifies a victim. Unlike its fingerprint, none of this changes with timm's version."""
    return {"weights": victim.weights_digest, "preprocessing": asdict(victim.preprocessing)}


def write_with_victim(path: Path, tensors: dict[str, Tensor], about: dict[str, Any], victim: Victim) -> None:
    """Save a defense with its paths cut to their last part. The whole ones go into a hidden file beside it."""
    if path.exists() and not {"defense", "ensemble"} & set(read_about(path)):
        raise InputError(f"{path} exists and is no saved defense, so it is not replaced. Choose another name.")
    about = {"response": victim.response().tolist()} | about | identity_of(victim) | victim.record()
    local = {group: about[group] for group in PRIVATE if about.get(group)}
    public = {g: {k: last_part(v) if is_path(k, v) else v for k, v in keys.items()} for g, keys in local.items()}
    write_tensors(path, tensors, about | public)
    if public != local:
        write_json(path.with_name(layout.victim_note(path.name)), {"weights": victim.weights_digest} | local)


def read_with_victim(path: Path) -> dict[str, Any]:
    """Return what the file says, with the whole paths of the defense's settings if its hidden file has them."""
    about = read_about(path)
    local = _noted(path, about).get("defense", {})
    if local.get("_target_") != about.get("defense", {}).get("_target_") or not local:
        return about
    paths = {key: value for key, value in local.items() if is_path(key, value)}
    return about | {
        "defense": about["defense"] | {k: v for k, v in paths.items() if last_part(v) == about["defense"][k]}
    }


def check_same_victim(about: dict[str, Any], victim: Victim) -> None:
    if about["weights"] != victim.weights_digest:
        raise InputError(
            f"The defense was trained for the weights of {about['victim']}, and this {victim.name} has others. "
            "Use that victim, or fit the defense for this one."
        )
    for key, value in asdict(Preprocessing.of(about["preprocessing"])).items():
        sides = slice(1, None) if key == "input_size" else None
        check_same(f"victim.{key}", *(v[sides] if sides else v for v in (value, getattr(victim.preprocessing, key))))
    response = torch.tensor(about["response"])
    # The margin allows for another device's rounding.
    if (victim.response() - response).abs().max() > 1e-3 * response.abs().max():
        raise InputError(
            f"{victim.name} has the weights that the defense was trained for, but gives other outputs, as after "
            "a change to its forward or its activations. Use the model as it was, or fit the defense again."
        )


def check_same(key: str, trained: Any, wanted: Any) -> None:
    if trained != wanted:
        trained, wanted = (f"[{','.join(map(str, v))}]" if isinstance(v, tuple) else v for v in (trained, wanted))
        raise InputError(f"The defense was trained with {key}={trained}, not {wanted}. Set that, or fit it again.")


def load_victim(path: Path, about: dict[str, Any]) -> Victim:
    """Look for the victim's files where they lay when the defense was saved, and then beside it."""
    if not about["source"]:
        raise InputError(f"{path} was fitted for a model from Python ({about['victim']}). Pass it as model=.")
    source = dict(about["source"])
    local, kind = _noted(path, about).get("source", source), source.pop("kind", "timm")
    for key in ("checkpoint", "cfg"):
        if source.get(key):
            places = [Path(local[key])] * Path(local[key]).is_absolute() + [path.with_name(Path(source[key]).name)]
            if (found := next(filter(Path.exists, places), None)) is None:
                raise InputError(f"{path} needs its victim's {places[-1].name}. Put that beside it, or pass model=.")
            source[key] = found
    if "name" in source:
        beside = path.with_name(Path(source["name"]).name)
        source["name"] = str(beside) if kind in FROM_FOLDERS and beside.is_dir() else local["name"]
    return KINDS[kind].parse(source | {"class_names": None}).load()


def _noted(path: Path, about: dict[str, Any]) -> dict[str, Any]:
    note = path.with_name(layout.victim_note(path.name))
    noted = read_json(note) if note.is_file() else {}
    return noted if noted.get("weights") == about.get("weights") else {}
