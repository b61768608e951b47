"""Each library's models as victims, against that library's own predictions on a photograph."""

import json
import pickle
import subprocess
import sys

import pytest
import torch
import torchvision
import transformers
from PIL import Image
from skimage import data
from torchvision.ops import box_iou
from torchvision.transforms.functional import pil_to_tensor

import patchsweep
from patchsweep.errors import InputError
from patchsweep.tasks.objectness import score_loss
from patchsweep.victims.features import FeatureExtractor
from patchsweep.victims.ultralytics_yolo import offline_tasks
from tests.conftest import TINY_CLASSES
from tests.test_other_detectors import load

PHOTO = Image.fromarray(data.chelsea()).resize((448, 298))
NAMES = dict(enumerate(["cat", "dog", "toaster"]))


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def prepared(victim, photo=PHOTO):
    return torch.from_numpy(victim.preprocessing(photo))[None] / 255


def warmed(model, side, call=None):
    """Give random weights real BatchNorm statistics, without which their outputs hardly depend on the image."""
    for layer in model.modules():
        if isinstance(layer, torch.nn.BatchNorm2d):
            layer.train().momentum = 1
        elif not list(layer.children()):
            layer.eval()
    crops = [PHOTO.crop((30 * n, 10 * n, 200 + 30 * n, 200 + 10 * n)).resize((side, side)) for n in range(8)]
    with torch.no_grad():
        (call or model)(torch.stack([*map(pil_to_tensor, crops)]) / 255)
    return model.eval()


def assert_same_boxes(boxes, corners, scores, labels):
    assert len(boxes) == len(corners) > 0
    same = (box_iou(boxes[:, :4], corners) > 0.99) & (boxes[:, [5]] == labels) & ((boxes[:, [4]] - scores).abs() < 2e-3)
    assert same.any(dim=0).all() and same.any(dim=1).all()


