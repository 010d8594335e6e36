"""From a scheme's name, class or instance to a class that needs only a length and a seed."""

import re
from collections.abc import Sized
from typing import Any

from numpy.typing import ArrayLike
from torch import Tensor

from sgd_dynamics.samplers.base import EpochSampler
from sgd_dynamics.samplers.mixing import BlockShuffle, Mixing, ShuffleBuffer, Stratified
from sgd_dynamics.samplers.schemes import SAMPLERS

SCHEME_NAMES = (
    *SAMPLERS,
    "shuffle-buffer[-SIZE][-shard-SIZE][-like-datasets|-like-webdataset]",
    "block-shuffle[-SHARDS][-shard-SIZE]",
    Stratified.name,
)
_SHARD = r"(?:-shard-(?P<shard>\d+))?"
_PATTERNS: dict[type[Mixing], str] = {
    ShuffleBuffer: rf"shuffle-buffer(?:-(?P<buffer>\d+))?{_SHARD}(?:-like-(?P<like>[a-z]+))?",
    BlockShuffle: rf"block-shuffle(?:-(?P<block>\d+))?{_SHARD}",
}


def scheme_of(
    scheme: str | EpochSampler | type[EpochSampler], labels: ArrayLike | Tensor | None = None
) -> type[EpochSampler]:
    """A class that is built as `cls(dataset_or_length, seed=, rank=, world_size=)`.

    It keeps the options in an instance or in a name such as "shuffle-buffer-100-shard-500", and its
    `name` spells them out. `labels` are read only for the name or class of `Stratified`.
    """
    if scheme is Stratified or scheme == Stratified.name:
        if labels is None:
            raise ValueError("The scheme stratified needs the labels: pass Stratified(labels).")
        scheme = Stratified(labels)
    elif isinstance(scheme, str):
        scheme = _named(scheme)
    elif scheme in (ShuffleBuffer, BlockShuffle):
        scheme = _named(scheme.name)
    if isinstance(scheme, Mixing):
        return _with_options_of(scheme)
    found = scheme if isinstance(scheme, type) else type(scheme)
    if not issubclass(found, EpochSampler):
        raise ValueError(f"Expected a sampler such as RandomReshuffle or its name, not {scheme!r}.")
    return found


def check_scheme_name(name: str) -> None:
    """Refuse a name that `scheme_of` would refuse, before there are any labels."""
    if name != Stratified.name:
        _named(name)


def _named(name: str) -> EpochSampler | type[EpochSampler]:
    if name in SAMPLERS:
        return SAMPLERS[name]
    for scheme, pattern in _PATTERNS.items():
        if match := re.fullmatch(pattern, name):
            given = {key: text for key, text in match.groupdict().items() if text}
            options: dict[str, Any] = {k: int(v) if v.isdigit() else v for k, v in given.items()}
            return scheme(1, **options)
    raise ValueError(f"Unknown sampler {name!r}. Choose from: {', '.join(SCHEME_NAMES)}.")


def _with_options_of(sampler: Mixing) -> type[EpochSampler]:
    base: Any = type(sampler)

    # The result is a plain instance of `base`, which can be pickled where this class cannot.
    def build(_: type, data: Sized | int, seed: int = 0, **ranks: int | None) -> Mixing:
        if not isinstance(sampler, Stratified):
            return base(data, **sampler.options, seed=seed, **ranks)
        n = len(data) if isinstance(data, Sized) else data
        if n != sampler.n:
            raise ValueError(f"Stratified has {sampler.n} labels, but there are {n} examples.")
        return base(**sampler.options, seed=seed, **ranks)

    return type(base.__name__, (base,), {"name": sampler.name, "__new__": build})
