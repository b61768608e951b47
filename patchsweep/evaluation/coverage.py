"""On a detector, the test images that have no box to attack."""

from collections.abc import Sequence

from patchsweep.attacks.base import Workbench
from patchsweep.data.example import Example
from patchsweep.errors import InputError


def check_some_have_boxes(bench: Workbench, examples: Sequence[Example], targets: Sequence[int]) -> None:
    for target, name in _wanted(bench, targets).items():
        if not any(len(bench.hosts([example], target)[0]) for example in examples):
            raise InputError(
                f"The victim finds no {name} in the {len(examples)} test images, so there is nothing to hide. "
                "Change the images or target.classes, or lower victim.confidence."
            )


def left_out_notes(bench: Workbench, examples: Sequence[Example], targets: Sequence[int]) -> list[str]:
    return [
        f"Left out, since the victim finds no {name} in them: {count} of {len(examples)} test images."
        for target, name in _wanted(bench, targets).items()
        if (count := sum(len(boxes) == 0 for boxes in bench.hosts(examples, target)))
    ]


def _wanted(bench: Workbench, targets: Sequence[int]) -> dict[int | None, str]:
    if not bench.victim.finds_boxes:
        return {}
    if bench.any_class or not targets:
        return {None: "object"}
    return {target: bench.victim.classes.names[target] for target in targets}
