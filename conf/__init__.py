"""The shipped configs. Every default is written here, once."""

from functools import cache
from pathlib import Path
from typing import Any

from hydra.core.config_store import ConfigStore
from omegaconf import OmegaConf

FOLDER = Path(__file__).parent


def option(path: Path) -> dict[str, Any]:
    """Return the keys of one file, over those of the files that it builds on."""
    own: Any = OmegaConf.to_container(OmegaConf.load(path))
    parents = [option(path.with_stem(n)) for n in own.pop("defaults", []) if isinstance(n, str) and n != "_self_"]
    return OmegaConf.to_container(OmegaConf.merge(*parents, own))  # type: ignore[return-value]


@cache
def defaults_of(target: str) -> dict[str, Any]:
    """Return the keys of the attack or defense whose `_target_` this is, or nothing."""
    paths = (path for group in ("attack", "defense") for path in sorted(FOLDER.glob(f"{group}/*.yaml")))
    return next((option(path) for path in paths if f"_target_: {target}\n" in path.read_text("utf-8")), {})


def _register_small_experiments() -> None:
    """Give Hydra an option NAME_small for each experiment: that experiment, with its entry of size/small.yaml."""
    for name, changes in option(FOLDER / "size/small.yaml")["experiments"].items():
        options = [{f"override /{key}": value} for key, value in changes.items() if isinstance(value, str)]
        node = {key: value for key, value in changes.items() if isinstance(value, dict) and key != "sweep"}
        node |= {"hydra": {"sweeper": {"params": changes["sweep"]}}} if "sweep" in changes else {}
        node |= {"defaults": [name, "_self_", *options]}  # type: ignore[dict-item]
        ConfigStore.instance().store(f"{name}_small", node, group="experiment", package="_global_")


_register_small_experiments()
