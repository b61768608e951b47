"""Annotated data sets in three formats, and the figures that rest on them."""

import contextlib
import io
import json
import shutil

import numpy as np
import pandas as pd
import pytest
from PIL import ExifTags, Image, ImageOps
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval

from patchsweep.commands.settings import Settings
from patchsweep.errors import InputError
from patchsweep.victims.classes import Classes
from tests.conftest import composed, write_photo
from tests.detectors import CAR, CELL, PERSON, SIDE, write_scene

CLASSES = Classes([["person"], ["=car"], ["motorcycle"]])
FORMATS = ("coco", "yolo", "voc")


def write_formats(root, scenes, sizes, names=("=car", "person")):
    """`scenes` maps a file's stem to its (name, left, top, right, bottom, is_ignored). Return each format's keys."""
    coco = {"images": [], "annotations": [], "categories": [{"id": 7 * n + 1, "name": x} for n, x in enumerate(names)]}
    for folder in ("labels", "Annotations"):
        (root / folder).mkdir(exist_ok=True)
    for number, (stem, objects) in enumerate(scenes.items()):
        (w, h), lines, nodes = sizes[stem], "", ""
        coco["images"].append({"id": 3 * number, "file_name": f"{stem}.png", "width": w, "height": h})
        for name, x0, y0, x1, y1, is_ignored in objects:
            box = {"bbox": [x0, y0, x1 - x0, y1 - y0], "area": (x1 - x0) * (y1 - y0), "iscrowd": int(is_ignored)}
            ids = {"id": len(coco["annotations"]) + 1, "image_id": 3 * number, "category_id": 7 * names.index(name) + 1}
            coco["annotations"].append(box | ids)
            shares = ((x0 + x1) / 2 / w, (y0 + y1) / 2 / h, (x1 - x0) / w, (y1 - y0) / h)
            lines += f"{names.index(name)} {' '.join(f'{share:.6f}' for share in shares)}\n"
            nodes += f"<object><name>{name}</name><difficult>{int(is_ignored)}</difficult><bndbox><xmin>{x0 + 1}</xmin>"
            nodes += f"<ymin>{y0 + 1}</ymin><xmax>{x1}</xmax><ymax>{y1}</ymax></bndbox></object>\n"
        (root / f"labels/{stem}.txt").write_text(lines)
        size = f"<size><width>{w}</width><height>{h}</height></size>"
        (root / f"Annotations/{stem}.xml").write_text(f"<annotation>\n{size}{nodes}</annotation>")
    (root / "coco.json").write_text(json.dumps(coco, indent=1))
    (root / "data.yaml").write_text(f"path: /elsewhere\ntrain: images\nval: images\nnames: {json.dumps(names)}\n")
    return {
        "coco": ["data=coco", f"data.root={root}/images", f"data.annotations={root}/coco.json"],
        "yolo": ["data=yolo", f"data.root={root}"],
        "voc": ["data=voc", f"data.root={root}"],
    }


def read(overrides, *parts):
    splits = Settings.parse(composed(*overrides)).data.splits(0, CLASSES.index, test_images=None, fitting=True)
    return {e.path.stem: e.objects for part in parts or ("train", "validation", "test") for e in getattr(splits, part)}


@pytest.fixture
def small(tmp_path):
    scenes = {f"{n}": [("person", 4, 6, 30, 40, False), ("=car", 20 + n, 8, 56, 20, False)] for n in range(5)}
    for n in range(6):
        write_photo(tmp_path / f"images/{n}.png", n)
    return write_formats(tmp_path, scenes | {"5": []}, dict.fromkeys("012345", (56, 48)))


EXPECTED = {f"{n}": ((4, 6, 30, 40, 0, False), (20 + n, 8, 56, 20, 1, False)) for n in range(5)} | {"5": ()}


@pytest.mark.parametrize("kind", FORMATS)
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_each_format_gives_the_same_objects_however_it_was_saved(small, tmp_path, kind, encoding):
    for path in (path for path in tmp_path.rglob("*.*") if path.suffix != ".png"):
        path.write_bytes(path.read_text().replace("\n", "\r\n").encode(encoding))
    assert read(small[kind]) == EXPECTED


def edit(path, old, new):
    text = json.dumps(json.loads(path.read_text())) if path.suffix == ".json" else path.read_text()
    assert old in text
    path.write_text(text.replace(old, new))


