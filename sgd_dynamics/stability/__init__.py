"""When is training unstable? Update rules, criteria as functions of numbers, and events."""

from sgd_dynamics.stability.criteria import (
    Proposition8,
    break_even_ratio,
    population_gradient_norm,
    transition_width,
)
from sgd_dynamics.stability.events import EVENTS, Finding, Watch, find_event
from sgd_dynamics.stability.plateau import Plateau, find_plateau
from sgd_dynamics.stability.rules import Limit, register_rule, rule_owner
from sgd_dynamics.stability.setting import Setting
from sgd_dynamics.stability.update import Update, read_update
from sgd_dynamics.statistics import batch_variance_factor

__all__ = [
    "EVENTS",
    "Finding",
    "Limit",
    "Plateau",
    "Proposition8",
    "Setting",
    "Update",
    "Watch",
    "batch_variance_factor",
    "break_even_ratio",
    "find_event",
    "find_plateau",
    "population_gradient_norm",
    "read_update",
    "register_rule",
    "rule_owner",
    "transition_width",
]
