"""Images that were attacked elsewhere, each paired with its clean original among the test images."""

from collections import defaultdict
from collections.abc import Sequence
from pathlib import PurePosixPath
from unicodedata import normalize

from torch import Tensor

from patchsweep.attacks.base import Attack, AttackResult, Perturbation
from patchsweep.attacks.per_image import PerImageAttack
from patchsweep.attacks.stand_in import Model
from patchsweep.data.example import Example, load_batch
from patchsweep.data.listing import every_image
from patchsweep.data.results import short_key
from patchsweep.data.splits import Splits
from patchsweep.errors import InputError, some_of
from patchsweep.runtime.privacy import PIXELS_OF
from patchsweep.runtime.settings import Runtime
from patchsweep.schema import UserPath
from patchsweep.tasks.base import Task
from patchsweep.transforms.threat import ThreatModel
from patchsweep.victims.base import Victim
from patchsweep.victims.preprocessing import LETTERBOX, Preprocessing

# JPEG noise stays under this, and another crop or a wrong partner does not.
DIFFERS = 16 / 255


class FolderAttack(Attack):
    root: UserPath

    def unused_settings(self, task: Task) -> tuple[str, ...]:
        return (*super().unused_settings(task), "scenario")

    def aware(self, task: Task) -> None:
        return None

    def for_tuning(self, task: Task) -> Attack:
        return PerImageAttack.parse({})

    def select(self, victim: Victim, splits: Splits) -> list[Example]:
        # Where one folder was split, a namesake among the fitting images may be the true original.
        roots, tested = {example.root for example in splits.test}, set(splits.test)
        fitting = [example for example in splits.train + splits.validation if example.root in roots]
        pairs, alone = pair_by_stem(self._attacked(victim), splits.test + fitting)
        alone += [attacked.name for clean, attacked in pairs.items() if clean not in tested]
        if alone:
            raise InputError(
                f"No test image has the file stem and subfolder of the attacked {some_of(alone, 3)}. Give the clean "
                "originals as data.test_root, where copies count once and data.max_images caps their number."
            )
        return [example for example in splits.test if example in pairs]

    def run(
        self, model: Model, threat: ThreatModel, targets: Sequence[int], splits: Splits, runtime: Runtime
    ) -> AttackResult:
        preprocessing, pairs = model.victim.preprocessing, pair_by_stem(self._attacked(model.victim), splits.test)[0]

        def apply(examples: Sequence[Example], images: Tensor, *_: object) -> tuple[Tensor, None]:
            return load_batch([pairs[example] for example in examples], preprocessing).to(images.device), None

        keys = {clean: short_key(attacked.identity) for clean, attacked in pairs.items()}
        notes = [
            "The attacked images were made elsewhere, so their step budget is unknown, they have no controls, and the "
            f"test grid does not apply. Tuning and any bound on their size assume scenario={threat.scenario}."
        ]
        perturbation = Perturbation("trained", None, {"folder": True}, keys, apply)
        return AttackResult([perturbation], notes, _warnings(pairs, preprocessing))

    def _attacked(self, victim: Victim) -> list[Example]:
        attacked = every_image(self.root, victim.image_size)
        if wrong := [e for e in attacked if not e.is_sized]:
            sizes = some_of((f"{e.name} ({' × '.join(map(str, e.size))})" for e in wrong), 3)
            raise InputError(
                f"The victim takes {' × '.join(map(str, victim.image_size))} px, and attack.root holds {sizes}. "
                "Resampling would weaken the attack: save the images at the victim's size, or set victim.input_size."
            )
        return attacked


def pair_by_stem(attacked: Sequence[Example], clean: Sequence[Example]) -> tuple[dict[Example, Example], list[str]]:
    """Return a map from clean to attacked images, and the attacked ones that have no partner.

    Stems repeat between class folders, so where both images lie in a subfolder, those must agree too.
    """
    by_stem = defaultdict(list)
    for example in clean:
        by_stem[_stem(example).name].append(example)
    pairs: dict[Example, Example] = {}
    alone = []
    for example in attacked:
        namesakes = by_stem[_stem(example).name]
        partners = [other for other in namesakes if _stem(other) == _stem(example)]
        partners = partners or [other for other in namesakes if "/" not in other.source or "/" not in example.source]
        if len(partners) > 1:
            raise InputError(
                f"The attacked image {example.name} could belong to {some_of((p.name for p in partners), 3)}. "
                "Give the clean images stems of their own, or lay both folders out alike."
            )
        if not partners:
            alone.append(example.name)
        elif (first := pairs.setdefault(partners[0], example)) is not example:
            raise InputError(
                f"{first.name} and {example.name} are both attacks on {partners[0].name}. "
                "Keep one set of attacks to a folder, and sweep over the folders: -m attack.root=first,second."
            )
    return pairs, alone


def _stem(example: Example) -> PurePosixPath:
    # macOS and Linux spell an accented file name differently.
    return PurePosixPath(normalize("NFC", example.source)).with_suffix("")


def _warnings(pairs: dict[Example, Example], preprocessing: Preprocessing) -> list[str]:
    def changed_share(pair: tuple[Example, Example]) -> Tensor:
        return (load_batch(pair, preprocessing).diff(dim=0).abs().amax(dim=1) > DIFFERS).float().mean()

    if not (unlike := [pair[1].name for pair in pairs.items() if changed_share(pair) > 1 / 4]):
        return []
    is_letterboxed = preprocessing.crop_mode == LETTERBOX
    framing = "the letterbox, centred between bars of grey 128" if is_letterboxed else "victim.crop_pct"
    return [
        "Unless its patch is very large, an attacked image has the wrong partner or another crop: check the names "
        f"and {framing}. {PIXELS_OF}{some_of(unlike, 3)} differ from the original's."
    ]
