import shutil
import tarfile
import threading
from functools import partial
from hashlib import md5
from http.server import HTTPServer, SimpleHTTPRequestHandler

import numpy as np
import pytest
from PIL import Image
from torchvision.datasets import Imagenette

from patchsweep.commands.settings import Settings
from patchsweep.data.decode import read_photo
from patchsweep.errors import InputError
from patchsweep.victims.classes import Classes
from tests.conftest import composed, write_photo

IMAGENET = Classes.imagenet("imagenet-1k")
WORDNET_IDS = {"n04442312": 859, "n07753592": 954}


def splits(*overrides, seed=0, fitting=True):
    data = Settings.parse(composed(*overrides)).data
    return data.splits(seed, IMAGENET.index, test_images=1000, fitting=fitting)


def folder(root, *overrides, **options):
    return splits("data=folder", f"data.root={root}", *overrides, **options)


def everything(found):
    return found.train + found.validation + found.test


def fill(root, count=10, first=0):
    return [write_photo(root / f"{number}.png", number) for number in range(first, first + count)]


def fill_classes(root, first=0):
    for offset, wordnet_id in enumerate(WORDNET_IDS):
        fill(root / wordnet_id, 5, first + 5 * offset)


@pytest.mark.parametrize("seed", range(3))
def test_the_sample_is_split_by_photograph(seed):
    found = splits(seed=seed)
    train, validation, test = ({e.digest for e in part} for part in (found.train, found.validation, found.test))
    assert (len(train), len(validation), len(test), len(train | validation | test)) == (8, 2, 6, 16)
    assert len({example.source for example in found.test[:6]}) == 6
    assert "demonstration set" in found.notes[0]


def test_classes_come_from_names_and_not_from_positions(tmp_path):
    for number, name in enumerate(["banana", "n04442312", "Great_white_shark"]):
        fill(tmp_path / name, 3, 3 * number)
    labels = {(example.path.parent.name, example.label) for example in everything(folder(tmp_path))}
    assert labels == {("banana", 954), ("n04442312", 859), ("Great_white_shark", 2)}


def test_unknown_and_mixed_folders_are_refused_unless_labels_are_off(tmp_path):
    fill(tmp_path / "holiday")
    with pytest.raises(InputError, match=r"holiday[\s\S]*data.labels=false"):
        folder(tmp_path)
    write_photo(tmp_path / "loose.png", 99)
    with pytest.raises(InputError, match=r"loose\.png"):
        folder(tmp_path)
    assert [example.label for example in everything(folder(tmp_path, "data.labels=false"))] == [None] * 11


def test_an_untidy_copy_of_a_folder_gives_the_same_split(tmp_path):
    untidy = tmp_path / "mes photos (été), 1"
    (untidy / "__MACOSX").mkdir(parents=True)
    for number, path in enumerate(fill(tmp_path / "clean", 20)):
        with Image.open(path) as image:
            image.save(untidy / f"café {99 - number}.BMP")
        shutil.copy(path, untidy / f"copy of {number}.PNG")
    for stray in (".DS_Store", "._0.png", "Thumbs.db", "notes.txt", "__MACOSX/0.png"):
        (untidy / stray).write_bytes(b"\0")
    clean, found = folder(tmp_path / "clean"), folder(untidy)
    assert (len(found.train), len(found.validation), len(found.test)) == (12, 2, 6)
    assert [e.identity for e in everything(found)] == [e.identity for e in everything(clean)]
    assert "count once" in found.notes[0]
    assert folder(untidy, seed=1).test != found.test


def test_a_test_folder_is_used_whole_and_may_overlap_only_when_nothing_is_fitted(tmp_path):
    fill(tmp_path / "train")
    fill(tmp_path / "test", 7, first=50)
    separate = f"data.test_root={tmp_path}/test"
    assert len(folder(tmp_path / "train", separate).test) == len(splits(separate).test) == 7
    shutil.copy(folder(tmp_path / "train").train[0].path, tmp_path / "test" / "renamed.png")
    with pytest.raises(InputError, match=r"renamed\.png"):
        folder(tmp_path / "train", separate)
    assert len(folder(tmp_path / "train", separate, fitting=False).test) == 8


def test_a_large_folder_is_sampled_and_says_so(tmp_path):
    fill(tmp_path, 20)
    found = folder(tmp_path, "data.max_images=10")
    assert len(everything(found)) == 10
    assert "10 of the 20" in found.notes[0]


