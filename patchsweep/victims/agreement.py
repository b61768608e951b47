"""Refusing annotations that a detector's clean boxes contradict, since every figure would then be near zero."""

from collections import Counter

from torchvision.ops import box_iou

from patchsweep.data.splits import Splits
from patchsweep.errors import InputError
from patchsweep.runtime.settings import Runtime
from patchsweep.transforms.boxes import CLASS, CORNERS, MATCHING_IOU, as_boxes
from patchsweep.victims.base import Victim
from patchsweep.victims.clean import clean_predictions

MOST_IMAGES, FEWEST_BOXES, USUAL_LIMIT = 256, 10, 0.2


def check_agreement(victim: Victim, splits: Splits, limit: float | None, runtime: Runtime) -> None:
    """Judge the victim's boxes that have an annotated class, or that lie on an annotated object."""
    examples = [e for e in splits.test + splits.validation + splits.train if e.objects is not None][:MOST_IMAGES]
    if not examples:
        return
    if not (annotated := {box.label for example in examples for box in example.objects or ()}):
        raise InputError("The annotations hold no object. Check their paths, or add data.labels=false.")
    if limit == 0:
        return
    right, judged, confused = 0, 0, Counter[tuple[int, int]]()
    for example, boxes in zip(examples, clean_predictions(victim, examples, runtime), strict=True):
        truth = as_boxes([[*box[:4], 1, box.label] for box in example.objects or ()])
        corners = victim.preprocessing.in_photograph(boxes[:, CORNERS], *example.size)
        for index, overlaps in zip(boxes[:, CLASS].long().tolist(), box_iou(corners, truth[:, CORNERS]), strict=True):
            labels = truth[overlaps >= MATCHING_IOU, CLASS].long().tolist()
            right, judged = right + (index in labels), judged + (index in annotated or bool(labels))
            confused.update((label, index) for label in labels if index not in labels)
    limit = USUAL_LIMIT if limit is None else limit
    override = "If both are as you use them, set victim.min_accuracy=0."
    if judged == 0 and len(examples) >= FEWEST_BOXES:
        raise InputError(
            f"{victim.name} finds none of the annotated objects in {len(examples)} images. Check its weights, "
            f"victim.mean, victim.std and victim.confidence.\n{override}"
        )
    if judged >= FEWEST_BOXES and right < limit * judged:
        cause = "The boxes may be in another layout than their format's, or belong to other images."
        if confused.total() > (judged - right) / 3:
            label, found = (victim.classes.names[index] for index in confused.most_common(1)[0][0])
            cause = f"It finds {found} where they say {label}, so the class ids or victim.class_names may be off."
        raise InputError(
            f"Only {right} of {judged} clean boxes of {victim.name} agree with the annotations. {cause}\n{override}"
        )
