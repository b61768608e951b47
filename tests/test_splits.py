"""Test images are the ones meant, and no copy of one reaches a fit."""

import cv2
import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image, ImageDraw, ImageEnhance, ImageOps
from skimage import data as photographs
from sklearn.datasets import load_digits

from patchsweep.data.decode import read_photo
from patchsweep.data.near_copies import _close_pairs, appearance_of, group_numbers
from patchsweep.data.walk import find_pictures
from patchsweep.errors import InputError
from tests.conftest import write_photo
from tests.test_data import everything, fill, fill_classes, folder, splits

COPIES = {
    "resized": lambda image: image.resize((77, 60)),
    "brightened": lambda image: ImageEnhance.Brightness(image).enhance(1.2),
    "mirrored": ImageOps.mirror,
    "turned": lambda image: image.transpose(Image.Transpose.ROTATE_90),
    "cropped": lambda image: image.crop((10, 8, 150, 120)),
    "letterboxed": lambda image: ImageOps.pad(image, (200, 200), color="grey"),
    "next frame": lambda image: image.transform(image.size, Image.Transform.EXTENT, (2, 1, 160, 128)),
}


def scene(seed):
    blocks = np.random.default_rng(seed).integers(30, 220, (6, 7, 3), dtype=np.uint8)
    return Image.fromarray(blocks).resize((160, 128), Image.Resampling.BICUBIC)


def write_with_copies(root, seeds, kinds=COPIES):
    root.mkdir(parents=True, exist_ok=True)
    for seed in seeds:
        for kind in kinds:
            COPIES[kind](scene(seed)).save(root / f"{seed}-{kind}.jpg", quality=60)


def scenes_of(examples):
    return {int(example.path.name.partition("-")[0]) for example in examples}


@pytest.mark.parametrize("seed", range(3))
def test_near_copies_are_one_photograph_in_the_split(tmp_path, seed):
    write_with_copies(tmp_path, range(20))
    found = folder(tmp_path, seed=seed)
    train, validation, test = map(scenes_of, (found.train, found.validation, found.test))
    assert (len(train), len(validation), len(test), len(train | validation | test)) == (12, 2, 6, 20)
    assert len(found.test) == 42 and scenes_of(found.test[:6]) == test and "42 test images show 6" in found.notes[-1]
    apart = folder(tmp_path, "data.join_near_copies=false", seed=seed)
    assert scenes_of(apart.train) & scenes_of(apart.test)


def test_near_copies_are_one_photograph_in_the_intervals(cli, tmp_path):
    write_with_copies(tmp_path / "copies", range(20))
    records = pd.read_parquet(cli("data.root=copies", "test=as_trained").folder / "records.parquet")
    assert (records.image.nunique(), records.source.nunique()) == (42, 6)


def test_the_frames_of_a_pan_are_one_photograph_and_other_scenes_are_not():
    wide = Image.fromarray(photographs.coffee())
    frames = [wide.crop((left, 50, left + 300, 350)) for left in range(0, 300, 4)]
    others = [Image.fromarray(getattr(photographs, name)()) for name in ("astronaut", "chelsea", "rocket")]
    products = [ImageOps.expand(scene(seed), 150, "white") for seed in range(40)]
    numbers = group_numbers(tuple(map(appearance_of, frames + others + products)))
    assert len(set(numbers[: len(frames)])) == 1 and len(set(numbers)) == 1 + len(others) + len(products)


@pytest.mark.parametrize("turn", Image.Transpose)
def test_a_photograph_is_found_in_every_orientation(turn):
    photos = [Image.fromarray(getattr(photographs, name)()) for name in ("astronaut", "chelsea", "rocket", "coffee")]
    numbers = group_numbers(tuple(map(appearance_of, photos + [photo.transpose(turn) for photo in photos])))
    assert numbers[:4] == numbers[4:] and len(set(numbers)) == 4


@given(st.integers(0, 2**32))
def test_the_search_finds_the_hashes_that_comparing_all_pairs_does(seed):
    random = np.random.default_rng(seed)
    queries = random.integers(2**64, size=30, dtype=np.uint64)
    flips = [sum(1 << int(bit) for bit in random.choice(64, random.integers(16), replace=False)) for _ in queries]
    hashes = random.permutation(queries ^ np.array(flips, np.uint64))
    expected = {(i, j) for i, a in enumerate(queries) for j, b in enumerate(hashes) if int(a ^ b).bit_count() <= 11}
    assert {tuple(pair) for pairs in _close_pairs(queries, hashes, 11) for pair in pairs.T.tolist()} == expected


