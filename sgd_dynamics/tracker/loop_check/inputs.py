"""Whether the loop's inputs could be a batch of ours, allowing for augmentation and mixup."""

from collections.abc import Sequence

import torch
from torch import Tensor

from sgd_dynamics.objective.data.trees import tensors

# Mixup shrinks inputs by up to √2, and added noise as strong as the signal widens them by as much.
MARGIN = 1.5
DRAWS = 2000
MOST_VALUES = 2**18


def difference(theirs: Tensor, ours: Sequence[Tensor], shuffled: bool) -> str | None:
    """How `theirs` lies outside the range of `ours`, tensors with a row for each example.

    Three sizes are compared: the root mean square, that about our mean, and that about each row's
    own mean. A `shuffled` loop must stay near the range of random batches of our rows, and any
    other near that of single rows.
    """
    alike = (t.is_floating_point() and t.dim() == theirs.dim() for t in (theirs, *ours))
    if not (all(alike) and theirs.dim() and theirs.numel() and ours):
        return None
    first, second = torch.cat([_moments(tensor) for tensor in ours], dim=1)
    centre, their_moments = first.mean(), _moments(theirs)
    known, seen = _sizes(first, second, centre), _sizes(*their_moments, centre).mean(1)
    if shuffled:
        generator = torch.Generator().manual_seed(0)
        shape = (DRAWS, min(len(theirs), 256))
        known = known[:, torch.randint(len(first), shape, generator=generator, device="cpu")].mean(
            2
        )
    low, high = known.amin(1) / MARGIN**2, known.amax(1) * MARGIN**2
    if not ((high > 0) & ((seen < low) | (seen > high))).any() or _same_values(theirs, ours):
        return None
    return f"{_described(*their_moments)}, and those from the data {_described(first, second)}"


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


def _same_values(theirs: Tensor, ours: Sequence[Tensor]) -> bool:
    """Masking and cropping keep most values as they are, and a change of scale almost none."""
    values = theirs.detach().cpu().reshape(-1)[:MOST_VALUES].float().unique()
    share = MOST_VALUES // len(ours) + 1
    known = torch.cat([tensor.detach().cpu().reshape(-1)[:share].float() for tensor in ours])
    return len(values) > 2 and bool(torch.isin(values, known).float().mean() > 0.5)


def _described(first: Tensor, second: Tensor) -> str:
    mean = float(first.mean())
    return f"mean {mean:.3g} and spread {max(0, float(second.mean()) - mean**2) ** 0.5:.3g}"
