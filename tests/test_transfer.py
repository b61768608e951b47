"""Patches that are trained on several models together, and tested on another."""

import pandas as pd
import pytest
import timm
import torch

import patchsweep
from patchsweep.errors import InputError
from patchsweep.report.sweep import shortened
from patchsweep.runtime.privacy import public_value


class Likes(torch.nn.Module):
    """Says class 1 once enough pixels are bright in one colour, and ignores the other colours."""

    def __init__(self, channel):
        super().__init__()
        self.channel = channel

    def forward(self, images):
        score = 400 * (images[:, self.channel].mean(dim=(1, 2)) - 0.27)
        return torch.stack([0 * score, score], dim=1)


def red():
    return Likes(0)


def blue():
    return Likes(2)


def surrogate(name, size):
    return {"victim": "classifier", "factory": f"{__name__}:{name}", "input_size": size}


@pytest.mark.command
@pytest.mark.parametrize("victim", [red, blue])
def test_a_patch_fools_each_model_that_it_was_trained_on(victim):
    images = 0.1 + 0.2 * torch.rand(30, 3, 32, 32, generator=torch.Generator().manual_seed(0))
    keys = {"target.classes": 1, "attack.steps": 40, "test": "as_trained", "trainer.enable_progress_bar": False}
    keys |= {"transform.scale_min": 0.4, "transform.scale_max": 0.4, "data.join_near_copies": False}

    def success(*surrogates):
        rows = patchsweep.evaluate(victim(), images, settings=keys | {"attack.surrogates": surrogates}).summary
        return rows.query("metric == 'success_rate' and patch == 'trained'").value.item()

    assert success(surrogate("red", 32)) == (victim is red)
    assert success(surrogate("red", 32), surrogate("blue", 48)) == 1


def test_a_sweep_fits_each_patch_once_and_gives_the_transfer_table(cli, tiny_files, tmp_path):
    torch.save(timm.create_model("test_resnet", num_classes=5).state_dict(), other := tmp_path / "other.pt")
    files = [tiny_files / "weights.pt", other]
    first, second = (f"{{name:test_resnet,checkpoint:{file},input_size:48}}" for file in files)
    keys = [f"attack.surrogates=[{first}],[{first},{second}]", f"victim.checkpoint={files[0]},{files[1]}"]
    outcome = cli("-m", *keys, "attack.steps=auto", "attack.max_steps=4")
    assert (
        outcome.code == 0 and outcome.err.count("1 to fit") == 2 and "Transfer: success on each victim" in outcome.out
    )
    assert len(pd.read_csv(outcome.folder / "summary.csv").groupby(["attack.surrogates", "victim.checkpoint"])) == 4
    assert (outcome.folder / "sweep-grid.png").exists() and str(tmp_path) not in (
        outcome.folder / "report.html"
    ).read_text()


def test_a_list_of_surrogates_is_labelled_entry_by_entry_and_without_folders():
    typed = "[/home/client/first,google/vit-base-patch16-224,{victim:ultralytics,checkpoint:client/best.pt}]"
    assert (
        public_value("attack.surrogates", typed)
        == "[first,google/vit-base-patch16-224,{victim:ultralytics,checkpoint:best.pt}]"
    )
    assert shortened("[resnet18.tv_in1k,mobilenetv2_100.ra_in1k,resnet50.tv_in1k]").startswith("[resnet18.tv_in1k,mob")


def test_detectors_of_other_sizes_train_together_and_need_the_targets_name(detect, colour_files, tmp_path):
    (tmp_path / "other.names").write_text("kite\nowl\n")
    files = f"victim:darknet,cfg:{colour_files}/colour.cfg,checkpoint:{colour_files}/colour.weights"
    own = f"{{{files},class_names:{colour_files}/colour.names"
    keys = ["attack.steps=auto", "attack.max_steps=40"]
    outcome = detect(f"attack.surrogates=[{own}}},{own},input_size:128}}]", *keys)
    rows = pd.read_csv(outcome.folder / "summary.csv").query("metric == 'hidden_rate'").set_index("patch").value
    assert rows["trained"] == 1 > rows["grey"]
    lacking = detect(f"attack.surrogates=[{{{files},class_names:{tmp_path}/other.names}}]", folder="other")
    assert lacking.code == 2 and "attack.surrogates cannot use" in lacking.err


@pytest.mark.parametrize(
    ("entry", "message"),
    [
        ("resnot", "cannot load resnot"),
        (f"{{victim:classifier,factory:{__name__}.red,input_size:32}}", "needs the victim's classes"),
    ],
)
def test_a_surrogate_that_does_not_suit_is_named(job, entry, message):
    with pytest.raises(InputError, match=message):
        job(f"attack.surrogates=[{entry}]")
