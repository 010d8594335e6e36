"""Checks of the values that callers pass, whose errors name the argument."""

import math
import os
import re
from numbers import Integral
from pathlib import Path
from typing import Any


def whole_number(name: str, value: Any, minimum: int) -> int:
    """`value` as an int, or a ValueError unless it is a whole number of at least `minimum`."""
    if not isinstance(value, Integral) or int(value) < minimum:
        raise ValueError(f"{name} must be a whole number of at least {minimum}, not {value!r}")
    return int(value)


def positive(name: str, value: float) -> float:
    """`value`, or a ValueError unless it is finite and above zero."""
    if not 0 < value < math.inf:
        raise ValueError(f"{name} must be positive and finite, not {value!r}")
    return value


def local_folder(name: str, folder: str | os.PathLike[str]) -> Path:
    """`folder` as an absolute path, or a ValueError for a URL, which `Path` would take for one."""
    # `Path` drops a URL's second slash. A single letter before the colon is a drive.
    if re.match(r"[\w+.-]{2,}:[:/]", os.fspath(folder)):
        raise ValueError(
            f"{name} is the URL {os.fspath(folder)}, but a run can be written only to a local "
            "folder. Pass one as log_dir= or --out, and upload it afterwards."
        )
    return Path(folder).expanduser().absolute()
