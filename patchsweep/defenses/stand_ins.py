"""The parts of stand-ins that suit more than one defense, or any."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from patchsweep.attacks.stand_in import StandIn
from patchsweep.errors import InputError
from patchsweep.runtime.devices import float32_arithmetic
from patchsweep.victims.base import Victim

# Each scale gives a penalty of 1. A defense that changes a patch's values this much on average has found it.
CHANGE_SCALE = 0.05
# About the spread of grey, and the fine detail that JPEG loses, of a photograph's busy parts.
SPREAD_SCALE, DETAIL_SCALE, WINDOW = 0.05, 0.05, 9
# A muted patch stays this close to mid-grey, and the scale is that of its mean excess.
MUTED, EXCESS_SCALE = 0.3, 0.01
# OpenCV's weights of red, green and blue in a grey level.
LUMA = (0.299, 0.587, 0.114)


def patched_pixels(attacked: Tensor, clean: Tensor) -> Tensor:
    """Return an (N, 1, H, W) map that is 1 under the patches."""
    return (attacked.detach() != clean).any(dim=1, keepdim=True).float()


def mean_over(values: Tensor, weights: Tensor) -> Tensor:
    return (values * weights).sum(dim=(1, 2, 3)) / weights.expand_as(values).sum(dim=(1, 2, 3)).clamp(min=1)


def change_penalty(purify: Callable[[Tensor], Tensor], attacked: Tensor, clean: Tensor) -> Tensor:
    """Measure how far the defense moves the patch. Lowering that leads to a patch that it leaves alone."""
    with torch.no_grad(), float32_arithmetic():
        purified = purify(attacked.detach().clone())
    return mean_over((attacked - purified).abs(), patched_pixels(attacked, clean)) / CHANGE_SCALE


def grey_spread(attacked: Tensor, clean: Tensor, window: int) -> Tensor:
    """Return the patches' mean standard deviation of grey within a window. The entropy there is about its logarithm."""
    inside = patched_pixels(attacked, clean)
    # A soft edge takes its grey from the image.
    inside = -functional.max_pool2d(-inside, 3, 1, 1)
    grey = sum(weight * plane for weight, plane in zip(LUMA, attacked.split(1, dim=1), strict=True)) - 0.5
    moments = torch.cat([inside, inside * grey, inside * grey**2], dim=1)
    for shape in ((window, 1), (1, window)):
        moments = functional.avg_pool2d(moments, shape, 1, (shape[0] // 2, shape[1] // 2))
    mean, square = (moments[:, 1:] / moments[:, :1].clamp(min=1e-6)).split(1, dim=1)
    return mean_over(((square - mean**2).clamp(min=0) + 1e-6).sqrt(), inside)


def constant_grey(victim: Victim, levels: int) -> StandIn:
    """Keep a patch within so many grey levels, which leaves it free to use colour."""

    def colours(values: Tensor) -> Tensor:
        """Take red, grey and blue from values in [0, 1], and solve for green, which then stays in [0, 1] too."""
        red, grey, blue = values.unbind(1)
        green = (0.5 + (levels - 1) / 255 * (grey - 0.5) - LUMA[0] * red - LUMA[2] * blue) / LUMA[1]
        return torch.stack([red, green, blue], dim=1)

    return StandIn("constant grey", victim, colours=colours)


def smoothness_penalty(attacked: Tensor, clean: Tensor) -> Tensor:
    """Measure the entropy of grey and the fine detail, by which most detectors know a patch."""
    detail = (attacked - functional.avg_pool2d(attacked, 3, 1, 1, count_include_pad=False)).abs()
    detail = mean_over(detail, patched_pixels(attacked, clean)) / DETAIL_SCALE
    return (grey_spread(attacked, clean, WINDOW) / SPREAD_SCALE + detail) / 2


def contrast_penalty(attacked: Tensor, clean: Tensor) -> Tensor:
    return mean_over(((attacked - 0.5).abs() - MUTED).relu(), patched_pixels(attacked, clean)) / EXCESS_SCALE


def through_victim_calls(victim: Victim, predict: Callable[[Tensor], object], images: Tensor) -> Any:
    """Run a defense, and return the outputs for one of the inputs that it gave the victim, drawn at random.

    The gradient follows the defense's own steps to that input, or passes straight through where they have none.
    """
    return victim(torch.stack([_one_input(victim, predict, image) for image in images]))


def victim_inputs(victim: Victim, predict: Callable[[Tensor], object], image: Tensor) -> list[Tensor]:
    """Return the (3, H, W) inputs that the victim gets while a defense predicts one image."""
    seen: list[Tensor] = []
    with victim.register_forward_pre_hook(lambda _, inputs: seen.append(inputs[0])), float32_arithmetic():
        predict(image[None].clone())
    # They are taken apart here, since the victim runs without gradients.
    return [one for batch in seen for one in batch]


def _one_input(victim: Victim, predict: Callable[[Tensor], object], image: Tensor) -> Tensor:
    try:
        seen = victim_inputs(victim, predict, image)
    except RuntimeError, TypeError:  # NumPy and Pillow refuse a tensor that has a gradient.
        seen = victim_inputs(victim, predict, image.detach())
    if not (inputs := [one for one in seen if one.shape == image.shape]):
        raise InputError(
            "The defense gives the victim no image of the full size, so an attack cannot follow it. Give its model a "
            "`differentiable` method, or set aware=false."
        )
    chosen = inputs[int(torch.randint(len(inputs), ()))]
    # Rounding leaves a gradient that exists and is zero.
    if (
        chosen.grad_fn
        and torch.autograd.grad(chosen, image, torch.randn_like(chosen), retain_graph=True, materialize_grads=True)[
            0
        ].any()
    ):
        return chosen
    return image + (chosen - image).detach()