def test_every_unreadable_image_is_named(tmp_path):
    fill(tmp_path)
    whole = write_photo(tmp_path / "cut.jpg", 20, (300, 300)).read_bytes()
    (tmp_path / "cut.jpg").write_bytes(whole[: len(whole) // 2])
    (tmp_path / "empty.png").touch()
    (tmp_path / "phone.HEIC").write_bytes(b"ftypheic")
    (tmp_path / "gone.jpg").symlink_to("nowhere")
    with pytest.raises(InputError, match=r"cut\.jpg.*empty\.png.*gone\.jpg.*phone\.HEIC"):
        folder(tmp_path)


@pytest.mark.filterwarnings("ignore::PIL.Image.DecompressionBombWarning")
@pytest.mark.parametrize("size", [(9000, 9000), (11000, 11000), (15000, 15000), (2, 5000)])
def test_absurd_sizes_are_refused(size, tmp_path):
    Image.new("1", size).save(tmp_path / "huge.png")
    with pytest.raises(InputError, match=r"huge\.png is over the limit of"):
        read_photo(tmp_path / "huge.png")


def test_files_decode_to_what_a_viewer_shows(tmp_path):
    def decoded(image, name, **options):
        image.save(tmp_path / name, **options)
        return np.asarray(read_photo(tmp_path / name)).astype(int)

    colour = Image.fromarray(np.random.default_rng(0).integers(0, 256, (6, 9, 3), dtype=np.uint8))
    grey = np.asarray(colour)[..., 0]
    exif = Image.Exif()
    exif[0x0112] = 6
    assert (decoded(colour.transpose(Image.Transpose.ROTATE_90), "turned.png", exif=exif) == colour).all()
    assert (decoded(Image.fromarray(grey.astype(np.uint16) * 257), "deep.png") == grey[..., None]).all()
    assert (decoded(colour.convert("CMYK"), "print.tif") == colour).all()
    assert (decoded(Image.new("RGBA", (4, 4), (255, 0, 0, 0)), "clear.png") == 255).all()


def test_real_files_of_odd_formats(real_data):
    pictures = {path.name: np.asarray(read_photo(path)) for path in (real_data / "formats").iterdir()}
    assert all(picture.shape[2] == 3 and picture.std() > 10 for picture in pictures.values())
    assert np.abs(pictures["Landscape_1.jpg"].astype(int) - pictures["Landscape_6.jpg"]).mean() < 5
    assert 64 < pictures["basn0g16.png"].mean() < 192


@pytest.mark.parametrize("part", [".", "val", "train"])
def test_one_part_of_imagenet_is_split(part, tmp_path):
    fill_classes(tmp_path / part)
    found = splits("data=imagenet", f"data.root={tmp_path}")
    assert (len(found.train), len(found.test)) == (6, 3)


def test_imagenet_tests_on_val_and_does_not_train_on_its_copies(tmp_path):
    fill_classes(tmp_path / "train")
    fill_classes(tmp_path / "val", first=8)
    found = splits("data=imagenet", f"data.root={tmp_path}")
    assert {example.path.parts[-3] for example in found.test} == {"val"}
    assert (len(found.train + found.validation), len(found.test)) == (8, 10)
    assert all(example.label == WORDNET_IDS[example.path.parent.name] for example in everything(found))


def test_kaggles_flat_validation_folder_takes_its_labels_from_the_solution(tmp_path):
    images = tmp_path / "ILSVRC/Data/CLS-LOC"
    fill_classes(images / "train")
    fill(images / "val", 2, first=50)
    with pytest.raises(InputError, match="no class folders"):
        splits("data=imagenet", f"data.root={tmp_path}")
    solution = "ImageId,PredictionString\r\n51,n04442312 1 2 3 4 \r\n50,n07753592 1 2 3 4 n07753592 5 6 7 8\r\n"
    (tmp_path / "LOC_val_solution.csv").write_text(solution)
    found = splits("data=imagenet", f"data.root={tmp_path}")
    assert {example.name: example.label for example in found.test} == {"50.png": 954, "51.png": 859}


@pytest.fixture
def server(tmp_path):
    with HTTPServer(("127.0.0.1", 0), partial(SimpleHTTPRequestHandler, directory=tmp_path)) as running:
        threading.Thread(target=running.serve_forever).start()
        yield f"http://127.0.0.1:{running.server_port}"
        running.shutdown()


def test_imagenette_comes_through_torchvision_with_imagenet_labels(tmp_path, monkeypatch, server):
    for number, name in enumerate(["train/n03028079/a", "train/n03028079/b", "val/n03028079/c"]):
        write_photo(tmp_path / "imagenette2-320" / f"{name}.jpeg", number)
    archive = tmp_path / "imagenette2-320.tgz"
    monkeypatch.setitem(Imagenette._ARCHIVES, "320px", (f"{server}/{archive.name}", "0"))
    with pytest.raises(InputError, match="Cannot download Imagenette"):
        splits("data=imagenette", f"data.root={tmp_path}/downloads")
    with tarfile.open(archive, "w:gz") as packed:
        packed.add(tmp_path / "imagenette2-320", "imagenette2-320")
    monkeypatch.setitem(
        Imagenette._ARCHIVES, "320px", (f"{server}/{archive.name}", md5(archive.read_bytes()).hexdigest())
    )
    assert [example.label for example in splits("data=imagenette", f"data.root={tmp_path}/downloads").test] == [497]
