"""How far a scheme's noise carries the weights along a direction of given curvature.

Along an eigenvector of H the weights follow z ← a·z − η·ξ from zero, where ξ is a batch's noise and
a = 1 − ηλ. Negative curvature counts as none, and curvature beyond 2/η as 2/η: a network does not
follow its quadratic model where that grows without bound.
"""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from sgd_dynamics.theory.schemes import Scheme
from sgd_dynamics.theory.sgd_epoch import Epoch

# A longer period is averaged at this many evenly spaced steps, from a random first one.
_PHASES = 16


@dataclass(frozen=True)
class Response:
    """The noise of `scheme` after `horizon` steps, for examples whose gradients have variance 1.

    A shuffle's noise swells and cancels within its period: an epoch, or two for flip-flop. So its
    horizon is rounded up to whole periods, and the results are means over the last of them.
    An ηλ above `edge` counts as `edge`.
    """

    scheme: Scheme
    epoch: Epoch
    horizon: int
    edge: float = 2.0

    def __call__(self, eigenvalues: Tensor, offset: float) -> tuple[Tensor, Tensor]:
        """E[z_i z_j], (m, m), and E[z_i ξ] with the next batch's ξ, (m,), for float64 λ, (m,).

        They are exact on average over `offset` in [0, 1).
        """
        lr, decay = self.epoch.lr, (1 - self.epoch.lr * eigenvalues).clamp(1 - self.edge, 1)
        period = 1 if self.scheme.replacement else self.epoch.steps * (1 + self.scheme.flip_flop)
        steps = period * math.ceil(self.horizon / period)
        # Row p is what is left of a batch's noise p steps after it acted. Row 0 is yet to act.
        left = decay ** torch.arange(steps, dtype=torch.float64)[:, None]
        left = -lr * torch.cat([torch.zeros_like(decay)[None], left])
        if self.scheme.replacement:
            return left.T @ left / self.epoch.batch_size, torch.zeros_like(decay)
        count = min(period, _PHASES)
        times = [steps - int((i + offset) * period / count) for i in range(count)]
        covariances, correlations = zip(*(self._shuffled(left, t) for t in times), strict=True)
        return torch.stack(covariances).mean(0), torch.stack(correlations).mean(0)

    def _shuffled(self, left: Tensor, time: int) -> tuple[Tensor, Tensor]:
        """z = Σ x_p·Δg at the places p of each order, so Cov z = n/(n − 1) · Σ (x_p − x̄)².

        Places that share their batch both forwards and backwards are one stretch, with one x.
        """
        n, b, k = self.epoch.n, self.epoch.batch_size, self.epoch.steps
        cuts = torch.arange(0, n, b)
        edges = torch.cat([cuts, n - cuts]).unique()
        lengths = edges.diff().double()
        epochs = range(time // k + 1)
        draws, backwards = map(torch.tensor, zip(*map(self.scheme.source, epochs), strict=True))
        batches = torch.where(backwards[:, None], n - edges[1:], edges[:-1]) // b
        sizes = (n - b * batches).clamp(max=b)
        lags = time - (k * torch.arange(len(epochs))[:, None] + batches)
        x = left.new_zeros(int(draws[-1]) + 1, len(lengths), left.shape[1])
        x.index_add_(0, draws, left[lags.clamp(min=0)] / sizes[..., None])
        x -= (lengths @ x)[:, None] / n
        root = (lengths.sqrt()[:, None] * x).flatten(0, 1)
        correlation = (lengths * (lags[-1] == 0) / sizes[-1]) @ x[-1]
        return n / (n - 1) * root.T @ root, n / (n - 1) * correlation
