"""What the loop gives the model, beside what our examples would."""

from collections.abc import Sequence
from functools import partial
from itertools import cycle, islice
from typing import Any

from sgd_dynamics.objective.data.batch import Batch
from sgd_dynamics.objective.data.trees import tensors
from sgd_dynamics.objective.random_streams import stream_states
from sgd_dynamics.tracker.frames import holds_a_generator, tensors_in
from sgd_dynamics.tracker.loop_check import inputs, preparation, words
from sgd_dynamics.tracker.loop_check.calls import Call
from sgd_dynamics.tracker.loop_check.census import Look
from sgd_dynamics.tracker.loop_check.evidence import (
    FEWEST_DRAWS,
    INPUT_BATCHES,
    Evidence,
)
from sgd_dynamics.tracker.loop_check.findings import PREPARE, Mismatch
from sgd_dynamics.tracker.loop_check.index import index_of
from sgd_dynamics.tracker.loop_check.replay import Trial

MOST_BATCHES, OWN_ROWS = 512, 4
DRAWN_BYTES = 2**26


def first_trial(step: Evidence) -> Trial:
    compared = step.loss.groups[:MOST_BATCHES] if step.calls and step.first else []
    if ours := _first_calls(step, compared):
        require_alike(step, step.calls[0].inputs, [call.inputs for call in ours[:INPUT_BATCHES]])
        firsts = [tensors(call.inputs)[:1] for call in (step.calls[0], *ours)]
        if all(firsts) and not _may_scale_batches(step):
            theirs, *known = (tensor for (tensor,) in firsts)
            held, n = step.calls[0].variables, step.loss.data.examples.population
            step.findings.preparation = preparation.find(theirs, known, held, n)
    try:
        return step.replay.trial(step.groups[0].data)
    except (RuntimeError, ValueError, TypeError, IndexError) as error:
        kinds = [inputs.kinds(call.inputs) for call in (*step.calls[:1], *ours[:1])]
        if len(set(kinds)) < 2 or len(set(map(len, kinds))) > 1:
            raise
        raise Mismatch(
            f"The loop gives the model {', '.join(kinds[0])}, but the data gives it "
            f"{', '.join(kinds[1])}, on which it fails. {PREPARE}"
        ) from error


def _first_calls(step: Evidence, groups: Sequence[Batch]) -> list[Call]:
    """If `forward` draws random numbers, it may change a whole batch, and not every time."""
    device = step.loss.trained[0].device
    before = stream_states(device)
    calls = step.replay.first_calls([group.data for group in groups])
    if calls and stream_states(device) != before:
        count = min(INPUT_BATCHES, DRAWN_BYTES // max(groups[0].nbytes, 1))
        groups = list(islice(cycle(groups), max(count, len(groups))))
        calls += step.replay.first_calls([group.data for group in groups[len(calls) :]])
        step.findings.direct = all(map(partial(_gets_our_rows, step), calls, groups))
    return calls


def _gets_our_rows(step: Evidence, call: Call, group: Batch) -> bool:
    look = Look.at(step.loss, group.size, [], tensors(call.inputs))
    return not look or look.given == group.size


def _may_scale_batches(step: Evidence) -> bool:
    """Whether the data's own augmentation may draw once for a batch, and we hold few such draws."""
    examples = step.loss.data.examples
    return examples.augmented and (examples.design_effect > 1 or len(step.groups) < FEWEST_DRAWS)


def look_for_our_examples(step: Evidence, ours: Trial) -> None:
    step.findings.direct &= all(_gets_our_rows(step, call, step.groups[0]) for call in ours.calls)
    for portion in step.portions:
        call = portion.calls[0] if portion.calls else None
        if call and not (step.by_rows and call.rows):
            continue
        held = tensors_in(call.variables if call else portion.variables)
        rows, given = (call.rows or 0, tensors(call.inputs)) if call else (step.size, [])
        if look := Look.at(step.loss, rows, held, given * step.findings.direct):
            step.findings.looks.append(tuple(look))
            step.findings.unchanged = (look.given or 0) >= max(2, look.due / 2)


def look_for_a_fixed_change(step: Evidence, matched: bool) -> None:
    """The model gets none of our rows. Or it is not seen, and our rows do not fit."""
    if not (looks := [Look(*look) for look in step.findings.looks]):
        return
    if looks[-1].given and _lacks_a_row(step, looks[-1]) and not holds_a_generator():
        step.findings.alters_some = True
        step.findings.doubt = words.SOME_ROWS
    unfit = not (step.calls or matched) and bool(looks[-1].places) and bool(step.trials)
    if (looks[-1].given == 0 or unfit) and not holds_a_generator():
        step.findings.fixed_change = not unfit or step.is_deterministic()


def _lacks_a_row(step: Evidence, look: Look) -> bool:
    """Whether the model was given all of the loop's batch but for a few of our rows."""
    index, call = index_of(step.loss.data.examples), step.calls[0]
    held = (t for t in tensors_in(call.variables) if index.may_hold(t, call.rows or 0))
    raw = (set(index.found(t)) for t in held)
    whole = index.share == 1 and look.given != call.rows
    return whole or any(places > set(look.places) for places in raw)


def require_alike(step: Evidence, theirs: Any, ours: Sequence[Any]) -> None:
    index = index_of(examples := step.loss.data.examples)
    if examples.augmented and len(ours) < FEWEST_DRAWS:
        return
    # In sorted data the first batch is the most extreme, and we may hold nothing like it.
    margin = 4 if step.loss.data.is_sorted and not step.loss.shuffled else 1
    for tensor, *known in zip(tensors(theirs), *map(tensors, ours), strict=False):
        shuffled = step.loss.shuffled and known[0].shape[:1] == (step.groups[0].size,)
        shuffled = shuffled and examples.design_effect == 1
        # Rows of our own are not prepared, however unusual a batch they make.
        own = tensor.dim() and index.may_hold(tensor, len(tensor)) and index.found(tensor)
        if len(own or ()) < OWN_ROWS and (
            how := inputs.difference(tensor, known, shuffled, margin)
        ):
            raise Mismatch(f"The values in the loop's first batch have {how}. {PREPARE}")