def assert_attack_beats_noise(victim, step=1e-5):
    """A few steps on a central square have to lower the loss further than random changes of their size."""
    image, side = prepared(victim), min(victim.image_size)
    [clean], mask = victim.predict(image), torch.zeros_like(image)
    mask[..., side // 4 : -side // 4, side // 4 : -side // 4] = 1

    def loss(colours):
        outputs = victim(image.lerp(colours, mask))
        if clean.ndim:
            return score_loss(outputs, [clean[:1, :4]], victim.image_size)
        return outputs[0, clean] - outputs.mean()

    # The steps are small, because a deep network with random weights is chaotic.
    colours, losses = image.clone(), []
    for _ in range(4):
        losses.append(loss(colours.requires_grad_()))
        colours = (colours - step * torch.autograd.grad(losses[-1], colours)[0].sign()).clamp(0, 1).detach()
    noise = [loss(image + 3 * step * torch.randn_like(image).sign()) for _ in range(4)]
    assert min(losses) < min(losses[0], *noise)


SMALL = {"hidden_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 32}
HF_CLASSIFIERS = {
    "ViT": ({**SMALL, "image_size": 64}, "ViT", {"size": {"height": 64, "width": 64}}),
    "ConvNext": ({"hidden_sizes": [8] * 4, "depths": [1] * 4}, "ConvNext", {"size": {"shortest_edge": 98}}),
    "DeiT": (
        {**SMALL, "image_size": 64},
        "DeiT",
        {"size": {"height": 80, "width": 80}, "crop_size": {"height": 64, "width": 64}},
    ),
    "MobileNetV2": ({"depth_multiplier": 0.25}, "MobileNetV2", {}),
    "ResNet": (
        {"hidden_sizes": [8] * 4, "depths": [1] * 4},
        "MobileViT",
        {"size": {"shortest_edge": 288}},
    ),  # This processor gives BGR.
}


def saved_classifier(folder, name="ViT"):
    config, processor, keys = HF_CLASSIFIERS[name]
    config = getattr(transformers, f"{name}Config")(id2label=NAMES, **config)
    config.architectures = [f"{name}ForImageClassification"]
    model = transformers.AutoModelForImageClassification.from_config(config)
    processor = getattr(transformers, f"{processor}ImageProcessor")(**keys)
    warmed(model, 64).save_pretrained(folder)
    processor.save_pretrained(folder)
    return model, processor


@pytest.mark.parametrize("name", HF_CLASSIFIERS)
def test_an_hf_classifier_sees_and_says_what_its_library_does(tmp_path, name):
    model, processor = saved_classifier(tmp_path, name)
    victim, pixels = load("victim=hf", f"victim.name={tmp_path}"), processor(PHOTO, return_tensors="pt").pixel_values
    rgb = pixels.flip(1) if name == "ResNet" else pixels
    assert (prepared(victim) - (rgb * victim.std + victim.mean)).abs().mean() < 0.015
    torch.testing.assert_close(
        victim.outputs(rgb * victim.std + victim.mean), model(pixels).logits, atol=1e-3, rtol=1e-3
    )
    assert victim.classes.index("toaster") == 2 and min(FeatureExtractor(victim, None).size) > 1
    assert_attack_beats_noise(victim)


@pytest.mark.download
def test_a_hub_name_alone_gives_the_librarys_label():
    name = "google/vit-base-patch16-224"
    victim, [expected] = (
        load(f"victim.name={name}"),
        transformers.pipeline(model=name, task="image-classification")(PHOTO, top_k=1),
    )
    probability, index = victim.outputs(prepared(victim))[0].softmax(dim=0).max(dim=0)
    assert index == victim.classes.index(expected["label"]) and abs(probability - expected["score"]) < 0.01
    assert victim.classes.index("n04442312") == victim.classes.index("toaster") == 859


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"architectures": ["BertForMaskedLM"]}, "BertForMaskedLM, which is made for another task"),
        ({"architectures": ["YolosForObjectDetection"]}, "Use victim=hf_detector"),
        ({"auto_map": {"AutoModelForImageClassification": "own.Model"}}, "needs remote code"),
        ({"problem_type": "multi_label_classification"}, "several labels"),
    ],
)
def test_a_hub_model_that_does_not_suit_is_refused_as_that(tmp_path, change, message):
    saved_classifier(tmp_path)
    (file := tmp_path / "config.json").write_text(json.dumps(json.loads(file.read_text()) | change))
    with pytest.raises(InputError, match=message):
        load("victim=hf", f"victim.name={tmp_path}")


def test_a_folder_that_is_saved_again_gives_the_new_model(tmp_path):
    fingerprints = set()
    for _ in range(2):
        saved_classifier(tmp_path)
        fingerprints.add(load(f"victim.name={tmp_path}").fingerprint)
    assert len(fingerprints) == 2


def test_without_a_processor_nothing_is_guessed(tmp_path):
    saved_classifier(tmp_path)
    (tmp_path / "preprocessor_config.json").unlink()
    with pytest.raises(InputError, match=r"set victim\.mean, victim\.std"):
        load("victim=hf", f"victim.name={tmp_path}", "victim.input_size=64")


def saved_detector(folder, name):
    if name == "Yolos":
        config = transformers.YolosConfig(**SMALL, image_size=[96, 96], num_detection_tokens=6, initializer_range=0.3)
        processor = transformers.YolosImageProcessor(size={"shortest_edge": 96, "longest_edge": 160})
    else:
        sizes = {"hidden_sizes": [16] * 4, "depths": [1] * 4, "embedding_size": 8}
        backbone = transformers.RTDetrResNetConfig(**sizes, out_indices=[2, 3, 4])
        widths = dict.fromkeys(["d_model", "encoder_hidden_dim", "encoder_ffn_dim", "decoder_ffn_dim"], 32)
        widths |= {"encoder_in_channels": [16] * 3, "decoder_in_channels": [32] * 3, "decoder_layers": 1}
        config = transformers.RTDetrConfig(
            backbone_config=backbone, num_queries=6, freeze_backbone_batch_norms=False, **widths
        )
        processor = transformers.RTDetrImageProcessor(size={"height": 96, "width": 96})
    config.id2label = NAMES
    model = transformers.AutoModelForObjectDetection.from_config(config).eval()
    warmed(model, 96).save_pretrained(folder)
    processor.save_pretrained(folder)
    return model, processor


