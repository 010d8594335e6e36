"""How well a loader mixes its examples, measured on the gradients that it gives a model."""

from sgd_dynamics.audit.measure import audit_order
from sgd_dynamics.audit.result import OrderAudit

__all__ = ["OrderAudit", "audit_order"]
