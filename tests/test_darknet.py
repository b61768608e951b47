"""OpenCV's importer is the oracle."""

import cv2
import numpy as np
import pytest
import torch
from PIL import Image
from torchvision.ops import box_convert

from patchsweep.data.example import load_batch
from patchsweep.data.listing import every_image
from patchsweep.errors import InputError
from patchsweep.victims.darknet.source import COCO, DarknetVictim
from patchsweep.victims.features import FeatureExtractor
from patchsweep.victims.preprocessing import Preprocessing
from tests.detectors import CFG, write_weights


class Description:
    """A .cfg and random weights for it."""

    def __init__(self, height, width):
        self.text = f"[net]\nwidth={width}\nheight={height}\nchannels=3\n"
        self.values, self.random = [], np.random.default_rng(0)

    def add(self, kind, **keys):
        self.text += f"\n[{kind}]\n" + "".join(f"{key}={value}\n" for key, value in keys.items())

    def conv(self, inputs, filters, size, stride=1, activation="leaky"):
        normalised = {} if activation == "linear" else {"batch_normalize": 1}
        self.add("convolutional", **normalised, filters=filters, size=size, stride=stride, pad=1, activation=activation)
        self.values.append(self.random.normal(0, 0.3, filters))
        if normalised:
            self.values += [self.random.uniform(low, low + 0.6, filters) for low in (0.7, -0.3, 0.7)]
        self.values.append(self.random.normal(0, (1.5 / inputs / size**2) ** 0.5, filters * inputs * size**2))

    def write(self, folder, **options):
        (folder / "model.cfg").write_text(self.text)
        write_weights(folder / "model.weights", self.values, **options)
        return folder / "model.cfg", folder / "model.weights"


def yolov2(height, width):
    """All of YOLOv2's 32 layers, with an eighth of the channels."""
    net, channels = Description(height, width), 3
    for stage in ([4], [8], [16, 8, 16], [32, 16, 32], [64, 32, 64, 32, 64], [128, 64, 128, 64, 128, 128, 128]):
        if channels > 3:
            net.add("maxpool", size=2, stride=2)
        for filters in stage:
            net.conv(channels, filters, 1 if filters < channels else 3)
            channels = filters
    net.add("route", layers=-9)
    net.conv(64, 8, 1)
    net.add("reorg", stride=2)
    net.add("route", layers="-1,-4")
    net.conv(160, 128, 3)
    net.conv(128, 2 * 8, 1, activation="linear")
    net.add("region", anchors="0.6, 0.7,  1.9, 2.1", bias_match=1, classes=3, coords=4, num=2, softmax=1, thresh=0)
    return net


def tiny(height, width):
    """v4-tiny's split routes and stretched centres, with v3's shortcut and v3-tiny's pool of stride 1."""
    net, head = Description(height, width), {"anchors": "10,14, 23,27, 37,58", "classes": 3, "num": 3, "thresh": 0}
    net.conv(3, 8, 3, 2)
    net.conv(8, 16, 3, 2, "mish")
    net.add("route", layers=-1, groups=2, group_id=1)
    net.conv(8, 16, 3, activation="swish")
    net.add("shortcut", **{"from": -3}, activation="linear")
    net.add("maxpool", size=2, stride=2)
    net.add("maxpool", size=2, stride=1)
    net.add("maxpool", size=5, stride=1)
    net.conv(16, 16, 1, activation="linear")
    net.add("yolo", mask="1,2", scale_x_y=1.05, **head)
    net.add("route", layers=-3)
    net.add("upsample", stride=2)
    net.add("route", layers="-1, 4")
    net.conv(32, 8, 1, activation="linear")
    net.add("yolo", mask=0, **head)
    return net


def load(cfg, weights, **changes):
    settings = {"class_names": None, "input_size": None, "confidence": 0.4, "nms_iou": 0.4} | changes
    return DarknetVictim(cfg=cfg, checkpoint=weights, **settings).load()