@pytest.mark.parametrize(
    ("kind", "file", "old", "new"),
    [
        ("coco", "coco.json", '"bbox": [4, 6, 26, 34]', '"segmentation": [[4, 6, 30, 10, 9, 40]]'),
        ("coco", "coco.json", "[20, 8, 36, 12]", "[20, 8, 50, 12]"),
        ("coco", "coco.json", '"0.png"', '"C:\\\\data\\\\0.png"'),
        ("yolo", "labels/0.txt", "1 0.303571 0.479167 0.464286 0.708333", "1 .071429 .125 .535714 .3 .2 .833333\n"),
        ("yolo", "data.yaml", "train: images", "train: ../images"),
        ("voc", "Annotations/0.xml", "<xmax>56<", "<xmax>61.5<"),
        ("voc", "Annotations/0.xml", "<name>person</name>", "<name> Person </name><part><name>hand</name></part>"),
    ],
)
def test_polygons_overhangs_and_foreign_paths_give_the_clean_result(small, tmp_path, kind, file, old, new):
    edit(tmp_path / file, old, new)
    assert read(small[kind]) == EXPECTED


@pytest.mark.parametrize(
    ("kind", "file", "old", "new", "message"),
    [
        ("coco", "coco.json", '"0.png"', '"gone.png"', r"coco.json lists 1 of 6 images .* gone.png"),
        ("coco", "coco.json", '"category_id": 8', '"category_id": 9', "coco.json .* no such category_id"),
        ("coco", "coco.json", "[4, 6, 26, 34]", "[400, 6, 26, 34]", "coco.json, image .* outside its image"),
        ("coco", "coco.json", "[4, 6, 26, 34]", "[4, 6, -26, 34]", "negative or undefined size"),
        ("coco", "coco.json", "[4, 6, 26, 34]", "[30, 20, 50, 44]", "5 of 10 boxes stick out"),
        ("coco", "coco.json", '"width": 56', '"width": 112', "is for an image of 112 × 48 px"),
        ("coco", "coco.json", '"person"', '"persn"', "no one class for 'persn'"),
        ("coco", "coco.json", "]}", "]", "not valid JSON"),
        ("yolo", "labels/0.txt", "1 0.3", "2 0.3", r"0.txt, line 1: .* count from 1"),
        ("yolo", "labels/0.txt", "0.303571", "17", "look like pixels"),
        ("yolo", "labels/0.txt", "0.708333", "0.708333 0.9", "with no score"),
        ("yolo", "data.yaml", "val: images", "val: lost", "val: lost, which does not exist"),
        ("voc", "Annotations/0.xml", "</annotation>", "", "0.xml is no VOC annotation"),
        ("voc", "Annotations/0.xml", "xmin", "left", "0.xml .* needs a name, and a bndbox"),
    ],
)
def test_a_fault_is_named_with_its_file(small, tmp_path, kind, file, old, new, message):
    edit(tmp_path / file, old, new)
    with pytest.raises(InputError, match=message):
        read(small[kind])


@pytest.mark.parametrize("kind", FORMATS)
def test_a_missing_image_is_named(small, tmp_path, kind):
    (tmp_path / "images/3.png").unlink()
    with pytest.raises(InputError, match=r"3\.(png|txt|xml)"):
        read(small[kind])


def test_two_coco_files_divide_one_folder(small, tmp_path):
    whole = json.loads((tmp_path / "coco.json").read_text())
    for name, ids in {"train": {0, 3, 6, 15}, "val": {9, 12}}.items():
        own = {"images": [one for one in whole["images"] if one["id"] in ids]}
        own["annotations"] = [one for one in whole["annotations"] if one["image_id"] in ids]
        (tmp_path / f"{name}.json").write_text(json.dumps(whole | own))
    keys = [*small["coco"], f"data.annotations={tmp_path}/train.json"]
    assert read([*keys, f"data.test_annotations={tmp_path}/val.json", "data.test_fraction=0"]) == EXPECTED
    assert read([*keys, f"data.test_annotations={tmp_path}/val.json"], "test").keys() == {"3", "4"}
    with pytest.raises(InputError, match=r"Add data\.test_annotations"):
        read([*keys, f"data.test_root={tmp_path}"])


@pytest.mark.parametrize(
    ("images", "files", "root"),
    [
        ("JPEGImages", "Annotations", "JPEGImages"),
        ("JPEGImages/camera", "Annotations/camera", ""),
        ("train/images", "train/labels", ""),
        ("all", "all", "all"),
    ],
)
def test_voc_finds_its_files_in_the_layouts_of_other_tools(small, tmp_path, images, files, root):
    for old, new in (("images", images), ("Annotations", files)):
        shutil.copytree(tmp_path / old, tmp_path / "moved" / new, dirs_exist_ok=True)
    assert read(["data=voc", f"data.root={tmp_path}/moved/{root}"]) == EXPECTED


