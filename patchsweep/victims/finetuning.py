"""Fitting a classifier to new classes: a new head, and then, if asked, every weight."""

import copy
import logging
from collections.abc import Sequence
from functools import partial
from typing import Annotated, Any, Literal

import pandas as pd
import torch
from pydantic import Field, PositiveFloat, PositiveInt
from safetensors.torch import load_file
from torch import Tensor, nn
from torch.nn import functional
from torch.utils.data import TensorDataset
from torchvision.transforms import Normalize

from patchsweep.data.example import Example, batches, load_batch
from patchsweep.data.splits import Splits
from patchsweep.errors import InputError
from patchsweep.runtime import layout
from patchsweep.runtime.checkpoints import Checkpoints
from patchsweep.runtime.devices import float32_arithmetic
from patchsweep.runtime.files import write_tensors
from patchsweep.runtime.hashing import digest
from patchsweep.runtime.settings import Runtime
from patchsweep.runtime.store import Entry, locked
from patchsweep.runtime.supervised import Supervised
from patchsweep.schema import Schema
from patchsweep.victims.classifier import Classifier

log = logging.getLogger(__name__)
# Raise this with any change to the code that alters a fine-tuned victim, so that the old ones are not reused.
METHOD_VERSION = 1
HEAD_EPOCHS, HEAD_PATIENCE, HEAD_RATE, HEAD_BATCH = 200, 10, 1e-3, 64


class Finetuning(Schema):
    """The `finetune` keys. All but `mode` are for the whole model; a head takes seconds, and needs no tuning."""

    mode: Literal["head", "full"]
    epochs: PositiveInt
    patience: PositiveInt
    batch_size: Annotated[int, Field(gt=0, le=4096)]
    learning_rate: PositiveFloat

    def fit(
        self, victim: Classifier, splits: Splits, classes: int, runtime: Runtime
    ) -> tuple[dict[str, Tensor], pd.DataFrame]:
        """Return the weights, and one row per epoch."""
        store, seed, trainer = runtime.store, runtime.seed, runtime.trainer
        recipe = {
            "method": METHOD_VERSION,
            "victim": victim.fingerprint,
            "images": digest([[(e.identity, e.label) for e in part] for part in (splits.train, splits.validation)]),
            "classes": classes,
            "seed": seed,
            "whole": self.model_dump() | {"precision": trainer.arithmetic} if self.mode == "full" else None,
        }
        entry = Entry(store, "victims", recipe)
        checkpoints = Checkpoints(store, [entry], trainer.checkpoint_seconds, "epochs")
        with locked([entry]):
            if entry.is_intact():
                log.info("Victim: from the store")
            else:
                model = with_head(victim, classes).to(trainer.device)
                epochs = _fit_head(model, victim, splits, runtime).assign(stage="head")
                if self.mode == "full":
                    # In eval mode: the head was fitted to the features that BatchNorm's stored statistics give.
                    network = nn.Sequential(
                        Normalize(victim.preprocessing.mean, victim.preprocessing.std), model
                    ).eval()
                    training = _Classification(
                        network.requires_grad_(), self.learning_rate, epochs.validation_loss.min()
                    )
                    later = training.learn(
                        *(splits.train, splits.validation, trainer),
                        batch_size=self.batch_size,
                        max_epochs=self.epochs,
                        patience=self.patience,
                        seed=seed,
                        checkpoints=checkpoints,
                        collate=partial(_collated, victim),
                        label="Fine-tuning",
                    )
                    epochs = pd.concat([epochs, later.assign(stage="full")])
                with entry.writing() as folder:
                    write_tensors(folder / layout.VICTIM, model.state_dict(), {})
                    epochs.to_parquet(folder / layout.EPOCHS, index=False)
            checkpoints.discard()
        return load_file(entry.folder / layout.VICTIM), pd.read_parquet(entry.folder / layout.EPOCHS)


def with_head(victim: Classifier, classes: int) -> Any:
    """Return a copy of the victim's timm model with an untrained head."""
    model: Any = copy.deepcopy(victim.original)
    model.reset_classifier(classes)
    if not isinstance(model.get_classifier(), nn.Linear | nn.Conv2d):
        raise InputError(f"{victim.name} has no single last layer to replace. Fine-tune another victim.name.")
    return model.eval()


class _Classification(Supervised):
    def loss_and_classes(self, outputs: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
        return functional.cross_entropy(outputs, labels), outputs.argmax(dim=1)


def _labels(examples: Sequence[Example]) -> Tensor:
    return torch.tensor([example.label for example in examples])


def _collated(victim: Classifier, examples: Sequence[Example]) -> tuple[Tensor, Tensor]:
    return load_batch(examples, victim.preprocessing).contiguous(memory_format=victim.memory_format), _labels(examples)


def _fit_head(model: Any, victim: Classifier, splits: Splits, runtime: Runtime) -> pd.DataFrame:
    """Fit the head on features that are computed once. Their standardisation is folded into the weights."""
    head = model.get_classifier()
    features = _head_inputs(model, victim, splits.train + splits.validation, runtime)
    count = len(splits.train)
    centre = features[:count].mean(dim=0)
    spread = (features[:count] - centre).square().mean().sqrt().clamp(min=1e-12)
    standard = (features - centre) / spread
    linear = nn.Linear(features.shape[1], len(head.weight))
    for parameter in linear.parameters():
        nn.init.zeros_(parameter)
    epochs = _Classification(linear, HEAD_RATE).learn(
        TensorDataset(standard[:count], _labels(splits.train)),
        TensorDataset(standard[count:], _labels(splits.validation)),
        runtime.trainer.on_cpu(),
        batch_size=HEAD_BATCH,
        max_epochs=HEAD_EPOCHS,
        patience=HEAD_PATIENCE,
        seed=runtime.seed,
    )
    with torch.no_grad():
        head.weight.copy_((linear.weight / spread).view_as(head.weight))
        head.bias.copy_(linear.bias - linear.weight @ centre / spread)
    return epochs


def _head_inputs(model: Any, victim: Classifier, examples: Sequence[Example], runtime: Runtime) -> Tensor:
    head, features = model.get_classifier(), []
    victim.to(head.weight.device)
    keep = head.register_forward_pre_hook(lambda _, inputs: features.append(inputs[0].flatten(1).cpu()))
    bar = runtime.progress("Computing features", len(examples))
    with keep, torch.no_grad(), float32_arithmetic(), bar:
        for batch, images in batches(examples, victim.preprocessing):
            model(victim.normalised(images.to(victim.device)))
            bar.update(len(batch))
    return torch.cat(features)