def assert_as_opencv(victim, cfg, weights, images):
    net, (height, width) = cv2.dnn.readNetFromDarknet(str(cfg), str(weights)), victim.image_size
    for image, corners, scores, objectness in zip(images, *victim.outputs(images), strict=True):
        net.setInput(image[None].contiguous().numpy())
        expected = torch.from_numpy(np.concatenate(net.forward(net.getUnconnectedOutLayersNames())))
        relative = box_convert(corners, "xyxy", "cxcywh") / torch.tensor([width, height] * 2)
        torch.testing.assert_close(relative, expected[:, :4], rtol=1e-3, atol=1e-4)
        torch.testing.assert_close(objectness, expected[:, 4], rtol=0, atol=1e-4)
        # OpenCV zeroes the scores that it thresholds or suppresses.
        given = expected[:, 5:] > 0
        assert given.any() and objectness.std() > 0.01
        torch.testing.assert_close(scores[given], expected[:, 5:][given], rtol=0, atol=1e-4)


def scaled(height, width):
    """The head of yolov4-csp and yolov7."""
    net = Description(height, width)
    net.conv(3, 8, 3, 2, "swish")
    net.conv(8, 16, 3, 2, "logistic")
    net.add("yolo", mask="0,1", anchors="10,14, 23,27", classes=3, num=2, thresh=0, scale_x_y=2.0, new_coords=1)
    return net


@pytest.mark.parametrize("size", [(96, 96), (64, 128)])
@pytest.mark.parametrize(
    ("shape", "header"), [(yolov2, (0, 1, 0, 0)), (scaled, (0, 2, 5, 0, 0)), (tiny, (0, 2, 5, 0, 0))]
)
def test_random_networks_give_opencvs_outputs(tmp_path, shape, header, size):
    files = shape(*size).write(tmp_path, header=header)
    assert_as_opencv(load(*files), *files, torch.rand(2, 3, *size, generator=torch.Generator().manual_seed(0)))


def test_the_real_model_gives_opencvs_outputs_and_finds_the_pedestrians(real_data):
    files = [real_data / f"darknet/yolo-fastest-1.1-xl.{suffix}" for suffix in ("cfg", "weights")]
    victim = load(*files)
    images = load_batch(every_image(real_data / "inria", victim.image_size)[:4], victim.preprocessing)
    assert_as_opencv(victim, *files, images)
    assert all(victim.describe(boxes).startswith("person") for boxes in victim.predict(images))
    assert FeatureExtractor(victim, None).layer == "layers.2"


def test_cocos_names_are_in_darknets_order(real_data):
    theirs = (real_data / "darknet/coco.names").read_text().splitlines()
    respelt = [index for index, (ours, name) in enumerate(zip(COCO, theirs, strict=True)) if ours != name]
    assert respelt == [3, 4, 57, 58, 60, 62]


@pytest.mark.parametrize(("shape", "cells", "field"), [(yolov2, 48, 4), (tiny, 24, 7)])
def test_the_feature_map_is_the_second_spatial_layers(tmp_path, shape, cells, field):
    extractor = FeatureExtractor(load(*shape(96, 96).write(tmp_path)), None)
    one_cell = torch.zeros(cells, cells, dtype=torch.bool)
    one_cell[9, 9] = True
    assert (extractor.layer, extractor.size, int(extractor.receptive_field(one_cell).sum())) == (
        "layers.1",
        (cells, cells),
        field**2,
    )


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "cp1252"])
def test_a_cfg_reads_the_same_however_it_was_saved(colour_files, tmp_path, encoding):
    typed = "# modèle\n; second\n" + CFG.replace("pad=1", "pad=1\ndilation=1").replace("leaky", "Leaky").replace(
        "=", " =\t"
    ).replace("classes =\t2", "  classes = 2 # red, blue")
    (tmp_path / "typed.cfg").write_bytes(typed.replace("\n", " \r\n").rstrip().encode(encoding))
    ours, plain = (
        load(cfg, colour_files / "colour.weights") for cfg in (tmp_path / "typed.cfg", colour_files / "colour.cfg")
    )
    assert ours.fingerprint == plain.fingerprint