def test_a_csv_file_keeps_its_split_and_labels_no_other_part(small, tmp_path):
    rows = [f"train/{n}.png,person,{'train' if n < 4 else 'Valid'}" for n in range(6)]
    (tmp_path / "labels.csv").write_text("\n".join(["filepaths,labels,data set", *rows]))
    keys = ["data=csv", f"data.annotations={tmp_path}/labels.csv"]
    assert read([*keys, f"data.root={tmp_path}/images"], "test").keys() == {"4", "5"}
    with pytest.raises(InputError, match="lists 6 of 6 images"):
        read([*keys, f"data.root={(tmp_path / 'images').rename(tmp_path / 'test')}"])


def test_classes_match_by_name_and_unknown_ones_are_skipped_on_request(small, tmp_path):
    edit(tmp_path / "data.yaml", '"=car", "person"', '"kite", "motorbike"')
    assert read([*small["yolo"], "data.skip_unknown_classes=true"])["0"] == ((4, 6, 30, 40, 2, False),)


@pytest.mark.parametrize("orientation", range(2, 9))
def test_boxes_on_the_stored_pixels_turn_with_the_photograph(small, tmp_path, orientation):
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = orientation
    Image.open(tmp_path / "images/0.png").copy().save(tmp_path / "images/0.png", exif=exif)
    (mark := Image.new("L", (56, 48))).paste(255, (4, 6, 30, 40))
    mark.save(tmp_path / "mark.png", exif=exif)
    expected = ImageOps.exif_transpose(Image.open(tmp_path / "mark.png")).getbbox()
    if orientation < 5:  # The size is the same either way.
        with pytest.raises(InputError, match="boxes_drawn_on"):
            read(small["coco"])
    for kind in FORMATS:
        said = ["data.boxes_drawn_on=stored"] * (orientation < 5 or kind == "yolo")
        assert [box[:4] for box in read(small[kind] + said)["0"] if box.label == 0] == [expected]


def scenes_of_colours(root, with_ignored):
    """The annotations differ from the colour detector's boxes by a few pixels, and have objects that it misses."""
    random, scenes = np.random.default_rng(0), {}
    for n in range(30):
        cells = [(1, 1 + n % 4, PERSON), (4, 1 + n % 3, CAR if n % 2 else (150 + 3 * n, 0, 0))][n % 5 == 0 :]
        write_scene(root / f"images/{n:02}.png", n, cells)
        scenes[f"{n:02}"] = [
            (
                "=car" if colour == CAR else "person",
                *(np.array([-8, -14, 24, 30]) + CELL * np.array([x, y] * 2) + random.integers(-2, 3, 4)).tolist(),
                with_ignored and n % 4 == 1,
            )
            for x, y, colour in cells
        ] + [("person", 40, 70, 56, 94, False)] * (n % 3 == 0)
    return write_formats(root, scenes, dict.fromkeys(scenes, (SIDE, SIDE)))


def summary(outcome):
    assert outcome.code == 0, outcome.err
    return pd.read_csv(outcome.folder / "summary.csv")


def value(rows, metric, patch="trained"):
    return rows[(rows.metric == metric) & (rows.patch == patch) & rows.test_scale.isna()].value.item()


ALONE = [
    "~data.test_root",
    "~data.root",
    "data.test_fraction=0.5",
    "transform.scale_min=0.3",
    "transform.scale_max=0.3",
]


def test_the_three_formats_give_the_same_figures(detect, tmp_path):
    formats = scenes_of_colours(tmp_path, with_ignored=False)
    first, *others = (summary(detect(*ALONE, *keys, folder=kind)) for kind, keys in formats.items())
    assert all(first.equals(other) for other in others)
    assert value(first, "attacked_ap50") < value(first, "attacked_ap50", "noise") / 2
    # Every annotated person has a patch, and those that the victim misses unaided are not called hidden.
    assert value(first, "robust_accuracy") == value(first, "recall") < value(first, "clean_recall") < 1
    assert value(first, "clean_recall_small") == 0 and value(first, "hidden_rate", "grey") < 1


@pytest.mark.figures
@pytest.mark.parametrize("kind", ["coco", "voc"])
def test_the_average_precision_is_pycocotools(detect, tmp_path, kind):
    keys = scenes_of_colours(tmp_path, with_ignored=True)[kind]
    rows = summary(outcome := detect(*ALONE, *keys, "attack.steps=3", "test.scale=[0.1,0.3]"))
    assert (outcome.folder / "recall.png").exists() and "AP50" in outcome.out
    boxes = pd.read_parquet(outcome.folder / "detections.parquet")
    tested = pd.read_parquet(outcome.folder / "records.parquet").image.unique()
    assert boxes.score.min() < 0.05

    def image_id(name):
        return 3 * int(name.rpartition("/")[2].removesuffix(".png"))

    for patch, state in (("clean", "clean"), ("trained", "attacked")):
        found = [
            {"image_id": image_id(b.image), "category_id": {"=car": 1, "person": 8}[b.class_name], "score": b.score}
            | {"bbox": [b.left, b.top, b.right - b.left, b.bottom - b.top]}
            for b in boxes[boxes.patch == patch].itertuples()
        ]
        for suffix, categories in (("", [8]), ("_all", [1, 8])):
            with contextlib.redirect_stdout(io.StringIO()):
                scoring = COCOeval(truth := COCO(tmp_path / "coco.json"), truth.loadRes(found), "bbox")
                scoring.params.imgIds, scoring.params.catIds = [*map(image_id, tested)], categories
                scoring.evaluate(), scoring.accumulate(), scoring.summarize()
            ours = [value(rows, f"{state}_{name}{suffix}") for name in ("map", "ap50")]
            assert ours == pytest.approx(scoring.stats[:2], abs=1e-6) and 0 < ours[0] < ours[1]