@pytest.mark.parametrize("name", ["Yolos", "RTDetr"])
def test_an_hf_detector_gives_its_librarys_boxes(tmp_path, name):
    model, processor = saved_detector(tmp_path, name)
    victim = load("victim=hf_detector", f"victim.name={tmp_path}", "victim.confidence=0.001")
    photo = PHOTO.resize((96, 96))
    with torch.no_grad():
        outputs = model(**processor(photo, return_tensors="pt"))
    [own] = processor.post_process_object_detection(outputs, 0.001, [(96, 96)])
    # RT-DETR's best boxes are chosen among all classes of all queries.
    [boxes] = (victim if name == "Yolos" else victim.for_ranking()).predict(prepared(victim, photo))
    assert_same_boxes(boxes[:6], own["boxes"].clamp(0, 96), own["scores"], own["labels"])
    assert victim.preprocessing.crop_mode == ("letterbox" if name == "Yolos" else "stretch")
    assert FeatureExtractor(victim, None).layer.startswith("abs:")
    assert_attack_beats_noise(victim, step=1e-3)


def test_a_torchvision_classifier_takes_a_checkpoint_with_other_classes(tmp_path):
    model = warmed(torchvision.models.mobilenet_v3_small(num_classes=3), 64)
    torch.save({"model": model.state_dict(), "classes": list(NAMES.values()), "epoch": 3}, tmp_path / "own.pt")
    victim = load("victim=torchvision", "victim.name=mobilenet_v3_small", f"victim.checkpoint={tmp_path}/own.pt")
    expected = model(torchvision.models.MobileNet_V3_Small_Weights.DEFAULT.transforms()(PHOTO)[None])
    torch.testing.assert_close(victim.outputs(prepared(victim)), expected, atol=1e-4, rtol=1e-3)
    assert victim.classes.names == list(NAMES.values())
    assert_attack_beats_noise(victim)
    with pytest.raises(InputError, match="does not match resnet18"):
        load("victim=torchvision", "victim.name=resnet18", f"victim.checkpoint={tmp_path}/own.pt")


@pytest.mark.parametrize(
    ("name", "side", "nms_iou"),
    [
        ("ssdlite320_mobilenet_v3_large", 320, 0.55),
        ("retinanet_resnet50_fpn", 96, 0.5),
        ("fcos_resnet50_fpn", 96, 0.6),
        ("fasterrcnn_mobilenet_v3_large_320_fpn", 160, 0.5),
    ],
)
def test_a_torchvision_detector_gives_its_librarys_boxes(tmp_path, name, side, nms_iou):
    sizes = {} if "ssd" in name else {"min_size": side, "max_size": side}
    model = torchvision.models.get_model(name, weights_backbone=None, num_classes=2, **sizes).eval()
    for layer in (layer for key, layer in model.named_modules() if key.endswith("cls_logits") and "rpn" not in key):
        torch.nn.init.normal_(layer.weight, std=0.02), torch.nn.init.zeros_(layer.bias)
    warmed(model, side, lambda images: model(list(images)))
    torch.save(model.state_dict(), tmp_path / "own.pt")
    photo = PHOTO.resize((side, side))
    with torch.no_grad():
        [own] = model([pil_to_tensor(photo) / 255])
    keys = [f"victim.name={name}", f"victim.checkpoint={tmp_path}/own.pt", f"victim.input_size={side}"]
    victim = load("victim=torchvision_detector", *keys, f"victim.nms_iou={nms_iou}", "victim.confidence=0.06")
    [boxes] = victim.for_ranking().predict(prepared(victim, photo))
    kept = (own["boxes"][:, 2:] - own["boxes"][:, :2] >= 1).all(dim=1)
    assert_same_boxes(boxes[:3], *(own[key][kept][:3] for key in ("boxes", "scores", "labels")))
    assert len(victim.classes) == 2
    assert_attack_beats_noise(victim)


