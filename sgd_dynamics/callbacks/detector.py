"""The callback that measures the stability criteria, and confirms events on more data."""

from dataclasses import dataclass
from typing import Any

from sgd_dynamics.arguments import whole_number
from sgd_dynamics.callbacks.context import Context
from sgd_dynamics.callbacks.criteria import Criteria
from sgd_dynamics.callbacks.operator_sharpness import operator_sharpness
from sgd_dynamics.callbacks.values import report_failure, split_values
from sgd_dynamics.stability import EVENTS, Watch
from sgd_dynamics.stability.events import CONFIRMED


@dataclass(frozen=True)
class BreakEvenDetector:
    """Logs stability/* and prop8/*: each criterion that applies to the run's optimizer.

    Where a subset shows an event beginning, its criterion is measured again on up to `confirm`
    times as many examples and logged under verified/. With `confirm=1` that is skipped, and an
    event seen on a subset stays undetermined.
    """

    confirm: int = 10

    def __post_init__(self) -> None:
        whole_number("confirm", self.confirm, minimum=1)

    def announce(self, context: Context) -> None:
        if context.update is not None and context.update.operator is None:
            Criteria(context, context.update).announce(_applicable(context))

    def __call__(self, context: Context) -> dict[str, Any]:
        if context.update is None:
            return {}
        criteria = Criteria(context, context.update)
        events = _applicable(context)
        values = _measure(criteria, events)
        if context.setting.update == "momentum":
            values |= criteria.batch_sharpness()
        if self.confirm > 1 and context.subset_factor and not context.setting.fresh:
            try:
                values |= self._confirmation(criteria, events, values)
            except Exception as error:  # More data may not fit where the subset did.
                values["error/confirmation"] = report_failure("confirmation", error)
        return values

    def _confirmation(
        self, criteria: Criteria, events: list[str], values: dict[str, Any]
    ) -> dict[str, Any]:
        context = criteria.context
        record = {"step": context.step, **split_values(values)[0]}
        wanted = [
            event
            for event in events
            if Watch.kept_in(
                context.state, event, context.setting, context.records
            ).wants_confirmation(record)
        ]
        if not wanted:
            return {}
        larger = context.enlarged(self.confirm * context.objective.n)
        if larger.objective.n <= context.objective.n:
            return {}
        confirmed = _measure(Criteria(larger, criteria.update, confirming=True), wanted)
        confirmed["examples"] = larger.objective.n
        return {CONFIRMED + key: value for key, value in confirmed.items()}


def _measure(criteria: Criteria, events: list[str]) -> dict[str, Any]:
    if criteria.update.operator is not None:
        return operator_sharpness(criteria.context)
    return criteria.measure(events)


def _applicable(context: Context) -> list[str]:
    return [event for event in EVENTS if context.setting.obstacle(event) is None]
