"""Reading a user's own weights into a timm architecture."""

from pathlib import Path

import timm
from timm.models import load_state_dict, split_model_name_tag
from torch import Tensor, nn

from patchsweep.errors import InputError, some_of


def model_from_checkpoint(name: str, path: Path, made_from: str | None = None) -> nn.Module:
    """The architecture `name` with every weight from `path`, and as many classes as the file's head has."""
    if made_from and split_model_name_tag(made_from)[0] != split_model_name_tag(name)[0]:
        raise InputError(f"victim.checkpoint={path} does not match {name}. Add victim.name={made_from}.")
    weights = _read(path)
    model = timm.create_model(name)
    weights = _without_wrapper(weights, next(iter(model.state_dict())))
    heads = model.pretrained_cfg["classifier"]  # type: ignore[index]
    head = weights.get(f"{heads if isinstance(heads, str) else heads[0]}.weight")
    if head is not None and len(head) != model.num_classes:
        model = timm.create_model(name, num_classes=len(head))

    needed = {key: value.shape for key, value in model.state_dict().items()}
    given = {key: value.shape for key, value in weights.items()}
    wrong = [key for key in needed | given if needed.get(key) != given.get(key) and "num_batches_tracked" not in key]
    if wrong:
        raise InputError(
            f"victim.checkpoint={path} does not match {name}: {some_of(wrong, 3)} are missing, extra or of another "
            "shape. Set victim.name to the architecture that it was trained with."
        )
    model.load_state_dict(weights, strict=False)
    return model


def _read(path: Path) -> dict[str, Tensor]:
    if not path.is_file():
        raise InputError(f"victim.checkpoint={path} is not a file. Give the path of a state dict or safetensors file.")
    try:
        content = load_state_dict(str(path), use_ema=False, weights_only=True)
    except Exception as error:  # A damaged or foreign file fails in ways that differ by format.
        raise InputError(
            f"victim.checkpoint={path} is damaged, or holds more than tensors and plain values. "
            "Save it with torch.save(model.state_dict(), path) or as safetensors."
        ) from error
    content = content.get("model_state_dict", content)
    return {key: value for key, value in content.items() if isinstance(value, Tensor)}


def _without_wrapper(weights: dict[str, Tensor], first_key: str) -> dict[str, Tensor]:
    """Drop the attribute name, such as `model.`, under which a LightningModule held the network."""
    prefixes = [key.removesuffix(first_key) for key in weights if key == first_key or key.endswith(f".{first_key}")]
    shortest = min(prefixes, key=len, default="")
    # Two networks side by side (a teacher and its student, say) are left to be refused, not picked from.
    if not all(prefix.startswith(shortest) for prefix in prefixes):
        return weights
    return {key.removeprefix(shortest): value for key, value in weights.items() if key.startswith(shortest)}
