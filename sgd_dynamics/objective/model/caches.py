"""A private stand-in for a function under `functools.lru_cache`.

Such a cache cannot be copied, and a value that our pass left in it would be used by training.
"""

import gc
from collections.abc import Callable, Mapping
from functools import cache, lru_cache
from types import MethodType
from typing import Any

CACHED = type(cache(len))


class ReadOnlyCache:
    """Returns what the `original` holds, and computes the rest with a private `function`.

    A method's entries are under the user's object, to which `originals` leads from a copy's id.
    """

    def __init__(
        self, original: Any, function: Callable[..., Any], originals: Mapping[int, Any]
    ) -> None:
        self._original, self._function, self._originals = original, function, originals
        self._typed = original.cache_parameters()["typed"]
        self._entries, self._own = _entries(original), lru_cache(typed=self._typed)(function)
        self.cache_clear, self.cache_info = self._own.cache_clear, original.cache_info

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        empty = lru_cache(typed=self._typed)(lambda *_, **__: None)
        theirs = [self._originals.get(id(arg), arg) for arg in args]
        empty(*theirs, **kwargs)  # It then holds the key of these arguments.
        if _entries(empty).keys() <= self._entries.keys():
            return self._original(*theirs, **kwargs)
        return self._own(*args, **kwargs)

    def __get__(self, instance: Any, owner: type | None = None) -> Callable[..., Any]:
        return self if instance is None else MethodType(self, instance)

    def __reduce__(self) -> tuple[Any, ...]:
        return ReadOnlyCache, (self._original, self._function, {})


def _entries(cached: Any) -> dict[Any, Any]:
    """Only the garbage collector shows them, after the values and before the attributes."""
    tables = (one for one in gc.get_referents(cached) if type(one) is dict)
    return [table for table in tables if table is not vars(cached)][-1]
