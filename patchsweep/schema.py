"""Building blocks of the typed settings. Defaults live in conf/; types and limits live with each component."""

import pkgutil
from collections.abc import Mapping
from importlib.resources import files
from pathlib import Path
from typing import Annotated, Any, TypeVar

from omegaconf import OmegaConf
from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, ValidationError
from pydantic_core import PydanticCustomError

from patchsweep.errors import InputError, suggestion

T = TypeVar("T")
S = TypeVar("S", bound="Schema")


class Schema(BaseModel):
    """Immutable settings that refuse unknown keys."""

    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False, coerce_numbers_to_str=True)

    @classmethod
    def parse(cls: type[S], config: dict[str, Any]) -> S:
        try:
            return cls.model_validate(config)
        except ValidationError as error:
            raise InputError(_explain(error, config)) from error


def shipped(option: str, changes: Mapping[str, Any] | None = None) -> dict[str, Any]:
    """The keys of a file of conf/ that has no defaults list, for a component that is made outside Hydra."""
    config = OmegaConf.create((files("patchsweep.conf") / f"{option}.yaml").read_text(encoding="utf-8"))
    merged: Any = OmegaConf.to_container(OmegaConf.merge(config, changes or {}))
    merged.pop("_target_", None)
    return merged


def _explain(error: ValidationError, config: dict[str, Any]) -> str:
    problem = error.errors()[0]
    # Pydantic's location also holds list positions and the names of a union's members.
    path, node = [], config
    for part in problem["loc"]:
        if isinstance(node, dict):
            path.append(str(part))
            parent, node = node, node.get(str(part), ())
    key = ".".join(path)
    if problem["type"] == "value_error":
        return str(problem["ctx"]["error"])
    if problem["type"] == "extra_forbidden":
        return f"There is no setting {key}.{suggestion(path[-1], set(parent) - {path[-1]})} See --help."
    if problem["type"] == "missing" or problem["input"] is None:
        return f"{key} is not set. Add {key}=... to the command."
    is_list_for_number = isinstance(problem["input"], list) and problem["type"] in ("int_type", "float_type")
    advice = f" To sweep, leave out the brackets: -m {key}=1,2." if is_list_for_number else ""
    return f"{key}={problem['input']} is not valid: {problem['msg'].replace('Input should', 'it should')}.{advice}"


def _as_sequence(value: Any) -> Any:
    return value if isinstance(value, list | tuple) else [] if value is None else [value]


def _not_empty(path: Any) -> Any:
    """An empty path, as from a shell variable that is not set, would mean the current folder."""
    if path == "":
        raise PydanticCustomError("empty_path", "it should be a path")
    return path


def _build_component(config: Any) -> Any:
    if not isinstance(config, dict):
        return config
    settings = dict(config)
    target = settings.pop("_target_")
    try:
        component = pkgutil.resolve_name(target)
    except (ImportError, AttributeError) as error:
        raise InputError(f"_target_={target} cannot be imported: {error}.") from error
    return component.model_validate(settings)


# A sweep hands over `key=1,2` one bare value at a time, so a single value stands for a list of one.
Many = Annotated[tuple[T, ...], BeforeValidator(_as_sequence)]
# A config group whose `_target_` names the Schema subclass that the other keys fill.
Component = Annotated[T, BeforeValidator(_build_component)]
UserPath = Annotated[Path, BeforeValidator(_not_empty), AfterValidator(Path.expanduser)]
