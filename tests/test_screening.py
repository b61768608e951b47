"""Quicker arithmetic has to give float32's results."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

from patchsweep.runtime.devices import float32_arithmetic
from patchsweep.victims import screening
from patchsweep.victims.frozen_conv import FrozenConv


@given(st.integers(1, 5), st.integers(7, 18), st.integers(7, 18), st.booleans())
def test_winograds_convolution_and_its_gradient_are_pytorchs(count, height, width, has_bias):
    torch.manual_seed(height)
    conv, images = (
        nn.Conv2d(64, 72, 3, padding=1, bias=has_bias),
        torch.randn(count, 64, height, width, requires_grad=True),
    )
    if not (frozen := FrozenConv(conv)).suits_winograd:
        pytest.skip("It is used on x86 alone")
    with float32_arithmetic(tuned=True):
        outputs = [layer(images) for layer in (frozen, conv)]
        gradients = [torch.autograd.grad(output.sin().sum(), images)[0] for output in outputs]
    assert {name for name, _ in frozen._packed} == {"forward winograd", "backward winograd"}
    for ours, expected in (outputs, gradients):
        torch.testing.assert_close(ours, expected, atol=2e-4, rtol=0)


def test_bfloat16_alone_errs_and_the_screen_does_not(job, monkeypatch):
    monkeypatch.setattr(screening, "has_bfloat16", lambda _: True)
    monkeypatch.setattr(screening, "MOST_REPEATED", 1)
    victim, random = job().victim, torch.Generator().manual_seed(0)
    images = nn.functional.interpolate(torch.rand(640, 3, 4, 4, generator=random), 48, mode="bilinear")
    # The second half lies close to the boundary between two classes.
    first, second = images[0], images[victim.predict(images) != victim.predict(images[:1])][0]
    path = torch.lerp(first, second, torch.linspace(0, 1, 200).view(-1, 1, 1, 1))
    last = int((victim.predict(path) != victim.predict(path[:1])).int().argmax())
    images[320:] = torch.lerp(path[last - 1], path[last], torch.linspace(0, 1, 320).view(-1, 1, 1, 1))
    screen, exact = screening.Screen(victim), victim.predict(images)
    screen.has_winograd = False
    assert (screen._quick_outputs(images).argmax(dim=1) != exact).any()
    assert torch.equal(torch.cat([screen.predict(batch) for batch in images.split(16)]), exact)
    assert 0 < screen.close < screen.seen


@pytest.mark.parametrize("value", [torch.nan, torch.inf])
def test_an_output_that_overflows_is_computed_again(job, monkeypatch, value):
    victim = job().victim
    screen, images = screening.Screen(victim), torch.cat([victim.probe(), victim.probe() / 4])
    screen.seen = 17
    wrong = victim.outputs(images).scatter(1, victim.outputs(images).argmin(dim=1, keepdim=True), value)
    monkeypatch.setattr(screen, "_quick_outputs", lambda _: wrong)
    assert torch.equal(screen.predict(images), victim.predict(images))
