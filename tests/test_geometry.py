import math

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from scipy import ndimage, stats

from patchsweep.errors import InputError
from patchsweep.transforms.patch import Patch, outline, to_bytes
from patchsweep.transforms.placement import Placements, place
from patchsweep.transforms.ranges import Support
from patchsweep.transforms.render import render

shapes = st.sampled_from(["circle", "square"])
image_sizes = st.sampled_from([(96, 96), (64, 120), (120, 64)])


def at(x, y, angle, scale):
    return Placements(*(torch.tensor([float(value)]) for value in (x, y, angle, scale)))


def random(*shape, seed=0):
    return torch.rand(shape, generator=torch.Generator().manual_seed(seed))


def opaque(colour):
    return torch.cat([colour, torch.ones_like(colour[:1])])[None]


@pytest.mark.parametrize("quarter_turns", range(4))
@pytest.mark.parametrize("size", [(32, 50), (50, 32)])
def test_whole_pixel_placement_is_a_paste_turned_counter_clockwise(quarter_turns, size):
    images, colour = random(1, 3, *size), random(3, 8, 8, seed=1)
    expected = images.clone()
    expected[0, :, 6:14, 16:24] = torch.from_numpy(np.rot90(colour.numpy(), quarter_turns, axes=(1, 2)).copy())
    patched = render(images, opaque(colour), at(20, 10, 90 * quarter_turns, 8 / 32))
    torch.testing.assert_close(patched, expected, atol=1e-5, rtol=0)


@given(st.floats(-180, 180))
def test_rotation_matches_scipy(angle):
    colour = random(3, 40, 40)
    patched = render(torch.zeros(1, 3, 80, 80), opaque(colour), at(40, 40, angle, 0.5))
    expected = ndimage.rotate(colour.numpy(), angle, axes=(1, 2), reshape=False, order=1)
    np.testing.assert_allclose(patched[0, :, 28:52, 28:52], expected[:, 8:32, 8:32], atol=1e-4)


@pytest.mark.parametrize("side", [16, 12, 96])
def test_resizing_matches_pillows_antialiased_bilinear(side):
    colour = random(3, 48, 48)
    patched = render(torch.zeros(1, 3, 128, 128), opaque(colour), at(64, 64, 0, side / 128))
    expected = np.asarray(Image.fromarray(colour[0].numpy()).resize((side, side), Image.Resampling.BILINEAR))
    start = 64 - side // 2
    np.testing.assert_allclose(patched[0, 0, start : start + side, start : start + side], expected, atol=0.01)


@given(shapes, image_sizes, st.floats(-180, 180), st.floats(0.1, 0.7), st.sampled_from([24, 72]), st.integers(0, 99))
def test_covered_area_matches_the_scale_even_in_the_corners(shape, size, angle, scale, resolution, seed):
    draws = random(4, 4, seed=seed)
    draws[:2, 2:] = torch.tensor([[0.0, 1.0], [1.0, 0.0]])
    placements = place(draws, Support((angle, angle), (scale, scale)), shape, size)
    white = torch.cat([torch.ones(3, resolution, resolution), outline(shape, resolution)])[None]
    areas = render(torch.zeros(4, 3, *size), white, placements)[:, 0].sum(dim=(1, 2))
    expected = (scale * min(size)) ** 2 * (math.pi / 4 if shape == "circle" else 1)
    np.testing.assert_allclose(areas, expected, rtol=0.03)


def test_hidden_colour_does_not_bleed_and_other_pixels_keep_their_value():
    images = random(1, 3, 64, 64)
    disc = outline("circle", 30).round()
    pictures = [
        render(images, torch.cat([0.5 * disc + hidden * (1 - disc.expand(3, -1, -1)), disc])[None], at(20, 30, 33, 0.3))
        for hidden in (0, 1)
    ]
    assert torch.equal(*pictures)
    assert torch.equal(pictures[0][..., 33:], images[..., 33:])


def test_opacity_blends_linearly():
    images, patch = random(1, 3, 32, 32), random(1, 4, 32, 32, seed=1)
    expected = patch[:, 3:] * patch[:, :3] + (1 - patch[:, 3:]) * images
    torch.testing.assert_close(render(images, patch, at(16, 16, 0, 1)), expected, atol=1e-5, rtol=0)


def test_a_picture_does_not_depend_on_its_batch():
    images, patch = random(6, 3, 40, 60), random(1, 4, 20, 20)
    placements = place(random(6, 4), Support((-180, 180), (0.05, 0.7)), "square", (40, 60))
    alone = [render(images[[i]], patch, Placements(*(field[[i]] for field in placements))) for i in range(6)]
    torch.testing.assert_close(render(images, patch, placements), torch.cat(alone), atol=1e-6, rtol=0)


def test_gradient_matches_finite_differences():
    images, patch = random(1, 3, 12, 12).double(), random(1, 4, 6, 6).double().requires_grad_()
    placements = Placements(*(field.double() for field in at(5.3, 6.1, 25, 0.4)))
    assert torch.autograd.gradcheck(lambda patch: render(images, patch, placements), patch)


def test_draws_fill_the_ranges_uniformly():
    placed = place(random(4000, 4), Support((-30, 30), (0.2, 0.2)), "circle", (100, 200))
    for values, low, high in [(placed.angle, -30, 30), (placed.x, 10, 190), (placed.y, 10, 90)]:
        assert stats.kstest(values, stats.uniform(low, high - low).cdf).pvalue > 0.01


@given(st.floats(-360, 360), st.floats(0, 120))
def test_the_largest_square_allowed_is_the_largest_that_fits(low, width):
    angles = np.radians(np.linspace(low, low + width, 2000))
    limit = 1 / (abs(np.cos(angles)) + abs(np.sin(angles))).max()
    Support((low, low + width), (0.1, limit - 1e-3)).check_fit("square", "key")
    with pytest.raises(InputError, match="does not fit"):
        Support((low, low + width), (0.1, limit + 1e-3)).check_fit("square", "key")


def test_a_patch_file_describes_itself(tmp_path):
    patch = Patch(to_bytes(random(4, 9, 9)), "circle", {"target": 3, "target_name": "crème"})
    patch.save(tmp_path / "patch.png")
    loaded = Patch.load(tmp_path / "patch.png")
    assert torch.equal(loaded.pixels, patch.pixels)
    assert (loaded.shape, loaded.about) == (patch.shape, patch.about)
