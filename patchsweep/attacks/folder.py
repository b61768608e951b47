"""Images that were attacked elsewhere, each paired with its clean original among the test images."""

from collections import defaultdict
from collections.abc import Sequence
from pathlib import PurePosixPath
from unicodedata import normalize

from torch import Tensor

from patchsweep.attacks.base import AttackedImages, ImageAttack, Workbench
from patchsweep.attacks.per_image import PerImageAttack
from patchsweep.data.example import Example, load_batch
from patchsweep.data.listing import every_image
from patchsweep.errors import InputError, some_of
from patchsweep.privacy import PIXELS_OF
from patchsweep.schema import UserPath, shipped
from patchsweep.victims.preprocessing import LETTERBOX

# JPEG noise stays under this, and another crop or a wrong partner does not.
DIFFERS = 16 / 255


class FolderAttack(ImageAttack):
    ignored_settings = (*ImageAttack.ignored_settings, "scenario")
    on_detectors = True

    root: UserPath

    def rehearsal(self, bench: Workbench) -> ImageAttack:
        return PerImageAttack.parse(shipped("attack/per_image"))

    def select(self, bench: Workbench, examples: Sequence[Example]) -> list[Example]:
        # Where one folder was split, a namesake among the fitting images may be the true original.
        roots = {example.root for example in examples}
        fitting = [example for example in (*bench.examples, *bench.validation) if example.root in roots]
        pairs, alone = pair_by_stem(self._attacked(bench), [*examples, *fitting])
        tested = set(examples)
        alone += [attacked.name for clean, attacked in pairs.items() if clean not in tested]
        if alone:
            raise InputError(
                f"No test image has the file stem and subfolder of the attacked {some_of(alone, 3)}. Give the clean "
                "originals as data.test_root, where copies count once and data.max_images caps their number."
            )
        return [example for example in examples if example in pairs]

    def make(self, bench: Workbench, examples: Sequence[Example]) -> AttackedImages:
        return _Pairs(bench, pair_by_stem(self._attacked(bench), examples)[0])

    def describe(self, bench: Workbench) -> list[str]:
        note = "The attacked images were made elsewhere, so their step budget is unknown and they have no controls."
        if getattr(bench.defense, "dial", None):
            note += f" Tuning and any bound on the patch's size take them to be of scenario={bench.scenario}."
        return [note]

    def _attacked(self, bench: Workbench) -> list[Example]:
        attacked = every_image(self.root, bench.victim.image_size)
        if wrong := [e for e in attacked if not e.is_sized]:
            sizes = some_of((f"{e.name} ({' × '.join(map(str, e.size))})" for e in wrong), 3)
            raise InputError(
                f"The victim takes {' × '.join(map(str, bench.victim.image_size))} px, and attack.root holds {sizes}. "
                "Resampling would weaken the attack: save the images at the victim's size, or set victim.input_size."
            )
        return attacked


def pair_by_stem(attacked: Sequence[Example], clean: Sequence[Example]) -> tuple[dict[Example, Example], list[str]]:
    """Clean to attacked, and the attacked ones with no partner.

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


class _Pairs(AttackedImages):
    kinds = ("trained",)

    def __init__(self, bench: Workbench, pairs: dict[Example, Example]) -> None:
        self.preprocessing, self.pairs = bench.victim.preprocessing, pairs
        self.unlike: dict[str, None] = {}

    def versions(self, example: Example, clean: Tensor) -> list[Tensor]:
        [attacked] = load_batch([self.pairs[example]], self.preprocessing)
        if ((attacked - clean).abs().amax(dim=0) > DIFFERS).float().mean() > 1 / 4:
            self.unlike[self.pairs[example].name] = None
        return [attacked]

    def review(self) -> list[str]:
        if not self.unlike:
            return []
        is_letterboxed = self.preprocessing.crop_mode == LETTERBOX
        framing = "the letterbox, centred between bars of grey 128" if is_letterboxed else "victim.crop_pct"
        return [
            "Unless its patch is very large, an attacked image has the wrong partner or another crop: check the names "
            f"and {framing}. {PIXELS_OF}{some_of(self.unlike, 3)} differ from the original's."
        ]
