"""The code agrees with PyTorch's settings, CUDA, Ray, Slurm and Windows, as far as one Linux CPU can show."""

import io
import os
import subprocess
import sys
import warnings
from types import SimpleNamespace

import pytest
import threadpoolctl
import timm
import torch
from omegaconf import OmegaConf
from torch import fx, nn

import patchsweep
from patchsweep.cli import checks, launchers
from patchsweep.errors import InputError
from patchsweep.evaluation.evaluator import Evaluator
from patchsweep.runtime import devices
from patchsweep.runtime import settings as trainer_module
from patchsweep.runtime.settings import TrainerSettings
from patchsweep.victims import frozen_conv
from patchsweep.victims.prepare import prepare
from tests.conftest import composed, write_photo
from tests.test_formats import FORMAT_1

# PyTorch's precision settings are global, and cannot all be put back to their defaults, so they get their own process.
PRECISION_SCRIPT = """
import torch
from torch import backends
from patchsweep.runtime.devices import float32_arithmetic, without_cudnn

def state():
    parts = (backends, backends.cuda.matmul, backends.cudnn.conv, backends.mkldnn.matmul)
    found = [part.fp32_precision for part in parts]
    older = (lambda: backends.cudnn.allow_tf32, lambda: backends.cuda.matmul.allow_tf32)
    for read in (torch.get_float32_matmul_precision, *older):
        try:
            found.append(read())
        except RuntimeError:
            found.append("raises")
    return found

for setting in [
    "pass",
    "backends.fp32_precision = 'tf32'",
    "backends.fp32_precision = 'ieee'",
    "backends.fp32_precision = 'none'; backends.cudnn.conv.fp32_precision = 'ieee'",
    "backends.cuda.matmul.fp32_precision = 'tf32'",
    "backends.cudnn.allow_tf32 = False; backends.cuda.matmul.allow_tf32 = True",
    "torch.set_float32_matmul_precision('medium')",
]:
    exec(setting)
    before = state()
    with float32_arithmetic(tf32=True), without_cudnn():
        with float32_arithmetic():
            assert state()[1:] == ["ieee", "ieee", "ieee", "highest", False, False], (setting, state())
        assert state()[1:] == ["tf32", "tf32", "ieee", "high", True, True], (setting, state())
    assert state() == before, (setting, before, state())
print("done")
"""


def test_the_callers_precision_settings_work_and_are_as_before_afterwards():
    outcome = subprocess.run([sys.executable, "-c", PRECISION_SCRIPT], capture_output=True, text=True, check=False)
    assert outcome.stdout == "done\n", outcome.stderr


def test_a_defense_scores_in_float32_under_the_callers_autocast(saved_defense, tmp_path):
    files = [write_photo(tmp_path / f"{seed}.png", seed) for seed in range(100, 104)]
    plain = patchsweep.load_defense(saved_defense)
    expected = plain(images := plain.read(*files))
    with torch.autocast("cpu", torch.bfloat16):
        found = patchsweep.load_defense(saved_defense)(images)
        assert torch.is_autocast_enabled("cpu")
    assert torch.equal(found.score, expected.score) and torch.equal(found.recovered, expected.recovered)


def test_a_patch_takes_its_placement_as_tensors_that_numpy_cannot_read():
    patch, images = patchsweep.load_patch(FORMAT_1 / "patch-1.png"), torch.zeros(2, 3, 32, 32)
    tensors = {"scale": torch.tensor(0.5, dtype=torch.bfloat16), "angle": torch.tensor([0.0, 30], requires_grad=True)}
    assert torch.equal(patch.apply(images, **tensors), patch.apply(images, scale=0.5, angle=[0, 30]))
    with pytest.raises(InputError, match="one value or 2"):
        patch.apply(images, scale=[0.1, 0.2, 0.3])


@pytest.fixture
def forgets_gpu():
    devices.gpu_problem.cache_clear()
    yield
    devices.gpu_problem.cache_clear()


def test_a_gpu_without_kernels_is_not_used_and_the_terminal_says_why(cli, monkeypatch, forgets_gpu):
    def ones(*size, ones=torch.ones, **options):
        if options.get("device") == "cuda":
            raise RuntimeError("CUDA error: no kernel image is available")
        return ones(*size, **options)

    with monkeypatch.context() as broken:
        broken.setattr(torch.cuda, "is_available", lambda: True)
        broken.setattr(torch, "ones", ones)
        devices.gpu_problem()
    outcome = cli("trainer.accelerator=auto")
    assert outcome.code == 0 and "Device: CPU" in outcome.err and "no kernel image" in outcome.err
    assert "no kernel image" in cli("trainer.accelerator=gpu").err


def test_an_old_driver_is_named(monkeypatch, forgets_gpu):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: warnings.warn("The driver is too old", stacklevel=1))
    assert "driver is too old" in TrainerSettings.parse(composed()["trainer"]).describe_device()


def test_batches_are_sized_by_what_other_jobs_leave_free(monkeypatch):
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda: (8 * 2**30, 80 * 2**30))
    assert TrainerSettings.parse(composed()["trainer"]).images_at_once(2**28) == 16