def test_no_near_copy_of_a_held_out_image_reaches_a_fit(tmp_path):
    write_with_copies(tmp_path / "train", range(12), ["resized"])
    write_with_copies(tmp_path / "test", range(8, 16), ["brightened"])
    given_apart = folder(tmp_path / "train", f"data.test_root={tmp_path}/test", "data.test_fraction=0")
    for found in (folder(tmp_path), given_apart):
        assert scenes_of(found.train + found.validation) == set(range(8)) and len(found.test) == 8


def test_a_saved_patch_is_not_tested_on_copies_of_its_training_images(cli, tmp_path):
    write_with_copies(tmp_path / "old", range(10), ["resized"])
    write_with_copies(tmp_path / "new", range(20, 24), ["brightened"])
    trained = cli(
        "data.root=old", "data.test_root=new", "data.test_fraction=0", "data.validation_fraction=0", "attack.steps=5"
    )
    write_with_copies(tmp_path / "new", range(10), ["mirrored"])
    patch = ["attack=file", f"attack.path={trained.folder}/patch-2.png", "~attack.steps"]
    tested = pd.read_parquet(cli(*patch, "data.test_root=new", folder="again").folder / "records.parquet").image
    assert set(tested) == {f"{seed}-brightened.jpg" for seed in range(20, 24)}


@pytest.mark.parametrize("data", ["folder", "imagenet", "voc", "inria"])
@pytest.mark.parametrize(
    "parts",
    [
        ("train/images", "valid/images", "test/images"),
        ("images/train", "images/val", "images/test"),
        ("train_split", None, "eval"),
        ("Training", None, "Testing"),
        ("set/train2017", None, "set/val2017"),
    ],
)
def test_a_split_that_the_folder_has_is_followed(tmp_path, data, parts):
    written = [set(fill(tmp_path / part, 10, 10 * number)) if part else set() for number, part in enumerate(parts)]
    found = splits(f"data={data}", f"data.root={tmp_path}", "data.labels=false")
    train, validation, test = ({e.path for e in part} for part in (found.train, found.validation, found.test))
    assert test == written[2] and train | validation == written[0] | written[1]
    assert validation == written[1] or not parts[1]


@pytest.mark.parametrize("data", ["folder", "imagenet", "cifar10"])
def test_class_folders_within_a_split_keep_their_labels(tmp_path, data):
    fill_classes(tmp_path / "train/train")
    fill_classes(tmp_path / "test", first=20)
    found = splits(f"data={data}", f"data.root={tmp_path}")
    assert {e.path.parts[-3] for e in found.test} == {"test"} and {e.label for e in found.test} == {859, 954}
    assert splits("data=folder", f"data.test_root={tmp_path}", fitting=False).test == found.test


def test_a_split_within_class_folders_is_followed_and_a_class_named_train_is_none(tmp_path):
    for number, name in enumerate(["banana/train", "banana/test", "toaster/train", "toaster/test"]):
        fill(tmp_path / "a" / name, 4, 4 * number)
    assert {(e.path.parent.name, e.label) for e in folder(tmp_path / "a").test} == {("test", 954), ("test", 859)}
    fill(tmp_path / "b/bullet_train")
    fill(tmp_path / "b/banana", first=10)
    assert {example.label for example in folder(tmp_path / "b").train} == {466, 954}


def test_a_test_part_without_labels_gives_way_to_val(tmp_path):
    fill_classes(tmp_path / "train")
    fill_classes(tmp_path / "val", first=20)
    fill(tmp_path / "test", first=40)
    assert {example.path.parts[-3] for example in splits("data=imagenet", f"data.root={tmp_path}").test} == {"val"}


@pytest.mark.parametrize(
    "pattern",
    [
        "SegmentationClass/{}.png",
        "photos/{}_mask.png",
        "b/{}.png",
        "gt/x{}.jpg",
        "photos/mask_{}.png",
        "photos/{}_L.png",
    ],
)
def test_segmentation_masks_are_no_test_images(tmp_path, pattern):
    for number in range(10):
        write_photo(tmp_path / f"photos/{number}.jpg", number)
        mask = Image.new("L", (120, 100))
        ImageDraw.Draw(mask).ellipse((5 * number, 10, 60 + 5 * number, 80), 255)
        (tmp_path / pattern.format(number)).parent.mkdir(exist_ok=True)
        mask.save(tmp_path / pattern.format(number))
    found = folder(tmp_path, "data.labels=false")
    assert sorted(e.name for e in everything(found)) == [f"photos/{number}.jpg" for number in range(10)]
    assert "masks left out: 10" in found.notes[0]


