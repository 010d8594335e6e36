"""Whether the loop's inputs could be a batch of ours, allowing for augmentation and mixup."""

from collections.abc import Sequence

import torch
from torch import Tensor

from sgd_dynamics.objective.data.trees import tensors

# Mixup shrinks inputs by up to √2, and added noise as strong as the signal widens them by as much.
MARGIN = 1.5
DRAWS = 2000
FEWEST_VALUES, MOST_VALUES = 200, 2**18
KEPT, PADDED = 0.55, 0.5


def difference(
    theirs: Tensor, ours: Sequence[Tensor], shuffled: bool, margin: float = 1
) -> str | None:
    """How `theirs` lies outside the range of `ours`, tensors with a row for each example.

    Three sizes are compared: the root mean square, that about our mean, and that about each row's
    own mean. A `shuffled` loop must stay near the range of random batches of our rows, and any
    other near that of single rows.
    """
    alike = (t.is_floating_point() and t.dim() == theirs.dim() for t in (theirs, *ours))
    dense = theirs.layout == torch.strided
    if not (all(alike) and dense and theirs.dim() and theirs.numel() and ours):
        return None
    first, second = torch.cat([_moments(tensor) for tensor in ours], dim=1)
    centre, (their_first, their_second) = first.mean(), _moments(theirs)
    known, seen = _sizes(first, second, centre), _sizes(their_first, their_second, centre).mean(1)
    if shuffled:
        generator = torch.Generator().manual_seed(0)
        shape = (DRAWS, min(len(theirs), 256))
        known = known[:, torch.randint(len(first), shape, generator=generator, device="cpu")].mean(
            2
        )
    low, high = known.amin(1) / (margin * MARGIN) ** 2, known.amax(1) * (margin * MARGIN) ** 2
    if not ((high > 0) & ((seen < low) | (seen > high))).any() or _keeps_our_values(theirs, ours):
        return None
    their = _described(their_first, their_second)
    return f"{their}, and those from the data {_described(first, second)}"


def lacks_only_padding(theirs: Tensor, ours: Tensor) -> bool:
    """Whether `theirs` is shorter, and in a good part of our rows the rest is all one value."""
    if theirs.dim() != ours.dim() or ours.dim() < 2 or theirs.shape[1] >= ours.shape[1]:
        return False
    ends = ours[:, theirs.shape[1] :], ours[:, : ours.shape[1] - theirs.shape[1]]
    same = (end.flatten(1) == end.flatten().mode().values for end in ends)
    return any(rows.all(1).float().mean() >= PADDED for rows in same)


def kinds(tree: object) -> tuple[str, ...]:
    return tuple(f"{t.dtype} rows of shape {tuple(t.shape[1:])}" for t in tensors(tree))


def _moments(tensor: Tensor) -> Tensor:
    """Each row's mean and mean square, (2, rows)."""
    rows = tensor.detach().cpu().double().reshape(len(tensor), -1)
    return torch.stack([rows.mean(1), rows.square().mean(1)])


def _sizes(first: Tensor, second: Tensor, centre: Tensor) -> Tensor:
    within = second - first**2
    within = within * (within > 1e-12 * second)
    return torch.stack([second, within + (first - centre) ** 2, within])


def _keeps_our_values(theirs: Tensor, ours: Sequence[Tensor]) -> bool:
    """Masking and erasing leave most values as they are, and a change of scale does not.

    Either their values are among ours, or each eighth of our range still holds most of its share.
    Our commonest value, a background, says nothing.
    """
    seen, share = _values(theirs, MOST_VALUES), MOST_VALUES // len(ours) + 1
    known = torch.cat([_values(tensor, share) for tensor in ours])
    distinct = seen.unique()
    if len(distinct) > 2 and torch.isin(distinct, known).float().mean() > 0.9:
        return True
    usual = known[known != known.mode().values]
    if len(usual) < FEWEST_VALUES * len(known) / len(seen):
        return False
    edges = usual.quantile(torch.linspace(0, 1, 9, device="cpu")).unique()
    shares = [
        torch.histogram(values[values != known.mode().values], edges).hist / len(values)
        for values in (seen, known)
        if len(edges) > 2
    ]
    return bool(shares) and bool((shares[0] > KEPT * shares[1]).all())


def _values(tensor: Tensor, most: int) -> Tensor:
    flat = tensor.detach().cpu().reshape(-1)
    return flat[:: len(flat) // most | 1].float()


def _described(first: Tensor, second: Tensor) -> str:
    mean = float(first.mean())
    return f"mean {mean:.3g} and spread {max(0, float(second.mean()) - mean**2) ** 0.5:.3g}"