@pytest.mark.parametrize("defense", ["themis", "objectseeker", "pad_region"])
def test_a_defense_gets_the_same_metrics(detect, tmp_path, defense):
    keys = scenes_of_colours(tmp_path, with_ignored=False)["coco"]
    one_value = {"themis": "beta=0.75", "objectseeker": "lines=3", "pad_region": "percentile=95"}[defense]
    rows = summary(
        detect(
            *ALONE, *keys, f"defense={defense}", f"defense.{one_value}", "aware=true", "test.images=6", "attack.steps=8"
        )
    )
    worst = min(value(rows, "attacked_ap50", kind) for kind in ("trained", "aware"))
    assert value(rows, "attacked_ap50", "worst") == worst <= value(rows, "clean_ap50")


def test_an_edit_to_the_annotations_gets_no_earlier_attack(detect, tmp_path):
    keys = [*ALONE, *scenes_of_colours(tmp_path, with_ignored=False)["coco"], "attack=per_image", "attack.steps=3"]
    assert ": 0 from the store" in detect(*keys, folder="first").err
    edit(tmp_path / "coco.json", "[40, 70, 16, 24]", "[30, 60, 26, 24]")
    assert ", 0 to make" not in detect(*keys, folder="second").err


def test_annotations_that_contradict_the_victim_are_refused(detect, tmp_path):
    keys = scenes_of_colours(tmp_path, with_ignored=False)["yolo"]
    edit(tmp_path / "data.yaml", '"=car", "person"', '"person", "=car"')
    outcome = detect(*ALONE, *keys)
    assert outcome.code == 2 and "It finds person where they say =car" in outcome.err


def test_the_targets_own_nap_leaves_out_the_other_classes(detect):
    rows = summary(detect("~data.test_root", "data.test_fraction=0.7", "attack=per_image"))
    assert value(rows, "adversarial_nap") == 0 and value(rows, "adversarial_nmap") == pytest.approx(0.5)


@pytest.mark.parametrize(
    "text",
    [
        "file,label\n0.png,person\nimages/1.png,=car\n2,2\n3.png,Person\n",
        "\ufeffNr;Class Name;File Name\r\n1;person;0.png\r\n2;=car;1.png\r\n3;motorcycle;2.png\r\n4;0;3.png\r\n\r\n",
        "sep=;\nMy images\nfile;label\n0.png;0;\n1.png;1;\n2.png;2;\n3.png;0;\n",
        "file;label;note\n0.png;0;a, b, c, d\n1.png;1;a, b, c, d\n2.png;2;a, b, c, d\n3.png;0;a, b, c, d\n",
        "0.png\t0\n1.png\t1\n2.png\t2\n3.png\t0",
    ],
)
def test_a_csv_file_labels_a_flat_folder(small, tmp_path, text):
    (tmp_path / "labels.csv").write_text(text, encoding="utf-8", newline="")
    keys = ["data=csv", f"data.root={tmp_path}/images", f"data.annotations={tmp_path}/labels.csv"]
    splits = Settings.parse(composed(*keys)).data.splits(0, CLASSES.index, test_images=None, fitting=True)
    assert {e.path.stem: e.label for e in splits.train + splits.test} == {"0": 0, "1": 1, "2": 2, "3": 0}


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "has no rows"),
        ("a,b,c\n0.png,1,2", "Call two of them file and label"),
        ("file,label\n0.png,person\n9.png,person", "lacks: 9.png"),
        ("file,label\n0.png,person\n1.png,", "line 3, needs 2 cells"),
        ("file,label\n0.png,person\n0.png,=car", "line 3, gives 0.png a second class"),
        ("file,label\n0.png,kite\n1.png,owl", "labels.csv: The victim has no class 'kite'.* owl"),
    ],
)
def test_a_fault_in_a_csv_file_is_named(small, tmp_path, text, message):
    (tmp_path / "labels.csv").write_text(text)
    with pytest.raises(InputError, match=message):
        read(["data=csv", f"data.root={tmp_path}/images", f"data.annotations={tmp_path}/labels.csv"])