def test_depth_maps_go_and_dim_grey_photographs_stay(tmp_path):
    for part, name in enumerate(["train", "test"]):
        for number in range(6):
            (tmp_path / name / "depth").mkdir(parents=True, exist_ok=True)
            dim = scene(10 * part + number).convert("L").point(lambda level: level // 8).resize((640, 512))
            dim.save(tmp_path / name / f"{number}.jpg")
            scene(50 + number).convert("L").save(tmp_path / name / f"depth/{number}.png")
    found = folder(tmp_path, "data.labels=false")
    assert {example.path for example in found.test} == set(tmp_path.glob("test/*.jpg")) and len(found.train) == 6


def test_a_split_that_is_made_of_links_is_followed(tmp_path):
    for number, path in enumerate(fill(tmp_path / "all")):
        (part := tmp_path / ("test" if number < 2 else "train")).mkdir(exist_ok=True)
        (part / path.name).symlink_to(path)
    (tmp_path / "train/up").symlink_to(".")
    assert {example.name for example in folder(tmp_path, "data.labels=false").test} == {"0.png", "1.png"}


def test_a_split_with_an_unknown_name_is_not_pooled(tmp_path):
    fill(tmp_path / "train")
    fill(tmp_path / "unseen", 3, first=10)
    with pytest.raises(InputError, match="3 images lie outside it"):
        folder(tmp_path, "data.labels=false")


def test_val_can_be_the_test_folder_of_a_data_set_with_three_parts(tmp_path):
    for number, part in enumerate(["train", "val", "test"]):
        fill_classes(tmp_path / part, 20 * number)
    found = splits("data=imagenet", f"data.root={tmp_path}", f"data.test_root={tmp_path}/val")
    assert [{e.path.parts[-3] for e in part} for part in (found.validation, found.test)] == [{"train"}, {"val"}]


def test_a_folder_that_is_largely_one_photograph_is_refused_until_the_user_says(tmp_path):
    for number, pixels in enumerate(load_digits().images):
        Image.fromarray((pixels * 15).astype(np.uint8)).save(tmp_path / f"{number}.png")
    with pytest.raises(InputError, match="join_near_copies=true"):
        folder(tmp_path)
    assert len(folder(tmp_path, "data.join_near_copies=false").test) == 539


def test_photographs_of_masks_stay(tmp_path):
    fill(tmp_path / "mask")
    fill(tmp_path / "banana", first=10)
    assert len(everything(folder(tmp_path, "data.labels=false"))) == 20


@pytest.mark.parametrize(("name", "shape"), [("a.png", (8, 8)), ("a.png", (8, 8, 3)), ("a.tif", (8, 8, 3))])
def test_twelve_bits_in_a_file_of_sixteen_are_refused_until_the_depth_is_given(tmp_path, name, shape):
    levels = np.random.default_rng(0).integers(0, 256, shape, dtype=np.uint16)
    expected = levels[..., ::-1] if levels.ndim == 3 else levels[..., None]
    cv2.imwrite(tmp_path / name, levels * 16)
    with pytest.raises(InputError, match=r"data.bit_depth to its real depth, such as 12"):
        folder(tmp_path)
    assert (np.asarray(read_photo(tmp_path / name, 12)) == expected).all()
    with pytest.raises(InputError, match="cannot hold"):
        read_photo(tmp_path / name, 10)
    cv2.imwrite(tmp_path / name, levels * 257)
    assert (np.asarray(read_photo(tmp_path / name)) == expected).all()


def test_a_scan_reads_every_picture_once_and_lists_the_rest(cli, tmp_path):
    root, names = tmp_path / "odd", ["a.jpg", "b.mpo", "c.jpg_large", "d.jpg.1", "e", "sub/f.jpg"]
    for seed, name in enumerate(names):
        write_photo(root / "sub/new.jpg", seed).rename(root / name)
    write_photo(tmp_path / "elsewhere/g.jpg", 9)
    for name in ("sub/pooled.csv", "sub/sweep.json"):
        (root / name).write_text("my own table\n")
    links = {"up": ".", "sub/above": "../..", "again": "sub", "same.jpg": "a.jpg", "gone.jpg": "no", "loop": "loop"}
    for name, target in (links | {"linked": "../elsewhere"}).items():
        (root / name).symlink_to(target)
    outcome = cli("task=scan", "data.test_root=odd")
    assert pd.read_csv(outcome.folder / "scan.csv").file.tolist() == sorted([*names, "linked/g.jpg"])
    assert set(pd.read_csv(outcome.folder / "passed-over.csv").file) == {*links, "sub/pooled.csv", "sub/sweep.json"}
    assert "Passed over: 8" in outcome.out and str(tmp_path) not in (outcome.folder / "report.html").read_text()
    assert find_pictures(tmp_path).passed_over["out"] == "written by patchsweep"
    assert "holds the results of a run" in cli("task=scan", "data.test_root=out", folder="other").err