def saved_yolo(path, name, **changes):
    """As training writes it: the whole module, pickled in half precision."""
    model = offline_tasks().DetectionModel(f"{name}.yaml", nc=3, verbose=False)
    for key, layer in model.model[-1].named_modules():
        if "cv3" in key and getattr(layer, "out_channels", 0) == 3:
            torch.nn.init.constant_(layer.bias, -2)
    warmed(model, 96).names = NAMES
    model.yaml |= changes
    torch.save({"model": model.half(), "ema": None, "train_args": {"imgsz": 96, "task": "detect"}}, path)
    return ["victim=ultralytics", f"victim.checkpoint={path}", "victim.confidence=0.15"]


@pytest.mark.parametrize(("name", "end2end"), [("yolov8n", False), ("yolo11n", False), ("yolo26n", True)])
def test_a_yolo_gives_its_librarys_boxes(tmp_path, name, end2end):
    victim = load(*saved_yolo(tmp_path / "best.pt", name), f"victim.end2end={end2end}", "victim.nms_iou=1")
    from ultralytics import YOLO

    photo = PHOTO.resize((96, 96))
    [own] = YOLO(tmp_path / "best.pt").predict(photo, conf=0.15, iou=1, imgsz=96, nms=False if end2end else None)
    [boxes] = victim.predict(prepared(victim, photo))
    assert_same_boxes(boxes[:3], own.boxes.xyxy[:3], own.boxes.conf[:3], own.boxes.cls[:3])
    assert victim.classes.names == list(NAMES.values())
    assert_attack_beats_noise(victim)


class Writes:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return open, (str(self.path), "w")


def test_a_yolo_file_runs_no_code(tmp_path):
    mark = tmp_path / "ran"
    for changes in ({"activation": f"open({str(mark)!r}, 'w')"}, {"extra": Writes(mark)}):
        with pytest.raises(InputError, match="could run code"):
            load(*saved_yolo(tmp_path / f"{next(iter(changes))}.pt", "yolov8n", **changes))
    assert not mark.exists()


@pytest.mark.command
def test_loading_a_yolo_opens_no_socket_and_leaves_no_trace(tmp_path, monkeypatch):
    overrides = saved_yolo(tmp_path / "best.pt", "yolov8n")
    monkeypatch.setenv("XDG_CONFIG_HOME", str(tmp_path / "config"))
    script = f"""
import sys
from PIL import Image
from tests.test_other_detectors import load
calls, opener = [], Image.open
def refuse(event, _):
    if event in ("socket.connect", "socket.getaddrinfo", "socket.gethostbyname"):
        calls.append(event)
        raise OSError("refused by the test")
sys.addaudithook(refuse)
load(*{overrides})
assert not calls and Image.open is opener
"""
    subprocess.run([sys.executable, "-c", script], check=True)
    assert not (tmp_path / "config/Ultralytics").exists()


class ChannelsLast(torch.nn.Module):
    def __init__(self, model):
        super().__init__()
        self.model = model

    def forward(self, images):
        return self.model(images.permute(0, 3, 1, 2))


def exported(model, path, *shape, dynamic=False):
    axes = {"images": {0: "n"}} if dynamic else None
    torch.onnx.export(model.eval(), torch.zeros(shape), path, input_names=["images"], dynamic_axes=axes, dynamo=False)
    return path


@pytest.mark.parametrize(
    ("shape", "dynamic"), [((1, 3, 48, 48), True), ((2, 3, 48, 48), False), ((1, 48, 48, 3), False)]
)
def test_an_onnx_file_gives_its_models_logits(tmp_path, tiny_model, tiny_images, shape, dynamic):
    path = exported(
        ChannelsLast(tiny_model) if shape[3] == 3 else tiny_model, tmp_path / "m.onnx", *shape, dynamic=dynamic
    )
    victim = pickle.loads(pickle.dumps(load("victim=onnx", f"victim.checkpoint={path}")))
    torch.testing.assert_close(victim.outputs(tiny_images[:3]), tiny_model(tiny_images[:3]), atol=1e-3, rtol=1e-3)
    assert not victim.has_gradient
    with pytest.raises(InputError, match=r"Leave out victim\.input_size"):
        load("victim=onnx", f"victim.checkpoint={path}", "victim.input_size=64")


