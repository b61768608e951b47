"""From the arguments of a Python call to the settings that the same command would have."""

from collections.abc import Iterable, Mapping, Sequence
from itertools import chain, count, product
from pathlib import Path
from typing import Any

from hydra import compose, initialize_config_module
from hydra.core.global_hydra import GlobalHydra
from hydra.errors import HydraException
from pydantic import BaseModel

from patchsweep.attacks.base import Attack
from patchsweep.cli.messages import explain
from patchsweep.cli.planning import plain
from patchsweep.conf import FOLDER
from patchsweep.defenses.base import DefendedModel, Defense
from patchsweep.defenses.preprocessing import FunctionDefense
from patchsweep.defenses.saved import SavedDefense
from patchsweep.errors import InputError, suggestion

Config = dict[str, Any]
COMMAND_LINE_ONLY = ("task", "experiment", "size", "hydra", "report", "logger", "targets_per_job")


def flattened(settings: Mapping[str, Any], prefix: str = "") -> Config:
    """Return dotted keys and plain values, from dotted or nested ones."""
    flat: Config = {}
    for name, value in settings.items():
        if isinstance(value, Mapping):
            flat |= flattened(value, f"{prefix}{name}.")
        else:
            flat[prefix + name] = _plain(value)
    return flat


def _plain(value: Any) -> Any:
    if isinstance(value, list | tuple | range):
        return [_plain(one) for one in value]
    return value.tolist() if hasattr(value, "tolist") else value


def job_configs(attacks: Any, defenses: Any, settings: Config, scratch: Path) -> list[Config]:
    """Return one job's settings for each pair of an attack and a defense."""
    for key, value in settings.items():
        if key in ("attack", "defense"):
            raise InputError(f"Give {key} as an argument of its own, and not in settings.")
        if key.partition(".")[0] in COMMAND_LINE_ONLY and (key, value) != ("logger", "none"):
            raise InputError(f"{key} is a setting of the command line. From Python, save the result and use that.")
    groups = {key: value for key, value in settings.items() if (FOLDER / key).is_dir()}
    configs = []
    listed = (
        _named(map(_attack, _listed(attacks, "attack"))),
        _named(as_defense(d, scratch) for d in _listed(defenses, "defense")),
    )
    for attack, defense in product(*listed):
        parts = {"attack": attack, "defense": defense}
        names = {group: part for group, part in parts.items() if isinstance(part, str)}
        config = _composed(groups | names | {"logger": "none"})
        for group, part in parts.items():
            if isinstance(part, BaseModel):
                config[group] = {"_target_": part} | _fields(part)
            elif part and len(listed[group == "defense"]) > 1:  # Two options, as saliuitl_fixed, may share a name.
                config[group]["name"] = part
        configs.append(config)
    for key in (key for key in settings if key not in groups):
        _set(configs, key, settings[key])
    return configs


def _listed(given: Any, group: str) -> Sequence[Any]:
    if isinstance(given, list | tuple) and not given:
        raise InputError(f"{group} is an empty list. Give at least one.")
    return given if isinstance(given, list | tuple) else [given]


def _named(parts: Iterable[Any]) -> list[Any]:
    """Number the objects whose name is taken, so that each has rows of its own."""
    parts = list(parts)
    names = [part for part in parts if isinstance(part, str)]
    for position, part in enumerate(parts):
        if isinstance(part, BaseModel):
            options = chain([name := part.name], (f"{name} {number}" for number in count(2)))  # type: ignore[attr-defined]
            names.append(next(option for option in options if option not in names))
            parts[position] = part.model_copy(update={"name": names[-1]})
    return parts


def _attack(given: Any) -> Attack | str | None:
    given = given.parse({}) if isinstance(given, type) and issubclass(given, Attack) else given
    if not isinstance(given, Attack | str | None):
        raise InputError(
            f"attack must be a name or an Attack, not {type(given).__name__}. A loss goes in attack.loss, and a saved "
            "patch in attack.path, with attack='file'."
        )
    return given


def as_defense(given: Any, scratch: Path) -> Defense | str:
    given = given.parse({}) if isinstance(given, type) and issubclass(given, Defense) else given
    if isinstance(given, Defense | str | None):
        return given or "none"
    if isinstance(given, DefendedModel):
        given.save(path := scratch / f"{id(given)}.safetensors")
        return SavedDefense.parse({"name": given.defense.name, "path": path, "own": given.defense})
    if not callable(given) or isinstance(given, type):
        raise InputError(f"defense must be a name, a Defense or a function of images, not {given!r:.60}.")
    named = getattr(given, "func", given)
    return FunctionDefense.parse(
        {"name": getattr(named, "__name__", type(named).__name__).strip("<>"), "function": given}
    )


def _fields(part: BaseModel) -> Config:
    fields = type(part).model_fields
    return {k: _fields(v) if isinstance(v, BaseModel) and not fields[k].exclude else v for k, v in part}


def _composed(groups: Mapping[str, Any]) -> Config:
    # The caller may be a Hydra application itself.
    callers, GlobalHydra.instance().hydra = GlobalHydra.instance().hydra, None
    try:
        with initialize_config_module("patchsweep.conf", version_base="1.3"):
            return plain(compose("config", [f"{group}='{name}'" for group, name in groups.items()]))
    except HydraException as error:
        raise InputError(explain(error)) from error
    finally:
        GlobalHydra.instance().hydra = callers


def _set(configs: Sequence[Config], key: str, value: Any) -> None:
    """Set the key in every job that has it, so that defense.limit can stand beside the defense `none`."""
    *path, last = key.split(".")
    nodes = list(configs)
    for step in path:
        nodes = [node[step] for node in nodes if isinstance(node.get(step), dict)]
    if not any(last in node for node in nodes):
        raise InputError(f"There is no setting {key}.{suggestion(key, {k for c in configs for k in flattened(c)})}")
    for node in nodes:
        if last in node:
            node[last] = value
