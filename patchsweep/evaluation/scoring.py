"""From a model's stored outputs to the records: whether each attack counts, and whether it succeeded."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from patchsweep.attacks.base import UNTRAINED, Perturbation
from patchsweep.data.example import Example
from patchsweep.data.results import short_key
from patchsweep.defenses.base import DefendedModel
from patchsweep.defenses.none import Undefended
from patchsweep.evaluation.evaluator import Evaluator, Trial
from patchsweep.metrics.records import SCHEMA
from patchsweep.transforms.axes import Cell
from patchsweep.transforms.placement import Placements
from patchsweep.transforms.ranges import Support
from patchsweep.transforms.threat import ThreatModel
from patchsweep.victims.clean import clean_predictions, references

Columns = dict[str, Any]
ATTACKS = ("trained", "aware")
# The records' columns for the clean image, by their twins for the attacked one.
OF_CLEAN = {
    "prediction": "clean_defended_prediction",
    **{name: f"clean_{name}" for name in ("recovered_prediction", "score", "flagged", "by_dial")},
}
# The clean images do not depend on any range.
NO_RANGES = Support((0, 0), (1, 1))


def records(
    evaluator: Evaluator,
    undefended: Undefended,
    perturbations: Sequence[Perturbation],
    cells: Mapping[Cell, Support],
    threat: ThreatModel,
    *,
    certify: bool = False,
    worst: bool = False,
) -> Iterator[pa.Table]:
    """Yield the records of one perturbation at a time. `worst` asks for those rows even of a single attack."""
    model, examples = evaluator.model, evaluator.examples
    task = model.victim.task
    clean = _clean_columns(evaluator, [one.target for one in perturbations], threat)
    if certify and model.can_certify(threat):
        clean["certified"] = evaluator.certified()
    trials = _trials(perturbations, cells, model)
    stored = evaluator.run(list(trials))
    stored_own = stored if model.gives_undefended else replace(evaluator, model=undefended).run(list(trials))
    attacks = Counter(one.target for one in perturbations if one.kind in ATTACKS)
    waiting: dict[int | None, dict[str, pa.Table]] = defaultdict(dict)
    for trial, subjects in trials.items():
        rows, tables = stored[trial].read(), defaultdict(list)
        own = _column(rows if stored_own is stored else stored_own[trial].read(), "undefended", task.prediction_type)
        for number, cell in enumerate(trial.cells):
            span = (number * len(examples), len(examples))
            outputs = _outputs(model, rows.slice(*span), clean["clean_prediction"], trial.asks_all_values(cell))
            columns = clean | outputs | {"undefended_prediction": own.slice(*span)}
            columns |= {axis.column: [value] * len(examples) for axis, value in cell}
            predictions = {name: values for name, values in columns.items() if name.endswith("prediction")}
            columns |= task.columns(
                predictions, clean["label"], [trial.perturbation.objects.get(example) for example in examples]
            )
            columns |= {name: task.outcomes(values, clean["clean_prediction"]) for name, values in predictions.items()}
            for subject in subjects:
                tables[subject].append(_scored(columns, subject, model))
        for subject, parts in tables.items():
            yield (table := pa.concat_tables(parts))
            if subject.kind in ATTACKS and (worst or attacks[subject.target] > 1):
                waiting[subject.target][subject.kind] = table
                if len(waiting[subject.target]) == attacks[subject.target]:
                    rivals = [one for _, one in sorted(waiting.pop(subject.target).items())]
                    # An attacker chooses before a random defense draws, and so cannot pick each image's lucky one.
                    yield _worst(rivals, together=len(examples) if model.is_random else 1)


def _worst(tables: Sequence[pa.Table], together: int) -> pa.Table:
    """Take each `together` rows from the attack that does them most harm. The tables have the same images and cells."""

    def harm(table: pa.Table) -> np.ndarray:
        right, success = (table[name].cast(pa.int32()).fill_null(0).to_numpy() for name in ("right_answers", "success"))
        return (success - 2 * right).reshape(-1, together).sum(axis=1)

    count = len(tables[0])
    chosen = np.argmax(list(map(harm, tables)), axis=0).repeat(together)
    rows = pa.concat_tables(tables).take(chosen * count + np.arange(count))
    return rows.set_column(SCHEMA.get_field_index("patch"), "patch", pa.array(["worst"] * count))


def _trials(
    perturbations: Sequence[Perturbation], cells: Mapping[Cell, Support], model: DefendedModel
) -> dict[Trial, list[Perturbation]]:
    """Group the perturbations that have the same pixels, as the controls of many targets do."""
    groups = defaultdict(list)
    for one in perturbations:
        groups[short_key(one.recipe, list(one.keys.values()))].append(one)

    def trial(group: list[Perturbation]) -> Trial:
        # A defense would spend most of its time on the noise, and the undefended job has the controls' curves.
        is_everywhere = isinstance(model, Undefended) or any(one.kind not in UNTRAINED for one in group)
        return Trial(group[0], cells if is_everywhere else {(): cells[()]}, any(one.kind == "trained" for one in group))

    return {trial(group): group for group in groups.values()}


def _clean_columns(evaluator: Evaluator, targets: Sequence[int | None], threat: ThreatModel) -> Columns:
    model, examples = evaluator.model, evaluator.examples
    task, own = model.victim.task, clean_predictions(model.victim, examples, evaluator.runtime)
    columns: Columns = {
        "image": pa.array([example.name for example in examples]),
        "source": pa.array([example.photograph for example in examples]),
        "label": pa.array([example.label for example in examples], pa.int32()),
        "clean_prediction": (clean := task.to_arrow(own)),
    }
    if isinstance(model, Undefended):
        return columns | {"clean_defended_prediction": clean}
    # Trying every value is costly, and an image that nothing can attack is on no trade-off curve.
    truths = references(model.victim, examples, evaluator.runtime)
    has_curve = [any(task.can_patch(one, target, threat) for target in set(targets)) for one in truths]
    trials = [
        Trial(unattacked([e for e, is_on in zip(examples, has_curve, strict=True) if is_on == on]), {(): NO_RANGES}, on)
        for on in (True, False)
    ]
    first, second = (
        _outputs(model, one.read(), clean, trial.all_values) for trial, one in evaluator.run(trials).items()
    )
    return columns | {name: pc.if_else(has_curve, first[twin], second[twin]) for twin, name in OF_CLEAN.items()}


def unattacked(examples: Sequence[Example]) -> Perturbation:
    keys = {example: short_key(example.identity) for example in examples}
    return Perturbation("clean", None, {}, keys, lambda _batch, images, *_: (images, None))


def _outputs(model: DefendedModel, rows: pa.Table, clean: pa.Array, all_values: bool) -> Columns:
    """Return the records' columns at the model's hyperparameter value, with predictions as the task gives them."""
    task, score = model.victim.task, _column(rows, "score", pa.float64())
    by_value = _column(rows, "by_value", pa.list_(task.prediction_type))
    columns = {
        "prediction": pc.list_element(by_value, model.values.index(model.value) if all_values else 0),
        "recovered_prediction": _column(rows, "if_flagged", task.prediction_type),
        "recovery_passes": _column(rows, "passes", pa.int32()),
        "score": score,
        "flagged": pc.greater(score, pa.scalar(model.threshold, pa.float64())),
        "by_dial": pa.nulls(len(rows), SCHEMA.field("by_dial").type),
        **{name: _column(rows, name, pa.float32()) for name in Placements._fields},
    }
    if all_values and model.defense.candidates:
        outcomes = task.outcomes(pc.list_flatten(by_value), clean.take(pc.list_parent_indices(by_value)))
        offsets = pa.array([0, *pc.list_value_length(by_value).fill_null(0).to_numpy().cumsum()], pa.int32())
        columns["by_dial"] = pa.ListArray.from_arrays(offsets, outcomes, mask=by_value.is_null())
    return columns | ({"attacked_digest": _column(rows, "digest", pa.string())} if all_values else {})


def _column(rows: pa.Table, name: str, kind: pa.DataType) -> pa.Array:
    return rows[name].combine_chunks().cast(kind) if name in rows.column_names else pa.nulls(len(rows), kind)


def _scored(columns: Columns, subject: Perturbation, model: DefendedModel) -> pa.Table:
    outcome, count = columns["prediction"], len(columns["prediction"])
    counts, is_fooled = model.victim.task.score(outcome, columns["clean_prediction"], columns["label"], subject.target)
    eligible = pc.and_(counts, outcome.is_valid())
    about = {"patch": subject.kind, "target": subject.target, "obtrusiveness": subject.obtrusiveness}
    columns = columns | {name: [value] * count for name, value in about.items()}
    columns |= {"eligible": eligible, "success": pc.and_kleene(eligible, is_fooled)}
    return pa.table({field.name: pa.nulls(count, field.type) for field in SCHEMA} | columns, schema=SCHEMA)
