"""A detector in Darknet's format whose rule is known, and scenes for it."""

import numpy as np
from PIL import Image, ImageDraw

SIDE, CELL = 96, 16
PERSON, CAR = (255, 0, 0), (0, 0, 255)
CFG = f"""[net]
width={SIDE}
height={SIDE}

[convolutional]
filters=3
size=3
pad=1
activation=leaky

[maxpool]
size=2
stride=2

[convolutional]
filters=7
size=8
stride=8
activation=linear

[yolo]
anchors=32,44
classes=2
"""


def write_weights(path, values, header=(0, 2, 0, 0, 0)):
    path.write_bytes(
        np.array(header, "<i4").tobytes() + np.concatenate([np.ravel(v) for v in values]).astype("<f4").tobytes()
    )


def write_colour_detector(folder):
    """It boxes each cell that is mostly red (a person) or blue (a car). Green counts against, and is most salient."""
    colours = np.zeros((3, 3, 3, 3))
    colours[..., 1, 1] = np.diag([1, 4, 1])
    head = np.zeros((7, 3, 8, 8))
    head[4:] = np.array([[20, -7, 20], [30, 0, -30], [-30, 0, 30]])[..., None, None] / 64
    write_weights(folder / "colour.weights", [np.zeros(3), colours, [0, 0, 0, 0, -7, 0, 0], head])
    (folder / "colour.cfg").write_text(CFG)
    (folder / "colour.names").write_text("person\n=car\n")


def write_scene(path, seed, objects):
    """`objects` are (column, row, colour), each filling that cell."""
    path.parent.mkdir(parents=True, exist_ok=True)
    blocks = np.random.default_rng(seed).integers(0, 25, (4, 4, 3), dtype=np.uint8)
    image = Image.fromarray(blocks).resize((SIDE, SIDE), Image.Resampling.BICUBIC)
    for column, row, colour in objects:
        ImageDraw.Draw(image).rectangle(
            [CELL * column - 2, CELL * row - 2, CELL * (column + 1) + 1, CELL * (row + 1) + 1], colour
        )
    image.save(path)


def write_scenes(folder):
    """24 training scenes, and test scenes: four with one person, two with two, one with a car alone, and one empty."""
    for n in range(24):
        write_scene(folder / f"train/{n}.png", n, [(1 + n % 2, 1 + n % 4, PERSON), (4, 1 + n % 3, CAR)][: 1 + n % 2])
    tested = {f"one-{n}": [(1 + n, 2, PERSON)] for n in range(4)}
    tested |= {f"two-{n}": [(1, 1 + n, PERSON), (4, 4, (230, 0, 0))] for n in range(2)}
    for seed, (name, objects) in enumerate((tested | {"car": [(2, 2, CAR)], "empty": []}).items(), 100):
        write_scene(folder / f"test/{name}.png", seed, objects)
