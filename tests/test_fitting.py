import copy
import shutil
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from patchsweep.attacks.bank import PatchBank
from patchsweep.runtime.store import Entry, locked
from tests.conftest import patches_of, write_photo


def fit(job):
    return patches_of(job)


def stored(job):
    return sorted(job.runtime.store.glob("patches/*/patch.png"))


@pytest.mark.parametrize("optimiser", [[], ["attack.optimizer=sgd", "attack.learning_rate=0.5"]])
def test_training_raises_the_targets_probability_and_leaves_the_victim_alone(job, optimiser):
    checked = job("attack.steps=60", "attack.batch_size=8", "transform.scale_max=0.7", *optimiser)
    victim = checked.victim
    before = copy.deepcopy(victim.state_dict())
    [candidate] = fit(checked)
    assert candidate.history.loss[-15:].mean() < 0.9 * candidate.history.loss[:15].mean()
    assert all(torch.equal(value, before[key]) for key, value in victim.state_dict().items())
    assert not any(module.training for module in victim.train().modules())


@pytest.mark.parametrize("optimiser", ["adam", "sgd"])
def test_a_patchs_draws_and_gradient_do_not_depend_on_its_bank(job, tmp_path, optimiser):
    short = ["attack.steps=2", f"attack.optimizer={optimiser}", "trainer.bank_size=3"]
    together = fit(job("target.classes=[0,2,3]", *short))[1]
    [alone] = fit(job("target.classes=[2]", f"store={tmp_path}/other", *short))
    assert alone.patch.pixels[:3].float().std() > 3
    assert (together.patch.pixels.int() - alone.patch.pixels).abs().max() <= 1
    assert together.history.loss.tolist() == pytest.approx(alone.history.loss.tolist(), rel=1e-3)


def test_on_a_cpu_other_targets_do_not_change_a_bit(job, tmp_path):
    together = fit(job("target.classes=[0,2]", "attack.steps=30"))[1]
    [alone] = fit(job("target.classes=[2]", "attack.steps=30", f"store={tmp_path}/other"))
    assert torch.equal(together.patch.pixels, alone.patch.pixels)


def test_bfloat16_training_gives_a_patch_of_its_own(job):
    [exact], [mixed] = fit(job()), fit(job("trainer.precision=bf16-mixed"))
    assert mixed.patch.about["precision"] == "bf16-mixed"
    assert mixed.history.loss[0] == pytest.approx(exact.history.loss[0], rel=0.2)


@pytest.mark.parametrize("last_good_step", [1, 3])
def test_values_that_are_not_finite_stop_the_fit_and_store_nothing(job, monkeypatch, last_good_step):
    def poison(bank):
        if bank.global_step == last_good_step:
            bank.colour.grad.fill_(torch.nan)

    monkeypatch.setattr(PatchBank, "on_after_backward", poison)
    checked = job()
    with pytest.raises(FloatingPointError):
        fit(checked)
    assert not stored(checked)


def test_what_does_not_shape_a_patch_does_not_refit_it(job, tiny_files, tmp_path, monkeypatch):
    [first] = fit(job())
    shutil.copytree(tiny_files, tmp_path / "moved")
    write_photo(tmp_path / "test/new.png", 99)
    monkeypatch.setattr(PatchBank, "training_step", lambda *_: pytest.fail("fitted again"))
    moved = [f"data.root={tmp_path}/moved/images", f"victim.checkpoint={tmp_path}/moved/weights.pt"]
    testing = ["test.images=3", "test.rotation=[5]", f"data.test_root={tmp_path}/test"]
    [again] = fit(job(*moved, *testing, "target.classes=2", "trainer.bank_size=1", "logger=wandb"))
    assert torch.equal(again.patch.pixels, first.patch.pixels)


def test_what_shapes_a_patch_refits_it(job, tiny_files, tmp_path):
    shutil.copytree(tiny_files / "images", tmp_path / "edited")
    for number, path in enumerate(sorted((tmp_path / "edited").rglob("*.png"))):
        write_photo(path, 100 + number)
    weights = torch.load(tiny_files / "weights.pt")
    torch.save(weights | {"fc.bias": weights["fc.bias"] + 1e-3}, tmp_path / "edited.pt")
    changes = [
        *("seed=0", "seed=1", "attack.steps=5", "attack.batch_size=3", "attack.learning_rate=0.3", "attack.size=9"),
        *("attack.shape=square", "transform.rotation_max=1", "transform.scale_min=0.26", "target.classes=dog"),
        *("victim.crop_pct=0.5", f"victim.checkpoint={tmp_path}/edited.pt", f"data.root={tmp_path}/edited"),
    ]
    for count, change in enumerate(changes, 1):
        fit(checked := job(change))
        assert len(stored(checked)) == count, change


def test_a_new_target_is_the_only_one_fitted(job, caplog):
    fit(job("target.classes=[0]"))
    with caplog.at_level("INFO", "patchsweep"):
        assert [candidate.target for candidate in fit(job("target.classes=[1,0]"))] == [1, 0]
    assert "1 from the store, 1 to fit" in caplog.text


def test_a_damaged_entry_is_fitted_again(job):
    fit(checked := job())
    [path] = stored(checked)
    original = path.read_bytes()
    path.write_bytes(original[:50])
    fit(checked)
    assert path.read_bytes() == original


def test_an_entry_appears_whole_and_once(tmp_path):
    entry = Entry(tmp_path, "things", {"a": 1})
    with pytest.raises(RuntimeError), entry.writing() as folder:
        (folder / "half").touch()
        raise RuntimeError
    assert not entry.is_intact()

    def write_if_missing(_):
        with locked([entry]):
            if entry.is_intact():
                return 0
            with entry.writing() as folder:
                (folder / "whole").write_bytes(bytes(10**6))
            return 1

    with ThreadPoolExecutor(4) as pool:
        assert sum(pool.map(write_if_missing, range(8))) == 1
    assert sorted(path.name for path in entry.folder.iterdir()) == ["entry.json", "whole"]
