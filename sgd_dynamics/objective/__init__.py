"""The model and its data. Nothing outside this package touches the user's model."""

from sgd_dynamics.objective.core import Objective
from sgd_dynamics.objective.data.examples import Examples
from sgd_dynamics.objective.isolation import untouched
from sgd_dynamics.objective.model.parameters import module_modes, plain_module, refuse_sharded

__all__ = ["Examples", "Objective", "module_modes", "plain_module", "refuse_sharded", "untouched"]