def test_an_onnx_victim_takes_a_black_box_and_a_transferred_attack(tmp_path, tiny_model, tiny_images, tiny_files):
    (names := tmp_path / "names.txt").write_text("\n".join(TINY_CLASSES), encoding="utf-8")
    own = {"victim.checkpoint": exported(tiny_model, tmp_path / "m.onnx", 1, 3, 48, 48), "victim.class_names": names}
    own |= {"test": "as_trained", "trainer.enable_progress_bar": False}
    twin = {"name": "test_resnet", "checkpoint": tiny_files / "weights.pt", "input_size": 48}
    transfer = {"attack.surrogates": [twin], "attack.steps": 100, "target.classes": 1, "transform.scale_max": 0.5}
    transfer["attack.temperature"] = 1  # This random network's two likely classes lie too close for a softer loss.
    for attack, keys in {"black_box": {"attack.queries": 100, "attack.size": 14}, "eot": transfer}.items():
        rows = patchsweep.evaluate("onnx", tiny_images, attack, settings=own | keys).summary
        success = rows[rows.metric == "success_rate"].set_index("patch").value
        assert success["trained"] > success["noise"], attack


def test_an_onnx_export_of_a_yolo_gives_the_same_boxes(tmp_path):
    original = load(*saved_yolo(tmp_path / "best.pt", "yolov8n"))
    from ultralytics import YOLO

    path = YOLO(tmp_path / "best.pt").export(format="onnx", imgsz=96, simplify=False)
    victim = load("victim=onnx_detector", f"victim.checkpoint={path}", "victim.confidence=0.15")
    [boxes], [own] = victim.predict(prepared(victim)), original.predict(prepared(original))
    assert_same_boxes(boxes[:3], own[:3, :4], own[:3, 4], own[:3, 5])
    assert victim.classes.names == list(NAMES.values())


def test_a_saved_defense_loads_its_victim_again(tmp_path, tiny_model, tiny_images):
    saved_classifier(tmp_path / "vit", "ConvNext")
    victims = {
        "hf": {"name": str(tmp_path / "vit")},
        "onnx": {"checkpoint": exported(tiny_model, tmp_path / "m.onnx", 1, 3, 48, 48)},
    }
    for kind, keys in victims.items():
        defense = "fns" if kind == "hf" else "pad_region"
        fitted = patchsweep.fit_defense(
            kind, tiny_images, defense=defense, store=tmp_path / "store", settings={"victim": keys}
        )
        fitted.save(tmp_path / f"{kind}.safetensors")
        assert patchsweep.load_defense(tmp_path / f"{kind}.safetensors").victim.fingerprint == fitted.victim.fingerprint


def test_a_classifier_comes_from_a_factory(program, tmp_path, monkeypatch):
    (tmp_path / "own.py").write_text(
        "import timm\ndef build():\n    return timm.create_model('test_resnet', num_classes=4)"
    )
    monkeypatch.syspath_prepend(tmp_path)
    own = ["victim=classifier", "victim.factory=own:build", "attack.steps=2", "test=as_trained", "test.images=2"]
    assert "victim.input_size is not set" in program(*own, "logger=none").err
    assert program(*own, "victim.input_size=32", "victim.mean=0.5", "victim.std=0.5", "logger=none").code == 0


def test_a_sweep_names_all_the_defenses_that_do_not_suit(program, tmp_path, tiny_model):
    path = exported(tiny_model, tmp_path / "m.onnx", 1, 3, 48, 48)
    own = ["victim=onnx", f"victim.checkpoint={path}", "attack=black_box", "logger=none"]
    outcome = program("-m", *own, "defense=none,fns,themis,objectseeker,saliuitl")
    assert outcome.code == 2 and all(
        f"- {name}: " in outcome.err for name in ("fns", "themis", "objectseeker", "saliuitl")
    )
