"""Help for the functions that `track` calls with each finished record."""

import math
from collections.abc import Mapping
from typing import Any


def scalars(record: Mapping[str, Any], prefix: str = "") -> dict[str, float]:
    """The record's finite numbers, for a logger that takes no text or lists."""
    numbers = {key: value for key, value in record.items() if isinstance(value, float | int)}
    return {prefix + key: float(value) for key, value in numbers.items() if math.isfinite(value)}
