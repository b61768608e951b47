"""What a CPU can check of the GPU path."""

import copy
from contextlib import nullcontext

import pytest
import torch

from patchsweep.commands.evaluate import checked as checked_evaluation
from patchsweep.runtime import settings as trainer_module
from patchsweep.runtime.devices import bytes_kept_for_gradient
from patchsweep.runtime.settings import TrainerSettings
from tests.conftest import composed
from tests.test_fitting import fit

GIGABYTE = 2**30


@pytest.fixture
def on_gpu(monkeypatch):
    """Makes the settings that a GPU of this size would get."""

    def settings(*overrides, memory=80 * GIGABYTE, has_bfloat16=True):
        monkeypatch.setattr(trainer_module, "gpu_problem", lambda: None)
        monkeypatch.setattr(torch.cuda, "is_bf16_supported", lambda **_: has_bfloat16)
        monkeypatch.setattr(trainer_module, "gpu_memory", lambda: memory)
        return TrainerSettings.parse(composed(*overrides)["trainer"])

    return settings


def test_the_defaults_are_bfloat16_and_compiling_on_a_gpu_alone(on_gpu):
    assert (on_gpu().arithmetic, on_gpu(has_bfloat16=False).arithmetic) == ("bf16-mixed", "32-true")
    assert [on_gpu().compile_mode(images) for images in (800, 200_000)] == [None, "default"]
    cpu = on_gpu("trainer.accelerator=cpu")
    assert (cpu.arithmetic, cpu.compile_mode(10**9), cpu.keeps_on_device(1)) == ("32-true", None, False)


@pytest.mark.parametrize(("precision", "is_tf32"), [("tf32", True), ("32-true", False)])
def test_tf32_is_on_only_in_a_fit_that_records_it_and_never_in_a_test(job, on_gpu, precision, is_tf32):
    def flags(*_):
        seen.append({torch.backends.cudnn.allow_tf32, torch.backends.cuda.matmul.allow_tf32})

    victim, settings, seen = job().victim, on_gpu(f"trainer.precision={precision}"), []
    with settings.fitting(), victim.register_forward_pre_hook(flags):
        victim.predict(victim.probe())
        flags()
    assert settings.arithmetic == precision and seen == [{False}, {is_tf32}]


@pytest.mark.parametrize(("gigabytes", "count", "expected"), [(80, 100, 50), (80, 25, 25), (8, 100, 8), (0.1, 100, 1)])
def test_banks_are_even_and_fit_the_memory(on_gpu, gigabytes, count, expected):
    assert on_gpu(memory=gigabytes * GIGABYTE).patches_per_bank(lambda: GIGABYTE // 10, count, batch_size=4) == expected


def test_the_memory_of_a_pass_is_what_autograd_keeps():
    # The exponential keeps its result, which the sine shares, and the cosine keeps the sine's.
    assert bytes_kept_for_gradient(lambda x: x.exp().sin().cos(), torch.zeros(100)) == 2 * 400


@pytest.mark.parametrize("kind", ["salient", "boxes"])
def test_images_that_stay_on_the_device_give_the_same_patch(job, colour_overrides, tmp_path, monkeypatch, kind):
    def fitted(store):
        if kind == "salient":
            return fit(job("location=min_saliency", "attack.steps=30", f"store={tmp_path / store}"))[0]
        return fit(checked_evaluation(composed(*colour_overrides, f"store={tmp_path / store}")))[0]

    streamed = fitted("streamed")
    monkeypatch.setattr(TrainerSettings, "keeps_on_device", lambda *_: True)
    assert torch.equal(fitted("resident").patch.pixels, streamed.patch.pixels)


def test_a_compiled_victim_is_one_graph_and_gives_the_same_steps(job, tmp_path, monkeypatch):
    graphs = []

    def keep(graph, _inputs):
        graphs.append(graph)
        return graph

    # Tracing is the part that this code can break. The kernels take minutes to build.
    compile_with = torch.compile
    monkeypatch.setattr(torch, "compile", lambda function, mode, **rest: compile_with(function, backend=keep, **rest))
    settings = ["target.classes=[0,2]", "attack.optimizer=sgd"]
    compiled, plain = fit(job(*settings, "trainer.compile=true")), fit(job(*settings, f"store={tmp_path}/other"))
    assert len(graphs) == 1
    assert compiled[1].history.loss.tolist() == pytest.approx(plain[1].history.loss.tolist(), rel=1e-3)


def test_a_victim_whose_backward_pass_cannot_be_compiled_runs_as_it_is(job, tmp_path, monkeypatch, caplog):
    def broken(function, **_):
        def run(images):
            (outputs := function(images)).register_hook(lambda _: 1 / 0)
            return outputs

        return run

    monkeypatch.setattr(torch, "compile", broken)
    [tried], [plain] = fit(job("trainer.compile=true")), fit(job(f"store={tmp_path}/other"))
    assert torch.equal(tried.patch.pixels, plain.patch.pixels) and caplog.text.count("runs uncompiled") == 1


class Stepped(Exception):
    pass


@pytest.mark.parametrize(
    "attack",
    [["location=max_saliency"], ["attack=translucent"], ["attack=translucent", "attack.obtrusiveness=0.2"], None],
)
def test_a_step_never_reads_from_the_device(job, colour_overrides, tmp_path, monkeypatch, attack):
    """The meta device holds no values, so reading one raises, as does mixing its tensors with the host's."""

    def fit_on_meta(trainer, bank, datamodule, _validation, **_):
        batch = next(datamodule.batches(0)).to("meta")
        bank.victim = bank.run_victim = copy.deepcopy(bank.victim)
        bank.to("meta")
        controls = [control] if (control := bank.configure_callbacks()) else []
        for control in controls:
            control.on_train_start(trainer, bank)
            control.on_train_batch_start(trainer, bank, batch, 0)
        loss = bank.training_step(batch)
        for control in controls:
            control.on_before_backward(trainer, bank, loss)
        loss.backward()
        bank.on_before_optimizer_step(None)
        with torch.no_grad():
            bank.constrain()
        assert bank.colour.grad.is_meta
        raise Stepped

    on_boxes = [*colour_overrides, "attack.jitter=true", "scenario=double", f"store={tmp_path}/store"]
    checked = job(*attack, "target.classes=[0,2]", "trainer.bank_size=2") if attack else None
    checked = checked or checked_evaluation(composed(*on_boxes))
    monkeypatch.setattr("pytorch_lightning.Trainer.fit", fit_on_meta)
    monkeypatch.setattr(torch, "autocast", lambda *_, **__: nullcontext())
    with pytest.raises(Stepped):
        fit(checked)
