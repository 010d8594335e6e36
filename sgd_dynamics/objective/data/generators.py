"""Starts a generator anew from its code and arguments, since Python cannot copy one."""

import dis
import inspect
from functools import partial
from types import CellType, CodeType, FunctionType
from typing import Any


def call_behind(generator: Any) -> "partial[Any] | None":
    """The call that made a generator, or None if it has ended or may have changed an argument."""
    if generator.gi_frame is None:
        return None
    code, frame = generator.gi_code, generator.gi_frame
    variables, (names, rest, keywords) = frame.f_locals, inspect.getargs(code)
    begun = inspect.getgeneratorstate(generator) != inspect.GEN_CREATED
    if begun and not _assigned(code).isdisjoint([*names, rest, keywords]):
        return None
    cells = (CellType(variables[n]) if n in variables else CellType() for n in code.co_freevars)
    return partial(
        FunctionType(code, frame.f_globals, closure=tuple(cells)),
        *(variables[name] for name in names[: code.co_argcount]),
        *variables.get(rest, ()),
        **{name: variables[name] for name in names[code.co_argcount :]},
        **variables.get(keywords, {}),
    )


def set_up(generator: Any) -> dict[str, Any]:
    """The variables that a suspended generator assigned once, before the loop that yields."""
    if generator.gi_frame is None:
        return {}
    code, here = generator.gi_code, generator.gi_frame.f_lasti
    jumps = (step for step in dis.get_instructions(code) if "JUMP_BACKWARD" in step.opname)
    loop = min((jump.argval for jump in jumps if jump.offset > here), default=here)
    once = _assigned(code) - _assigned(code, loop)
    return {name: value for name, value in generator.gi_frame.f_locals.items() if name in once}


def _assigned(code: CodeType, start: int = 0) -> set[str]:
    """The local variables that the instructions from byte `start` on assign or delete."""
    names: set[str] = set()
    for step in dis.get_instructions(code):
        writes = step.opname.startswith(("STORE_FAST", "STORE_DEREF", "DELETE_FAST"))
        if writes and step.offset >= start:
            # From Python 3.13 on, one instruction may store two variables, or store and load.
            both = step.argval if isinstance(step.argval, tuple) else (step.argval,)
            names.update(both[:1] if "LOAD" in step.opname else both)
    return names
