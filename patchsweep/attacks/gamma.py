"""Callbacks that drive γ, the weight of obtrusiveness in the loss, for each patch of a bank."""

from collections.abc import Sequence
from typing import Any

import torch
from pytorch_lightning import Callback
from torch import Tensor


class GammaControl(Callback):
    """Holds one state per patch, which Lightning saves and restores with a checkpoint."""

    def __init__(self, **state: Tensor) -> None:
        self.state = state

    def gamma(self) -> Tensor:
        raise NotImplementedError

    def update(self, loss: Tensor, obtrusiveness: Tensor) -> None:
        """Take in one step's (K,) cross-entropy and mean opacity."""
        raise NotImplementedError

    def on_train_start(self, trainer: Any, bank: Any) -> None:
        self.state = {name: value.to(bank.device) for name, value in self.state.items()}

    def on_train_batch_start(self, trainer: Any, bank: Any, batch: Any, batch_idx: int) -> None:
        bank.gamma = self.gamma()

    def on_before_backward(self, trainer: Any, bank: Any, loss: Tensor) -> None:
        self.update(*(bank.curves[name][trainer.global_step] for name in ("loss", "obtrusiveness")))

    def state_dict(self) -> dict[str, Any]:
        return dict(self.state)

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self.state = dict(state_dict)


class GammaSchedule(GammaControl):
    """The paper's curriculum: the next, lower γ once the cross-entropy has stayed low.

    The total loss is not what is watched, since the penalty alone can keep that above the threshold for ever.
    """

    def __init__(self, count: int, values: Sequence[float], threshold: float, patience: int) -> None:
        super().__init__(stage=torch.zeros(count, dtype=torch.long), streak=torch.zeros(count, dtype=torch.long))
        self.values, self.threshold, self.patience = torch.tensor(values), threshold, patience

    def on_train_start(self, trainer: Any, bank: Any) -> None:
        super().on_train_start(trainer, bank)
        self.values = self.values.to(bank.device)

    def gamma(self) -> Tensor:
        return self.values[self.state["stage"]]

    def update(self, loss: Tensor, obtrusiveness: Tensor) -> None:
        streak = (self.state["streak"] + 1) * (loss < self.threshold)
        advance = streak >= self.patience
        self.state = {
            "stage": (self.state["stage"] + advance).clamp(max=len(self.values) - 1),
            "streak": streak * ~advance,
        }


class GammaBudget(GammaControl):
    """Moves γ in small multiplicative steps until the mean opacity meets a budget.

    A faint patch learns slowly, so the aim glides from the starting opacity to the budget over the first steps. γ
    follows the relative miss, and also its change, which damps the swing that the mask's inertia causes.
    """

    START, LIMITS = 10.0, (1e-2, 1e6)
    MISS_GAIN, CHANGE_GAIN, LARGEST_STEP, AMPLE_GLIDE = 0.3, 3.0, 0.2, 160

    def __init__(self, count: int, budget: float, start: float, glide_steps: int) -> None:
        super().__init__(gamma=torch.full((count,), self.START), miss=torch.zeros(count), step=torch.tensor(0))
        self.budget, self.start, self.glide_steps = budget, start, glide_steps
        # A short fit has fewer steps in which to find its γ.
        self.miss_gain = self.MISS_GAIN * min(5, max(1, self.AMPLE_GLIDE / glide_steps))

    def gamma(self) -> Tensor:
        return self.state["gamma"]

    def update(self, loss: Tensor, obtrusiveness: Tensor) -> None:
        glided = (self.state["step"] / self.glide_steps).clamp(max=1)
        miss = obtrusiveness / (self.start * (self.budget / self.start) ** glided) - 1
        change = self.miss_gain * miss + self.CHANGE_GAIN * (miss - self.state["miss"])
        factor = change.clamp(-self.LARGEST_STEP, self.LARGEST_STEP).exp()
        self.state = {
            "gamma": (self.gamma() * factor).clamp(*self.LIMITS),
            "miss": miss,
            "step": self.state["step"] + 1,
        }