@pytest.mark.parametrize(("fitting", "code", "tried"), [(4, 0, [16, 8, 4]), (0, 1, [16, 8, 4, 2, 1, 1, 1, 1, 1])])
def test_a_job_that_runs_out_of_memory_goes_on_in_smaller_batches(cli, monkeypatch, fitting, code, tried):
    sizes = []

    def records(self, *arguments, records=Evaluator.run):
        sizes.append(self.batch_size)
        if self.batch_size > fitting:
            raise torch.OutOfMemoryError("CUDA out of memory")
        return records(self, *arguments)

    monkeypatch.setattr(Evaluator, "run", records)
    outcome = cli()
    assert (outcome.code, sizes) == (code, tried) and outcome.err.count("1 to fit") == 1


def test_the_launching_process_leaves_the_gpu_to_the_jobs(colour_overrides, tmp_path, monkeypatch):
    monkeypatch.setattr(trainer_module, "gpu_problem", lambda: pytest.fail("The GPU was touched"))
    jobs = [{"settings": composed(*colour_overrides, "trainer.accelerator=auto", f"store={tmp_path}"), "choices": {}}]
    assert checks.checked_parts(jobs, launchers.Ray(OmegaConf.create())) == [[]]
    assert jobs[0]["settings"]["trainer"]["accelerator"] == "auto"


class Moving(nn.Sequential):
    def forward(self, images):
        return super().forward(images.to(self[1].running_mean.device))


def test_a_traced_graph_that_names_the_cpu_is_not_used():
    layers = (nn.Conv2d(3, 4, 8), nn.BatchNorm2d(4), nn.Flatten())
    assert isinstance(prepare(nn.Sequential(*layers), (3, 8, 8), lambda outputs: outputs), fx.GraphModule)
    assert (
        prepare(Moving(*layers), (3, 8, 8), lambda outputs: outputs)
        .to("meta")(torch.zeros(1, 3, 8, 8, device="meta"))
        .is_meta
    )


@pytest.mark.parametrize("change", ["gone", "other arguments", "other results"])
def test_another_pytorchs_private_operators_give_the_plain_convolutions(monkeypatch, change):
    class Operators:
        def __getattr__(self, name):
            real = getattr(torch.ops.mkldnn, name)
            if name != "_convolution_transpose_pointwise":  # Only a backward pass needs this one.
                return real
            if change == "gone":
                raise AttributeError(name)
            return (lambda: None) if change == "other arguments" else lambda *arguments: -real(*arguments)

    def count():
        model = prepare(timm.create_model("test_resnet"), (3, 32, 32), lambda outputs: outputs)
        return sum(isinstance(module, frozen_conv.FrozenConv) for module in model.modules())

    assert count() > 0 or not torch.backends.mkldnn.is_available()
    monkeypatch.setattr(frozen_conv, "ONEDNN", Operators())
    assert count() == 0


@pytest.mark.parametrize(("chip", "gpus", "threads"), [("M2-Pro", 0, 2), ("H100", 1, 8), ("M60", 1, 8)])
def test_an_apple_gpu_does_not_make_rays_jobs_take_turns(monkeypatch, chip, gpus, threads):
    node = {"Alive": True, "Resources": {"CPU": 8, "GPU": 1, f"accelerator_type:{chip}": 1}}
    monkeypatch.setattr(launchers.Ray, "_connect", lambda *_: SimpleNamespace(nodes=lambda: [node]))
    monkeypatch.delenv("OMP_NUM_THREADS", raising=False)
    ray = launchers.Ray(OmegaConf.create({"ray": {"init": {}, "remote": {}}}))
    assert ray.start("0", [{"accelerator": "auto", "threads": None}] * 4) == threads
    assert ray.config.ray.remote.num_gpus == gpus


def test_slurm_jobs_inherit_nothing_of_an_enclosing_allocation(monkeypatch):
    variables = {"SLURM_NTASKS": "8", "SLURM_MEM_PER_CPU": "1", "SLURM_CONF": "slurm.conf", "SBATCH_ACCOUNT": "lab"}
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    monkeypatch.setattr(launchers.shutil, "which", lambda name: name)
    monkeypatch.setattr(launchers.Slurm, "_ask", lambda *_: SimpleNamespace(returncode=0, stdout=""))
    slurm = launchers.Slurm(OmegaConf.create({"name": "job", "cpus_per_task": 1}))
    slurm.start("0", [{}])
    assert variables.keys() & os.environ.keys() == {"SLURM_CONF", "SBATCH_ACCOUNT"}
    slurm.stop(interrupted=False)
    assert variables.items() <= dict(os.environ).items()


def test_output_in_a_windows_code_page_takes_any_character(cli, monkeypatch):
    monkeypatch.setattr(sys, "stdout", stream := io.TextIOWrapper(io.BytesIO(), "cp1252", write_through=True))
    assert cli("attack=translucent").code == 0 and rb"The \u03b3 schedule" in stream.buffer.getvalue()


@pytest.mark.parametrize(("has_nccl", "backend"), [(True, "nccl"), (False, "gloo")])
def test_ddp_does_without_nccl_where_there_is_none(monkeypatch, has_nccl, backend):
    monkeypatch.setattr(trainer_module, "gpu_problem", lambda: None)
    monkeypatch.setattr(torch.distributed, "is_nccl_available", lambda: has_nccl)
    assert TrainerSettings.parse(composed("trainer.devices=2")["trainer"]).backend == backend


@pytest.mark.skipif(sys.platform != "linux", reason="NumPy may use the system's own BLAS")
def test_a_jobs_thread_limit_reaches_numpys_blas():
    assert any("numpy" in pool["filepath"] for pool in threadpoolctl.threadpool_info() if pool["user_api"] == "blas")