@pytest.mark.parametrize(
    ("old", "new"), [("32,44", "32,45"), ("leaky", "relu"), ("classes=2", "classes=2\nscale_x_y=1.1")]
)
def test_an_edit_to_the_cfg_changes_the_stores_key(colour_files, tmp_path, old, new):
    (tmp_path / "new.cfg").write_text(CFG.replace(old, new))
    ours, plain = (
        load(cfg, colour_files / "colour.weights") for cfg in (tmp_path / "new.cfg", colour_files / "colour.cfg")
    )
    assert ours.fingerprint != plain.fingerprint


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("[maxpool]", "[sam]", r"line 11, \[sam\]: this layer is not supported"),
        ("leaky", "hardmish", "line 9.*activation=hardmish is not supported"),
        ("pad=1", "dilation=2", "line 8.*dilation=2 is not supported"),
        ("classes=2", "classes=2\nnew_coords=1", "new_coords=1 needs .* activation=logistic"),
        ("classes=2", "classes=3", "need filters=8 before it, not 7"),
        ("filters=3", "filters=4", "does not match .* bytes"),
        ("filters=3", "filters=60000", "does not match"),
        ("filters=3", "filters=three", "line 6.*whole numbers"),
        ("filters=3", "filters=3\nfilters=5", "set to both 3 and 5"),
        ("[maxpool]\nsize=2\nstride=2", "[route]\nlayers=-4", "must name earlier layers"),
        ("[maxpool]\nsize=2\nstride=2", "[reorg]\nstride=2", "its inputs do not fit"),
        ("anchors=32,44", "anchors=32", "pairs of anchors"),
        ("[yolo]\nanchors=32,44\nclasses=2", "", r"no \[yolo\] or \[region\]"),
        ("[net]", "<html>", "line 1: '<html>' is no"),
    ],
)
def test_a_bad_cfg_is_named_with_its_line(colour_files, tmp_path, old, new, message):
    (tmp_path / "bad.cfg").write_text(CFG.replace(old, new))
    with pytest.raises(InputError, match=message):
        load(tmp_path / "bad.cfg", colour_files / "colour.weights")


@pytest.mark.parametrize("change", [lambda b: b[:-4], lambda b: b + bytes(4), lambda b: b"", lambda b: b"<html>" * 99])
def test_weights_of_another_length_are_refused(colour_files, tmp_path, change):
    (tmp_path / "bad.weights").write_bytes(change((colour_files / "colour.weights").read_bytes()))
    with pytest.raises(InputError, match="does not match"):
        load(colour_files / "colour.cfg", tmp_path / "bad.weights")


def test_weights_of_the_right_length_in_another_order_are_refused(tmp_path):
    net = tiny(64, 64)
    net.values.reverse()
    with pytest.raises(InputError, match="negative variance"):
        load(*net.write(tmp_path))


@pytest.mark.parametrize(("size", "inside"), [((200, 100), [0, 8, 64, 40]), ((30, 90), [24, 0, 40, 48])])
def test_a_letterbox_keeps_the_whole_picture_and_maps_back(size, inside):
    preprocessing = Preprocessing.letterbox((48, 64))
    pixels = preprocessing(Image.new("RGB", size, "white"))
    assert list(Image.fromarray(pixels[0] == 255).getbbox()) == inside and set(np.unique(pixels)) == {128, 255}
    assert preprocessing.in_photograph(torch.tensor([inside]).float(), *size[::-1]).tolist() == [[0, 0, *size]]


@pytest.mark.parametrize("filters", [4, 12])
def test_a_shortcut_between_unequal_channel_counts_gives_opencvs_outputs(tmp_path, filters):
    net = Description(32, 32)
    net.conv(3, 8, 3, 2)
    net.conv(8, filters, 3)
    net.add("shortcut", **{"from": -2}, activation="leaky")
    net.conv(filters, 8, 1, activation="linear")
    net.add("yolo", mask=0, anchors="10,14", classes=3, num=1, thresh=0)
    files = net.write(tmp_path)
    assert_as_opencv(load(*files), *files, torch.rand(2, 3, 32, 32, generator=torch.Generator().manual_seed(0)))


@pytest.mark.parametrize(
    ("line", "letterbox", "has_bars"),
    [
        ("", None, True),
        ("letter_box=0\n", None, False),
        ("letter_box=1\n", False, False),
        ("letter_box=0\n", True, True),
    ],
)
def test_images_are_letterboxed_unless_the_cfg_or_the_user_says_otherwise(tmp_path, line, letterbox, has_bars):
    net = tiny(64, 64)
    net.text = net.text.replace("[net]\n", f"[net]\n{line}")
    preprocessing = load(*net.write(tmp_path), letterbox=letterbox).preprocessing
    assert (preprocessing(Image.new("RGB", (200, 100))) == 128).any() == has_bars
    box = preprocessing.in_photograph(torch.tensor([[16.0, 24, 48, 40]]), 100, 200)
    assert box.tolist() == [[50, 25, 150, 75] if has_bars else [50, 37.5, 150, 62.5]]
