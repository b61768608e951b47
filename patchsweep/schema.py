"""Building blocks of the typed settings. Defaults live in conf/; types and limits live with each component."""

import pkgutil
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any, Self, TypeVar

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    PlainSerializer,
    ValidationError,
    model_validator,
)
from pydantic_core import PydanticCustomError

from patchsweep.conf import defaults_of
from patchsweep.errors import InputError, first_line, suggestion

# The aliases below stay plain ones, because pydantic reads a field's default and limits through those alone.
T = TypeVar("T")


class Schema(BaseModel):
    """Immutable settings that refuse unknown keys."""

    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False, coerce_numbers_to_str=True)

    @classmethod
    def parse(cls, config: dict[str, Any]) -> Self:
        try:
            return cls.model_validate(config)
        except ValidationError as error:
            raise InputError(_explain(error, config)) from error


class Option(Schema):
    """An attack or a defense. Keys that are left out have the values of its file in conf/, or of its base class's."""

    name: str

    @model_validator(mode="before")
    @classmethod
    def _fill_defaults(cls, given: Any) -> Any:
        if not isinstance(given, dict):
            return given
        defaults: dict[str, Any] = next(filter(None, map(defaults_of, map(qualified_name, cls.__mro__))), {})
        own = {key: value for key, value in defaults.items() if key in cls.model_fields}
        own = {key: value for key, value in own.items() if cls.model_fields[key].is_required()}
        if not defaults_of(qualified_name(cls)) and cls.model_fields["name"].is_required():
            own["name"] = cls.__name__
        nested = {k: own[k] | v for k, v in given.items() if isinstance(v, dict) and isinstance(own.get(k), dict)}
        return own | given | nested


def qualified_name(value: Any) -> str:
    named = value if hasattr(value, "__qualname__") else type(value)
    return f"{named.__module__}.{named.__qualname__}"


def imported(name: Any) -> Any:
    """Return what `module:name` refers to. Any other value passes as it is."""
    try:
        return pkgutil.resolve_name(name) if isinstance(name, str) else name
    except (ImportError, AttributeError, ValueError) as error:
        raise InputError(
            f"{name} cannot be imported ({first_line(error)}). Give module:name, with its folder on PYTHONPATH."
        ) from error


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
    advice = f" To sweep on the command line, leave out the brackets: -m {key}=1,2." if is_list_for_number else ""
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
    built = (target := imported(settings.pop("_target_"))).model_validate(settings)
    if isinstance(target, BaseModel) and target.__pydantic_private__:  # A user's object keeps its private attributes.
        built.__pydantic_private__.update(target.__pydantic_private__)
    return built


# A sweep hands over `key=1,2` one bare value at a time, so a single value stands for a list of one.
Many = Annotated[tuple[T, ...], BeforeValidator(_as_sequence)]
# A config group whose `_target_` names the Schema subclass that the other keys fill.
Component = Annotated[T, BeforeValidator(_build_component)]
# A Python callable, or on the command line its `module:name`.
Function = Annotated[Callable[..., Any], BeforeValidator(imported), PlainSerializer(qualified_name, when_used="json")]
UserPath = Annotated[Path, BeforeValidator(_not_empty), AfterValidator(Path.expanduser)]
