"""From arguments to a dataclass of options, with each mistake as a one-line ValueError."""

import io
import re
from collections.abc import Sequence
from contextlib import redirect_stderr
from dataclasses import fields, replace
from pathlib import Path
from typing import Any, TypeVar

import tyro

from sgd_dynamics.experiments.config import flag

Options = TypeVar("Options")


def parse(
    options: type[Options], arguments: Sequence[str], prog: str, default: Options | None = None
) -> Options:
    """An instance of the dataclass `options`; `default` fills in what the arguments leave out."""
    markers = (tyro.conf.FlagCreatePairsOff, tyro.conf.DisallowNone)
    start = tyro.MISSING_NONPROP if default is None else default
    with redirect_stderr(io.StringIO()) as complaint:
        try:
            parsed = tyro.cli(options, args=arguments, prog=prog, config=markers, default=start)
            return _as_meant(parsed, arguments)
        except SystemExit as stop:
            if not stop.code:
                raise
    raise ValueError(f"{_first_paragraph(complaint.getvalue())}. See `{prog} --help`.")


def _as_meant(parsed: Any, arguments: Sequence[str]) -> Any:
    """Expand ~, which a shell leaves in --out=~/a, and refuse a list that is given twice."""
    flags = [argument.partition("=")[0].replace("_", "-") for argument in arguments]
    values = {field.name: getattr(parsed, field.name) for field in fields(parsed)}
    for name, value in values.items():
        if isinstance(value, tuple) and flags.count(flag(name)) > 1:
            raise ValueError(f"{flag(name)} is given twice. Put all its values after one.")
    return replace(parsed, **{k: v.expanduser() for k, v in values.items() if isinstance(v, Path)})


def _first_paragraph(box: str) -> str:
    """The cause, from the box (coloured or plain) in which tyro prints it under a title."""
    _, *lines = re.sub(r"\x1b\[[\d;]*m", "", box).strip().splitlines()
    text = "\n".join(line.strip("│ ") if re.search(r"\w", line) else "" for line in lines)
    cause = text.strip().partition("\n\n")[0].replace("\n", " ")
    return re.sub(r"^Error parsing \w+: ", "", cause).rstrip(".")
