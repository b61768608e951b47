"""One job on two CPU processes."""

import shlex

import pandas as pd
import pytest

from patchsweep.transforms.patch import Patch

pytestmark = pytest.mark.cluster

# Plain descent at a small rate keeps a step proportional to its gradient, which Adam's would not be.
DESCENT = ["attack.optimizer=sgd", "attack.batch_size=4", "test=as_trained", "~test.rotation", "~test.scale"]


def assert_same_fit(one, two, file):
    alone, shared = (Patch.load(outcome.folder / file) for outcome in (one, two))
    assert (shared.about["devices"], "devices" in alone.about) == (2, False)
    assert alone.pixels[:3].float().std() > 5
    assert (alone.pixels.int() - shared.pixels).abs().max() <= 1
    histories = (pd.read_parquet(outcome.folder / "history.parquet") for outcome in (one, two))
    pd.testing.assert_frame_equal(*histories, rtol=2e-3, atol=1e-5)


def test_two_processes_take_the_steps_of_one_with_a_translucent_banks_gamma(cli):
    settings = [*DESCENT, "attack=translucent", "attack.obtrusiveness=0.3", "attack.learning_rate=1", "attack.size=8"]
    settings += ["target.classes=[0,3]", "trainer.bank_size=2", "location=max_saliency", "attack.control_steps=1"]
    one = cli(*settings, "store=one", folder="alone")
    two = cli(*settings, "store=two", "trainer.devices=2", "trainer.strategy=ddp", folder="shared")
    assert (one.code, two.code) == (0, 0), two.err
    assert_same_fit(one, two, "patch-3.png")


def test_two_processes_take_the_steps_of_one_on_a_detector_and_save_checkpoints(detect):
    settings = ["attack.steps=27", "attack.learning_rate=0.02", "trainer.checkpoint_seconds=0", "attack.jitter=true"]
    one = detect(*settings, "store=one", folder="alone")
    two = detect(*settings, "store=two", "trainer.devices=2", folder="shared")
    assert (one.code, two.code) == (0, 0), two.err
    assert_same_fit(one, two, "patch-0.png")


def test_ddp_in_a_sweep_is_refused_with_the_command_to_use(cli):
    outcome = cli("-m", "transform.rotation_max=0,36", "trainer.devices=2")
    command = shlex.split(outcome.err.splitlines()[-1])
    assert outcome.code == 2 and command[:2] == ["patchsweep", "-m"] and command[-1] == "hydra/launcher=ray"
    assert "transform.rotation_max=0,36" in command and "trainer.devices=2" not in command
