"""Making a model quick to attack without changing what it computes."""

import copy
import logging
import re
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor, fx, nn
from torch.fx.experimental.optimization import fuse

from patchsweep.errors import InputError, first_line
from patchsweep.runtime.devices import float32_arithmetic
from patchsweep.victims.frozen_conv import freeze_convolutions

log = logging.getLogger(__name__)
DEVICE_TEXT = re.compile(r"cpu|torch\.\w+Tensor")


def tensors_of(outputs: Tensor | tuple[Tensor, ...]) -> tuple[Tensor, ...]:
    return (outputs,) if isinstance(outputs, Tensor) else outputs


@float32_arithmetic()
def prepare(model: nn.Module, input_size: tuple[int, int, int], check_outputs: Callable[[object], Any]) -> nn.Module:
    """Return a frozen copy with BatchNorm folded away and channels-last weights, if it computes the same."""
    plain = model.eval().requires_grad_(False)
    probe = torch.randn(2, *input_size, generator=torch.Generator().manual_seed(0))
    try:
        outputs = plain(probe)
    except (RuntimeError, AssertionError) as error:
        raise InputError(
            f"The victim cannot take images of {input_size[1]} × {input_size[2]} px ({first_line(error)}). "
            "Check victim.input_size. It gets three channels, and is first run on the CPU."
        ) from error
    expected = check_outputs(outputs)
    if not all(tensor.isfinite().all() for tensor in tensors_of(expected)):
        raise InputError("The victim's outputs are not finite, so its weights are damaged. Check victim.checkpoint.")

    # A model that flattens with view() cannot take channels-last tensors, and each layer fails in its own way.
    with suppress(Exception):
        prepared = freeze_convolutions(_fold_batch_norm(copy.deepcopy(plain))).requires_grad_(False)
        prepared.to(memory_format=torch.channels_last)
        actual = check_outputs(prepared(probe.contiguous(memory_format=torch.channels_last)))
        pairs = zip(tensors_of(actual), tensors_of(expected), strict=True)
        is_same = all((ours - theirs).abs().max() <= 1e-4 * theirs.abs().max() for ours, theirs in pairs)
        if is_same and isinstance(prepared, fx.GraphModule):
            # Tracing drops a custom backward and a no_grad block, by which a model may give attacks its gradient.
            ours, theirs = (gradient_of(lambda x, m=m: check_outputs(m(x)), probe[:1]) for m in (prepared, plain))
            is_same = bool((ours - theirs).norm() <= 0.05 * theirs.norm())
        if is_same:
            return prepared
    log.info("The victim runs unprepared, because the prepared one does not give its outputs or its gradient")
    return plain


def gradient_of(forward: Callable[..., Any], images: Tensor) -> Tensor:
    """Return the gradient of a fixed random mixture of the scores, which is zero only if all of theirs are."""
    with torch.enable_grad(), float32_arithmetic():
        scores = tensors_of(forward((images := images.clone().requires_grad_()).clone()))[-1]
        if not scores.requires_grad:
            return torch.zeros_like(images)
        mixture = torch.randn(scores.shape, generator=torch.Generator().manual_seed(0)).to(scores)
        return torch.autograd.grad((scores * mixture).sum(), images, materialize_grads=True)[0]


def _fold_batch_norm(model: nn.Module) -> nn.Module:
    if not any(type(module) is nn.BatchNorm2d for module in model.modules()):
        return model
    try:
        traced = fx.symbolic_trace(model)
    except Exception as error:  # Tracing fails in many ways on a forward pass that branches on its input.
        log.debug("The victim's BatchNorm layers stay unfolded: %s", first_line(error))
        return model
    arguments: list[object] = []
    fx.node.map_aggregate([(node.args, node.kwargs) for node in traced.graph.nodes], arguments.append)
    if any(map(_names_a_device, arguments)):
        log.info("The victim's BatchNorm layers stay unfolded, since tracing would fix its forward pass to the CPU")
        return model
    return _pool_before_relu(fuse(traced, inplace=True, no_trace=True))


def _names_a_device(argument: object) -> bool:
    """Say whether tracing has turned a value such as `self.mean.device` into a constant, which cannot move."""
    return isinstance(argument, torch.device) or (isinstance(argument, str) and bool(DEVICE_TEXT.fullmatch(argument)))


def _pool_before_relu(model: Any) -> nn.Module:
    """ReLU and max-pooling commute, and after the pool a ReLU has a quarter of the values to visit."""

    def is_a(node: fx.Node, kind: type) -> bool:
        return node.op == "call_module" and type(model.get_submodule(node.target)) is kind

    for relu in [node for node in model.graph.nodes if is_a(node, nn.ReLU) and len(node.users) == 1]:
        [pool], [source] = relu.users, relu.args
        if is_a(pool, nn.MaxPool2d) and len(source.users) == 1:
            pool.replace_all_uses_with(relu)
            pool.args, relu.args = (source,), (pool,)
            pool.append(relu)
    model.recompile()
    return model
