"""Reaching a victim's layers by the names that they have in the model that the user gave."""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from itertools import islice
from typing import Any

import torch
from torch import Tensor, nn

from patchsweep.errors import InputError, some_of, suggestion
from patchsweep.tasks.base import Predictions
from patchsweep.victims.base import Victim
from patchsweep.victims.prepare import tensors_of

# Maps a layer's position among the spliced ones, and its output, to the output that takes its place.
Edit = Callable[[int, Tensor], Tensor]


class _Reached(Exception):
    """Ends a forward pass whose later layers are not needed."""


@contextmanager
def channel_sums_of(
    modules: list[nn.Module], *, stop: bool = False, absolute: bool = False
) -> Iterator[dict[nn.Module, Tensor]]:
    """Collect the channel sum of each module's first (N, C, H, W) output."""
    collected: dict[nn.Module, Tensor] = {}

    def collect(module: nn.Module, _inputs: object, output: object) -> None:
        if module not in collected and isinstance(output, Tensor) and output.ndim == 4:
            collected[module] = (output.abs() if absolute else output).sum(dim=1)
            if stop:
                raise _Reached

    with ExitStack() as hooks, suppress(_Reached):
        for module in modules:
            hooks.enter_context(module.register_forward_hook(collect))
        yield collected


def find_layers(victim: Victim, layers: Sequence[str], key: str) -> tuple[list[nn.Module], list[nn.Module | None]]:
    """Find the named layers in the prepared model, by their outputs, since preparing merges and reorders them."""
    named = dict(victim.original.named_modules())
    wanted, offered = (_channel_sums(victim, unprepared=unprepared) for unprepared in (True, False))
    for layer in layers:
        if layer not in named:
            hint = suggestion(layer, named) or f" Its first layers are {early_layers(victim)}."
            raise InputError(f"{key}={layer} is not a layer of {victim.name}.{hint}")
        if named[layer] not in wanted:
            raise InputError(f"{key}={layer} gives no (N, C, H, W) feature map. Try {early_layers(victim)}.")
    modules = [named[layer] for layer in layers]
    return modules, [next((m for m, sums in offered.items() if _agree(sums, wanted[own])), None) for own in modules]


def first_coarse_convolution(victim: Victim) -> str | None:
    """Return the first convolution with a stride of four or more in all. In a transformer it embeds the tokens."""
    layers = victim.original.named_modules()
    names: dict[nn.Module, str] = {module: name for name, module in layers if isinstance(module, nn.Conv2d)}
    with channel_sums_of(list(names)) as maps:
        victim.outputs(victim.probe(), unprepared=True)
    most = math.ceil(victim.image_size[0] / 4)
    return next((names[module] for module, one in maps.items() if 1 < one.shape[1] <= most), None)


def early_layers(victim: Victim) -> str:
    spatial = (name for name, module in victim.original.named_modules() if isinstance(module, nn.Conv2d | nn.MaxPool2d))
    return some_of(islice(spatial, 3)) or "one with an (N, C, H, W) output"


class FeatureEditor:
    """Forward passes in which the outputs of `layers` are edited. The victim is as it was after each."""

    def __init__(self, victim: Victim, layers: Sequence[str], key: str) -> None:
        named, twins = find_layers(victim, layers, key)
        self.victim, self._modules, self._unprepared = victim, named, True
        if all(twin is not None for twin in twins):
            # A layer with an equal output may still feed other layers than the named one does.
            expected = self._outputs(victim.probe(), _striped)
            self._modules, self._unprepared = [twin for twin in twins if twin is not None], False
            if not all(
                map(_agree, tensors_of(self._outputs(victim.probe(), _striped)), tensors_of(expected), strict=True)
            ):
                self._modules, self._unprepared = named, True

    def predict(self, images: Tensor, edit: Edit) -> Predictions:
        return self.victim.decode(self._outputs(images, edit))

    def _outputs(self, images: Tensor, edit: Edit) -> Any:
        return self.outputs(images, edit, self.victim.outputs)

    def outputs(self, images: Tensor, edit: Edit, forward: Callable[..., Any]) -> Any:
        """Run `forward` with the edits. It is the victim, or its `outputs` where no gradient is needed."""
        waiting = set(range(len(self._modules)))

        def replace_first(position: int, _module: nn.Module, _inputs: object, output: Tensor) -> Tensor:
            if position not in waiting:
                return output
            waiting.remove(position)
            return edit(position, output)

        with ExitStack() as hooks:
            for position, module in enumerate(self._modules):
                hooks.enter_context(module.register_forward_hook(partial(replace_first, position)))
            return forward(images, unprepared=self._unprepared)


def _striped(position: int, output: Tensor) -> Tensor:
    rows = torch.arange(output.shape[2], device=output.device)[:, None]
    return output * torch.where((rows + position) % 2 == 0, 0.8, 1.0)


def _agree(ours: Tensor, theirs: Tensor) -> bool:
    return ours.shape == theirs.shape and bool((ours - theirs).abs().max() <= 1e-4 * theirs.abs().max())


def _channel_sums(victim: Victim, *, unprepared: bool) -> dict[nn.Module, Tensor]:
    with channel_sums_of(list((victim.original if unprepared else victim.model).modules())) as collected:
        victim.outputs(victim.probe(), unprepared=unprepared)
    return collected
