"""Random crops and flips, applied on the device to a whole batch at once."""

from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional as F
from torch.utils.data import Dataset

from sgd_dynamics.seeds import torch_generator

# Three numbers name a stream here and two name dropout's, so no two streams coincide.
_TRAINING, _MEASURING = (0, 0), (0, 1)


@dataclass
class Augmentation:
    """Shifts each image by up to `padding` pixels, filling in zeros, and mirrors half if `flip`.

    The draws for `n` images follow from the seed and the step alone. So a run resumes exactly, and
    it does not matter how a batch is shared between processes.
    """

    n: int
    padding: int
    flip: bool
    seed: int
    _latest: tuple[int, Tensor] | None = None

    def at_step(self, images: Tensor, indices: Tensor, epoch: int, position: int) -> Tensor:
        """`images`, which are the examples `indices`, for batch `position` of `epoch`."""
        if self._latest is None or self._latest[0] != epoch:
            self._latest = epoch, self.draw(*_TRAINING, epoch).to(images.device)
        # With replacement, an example that returns within an epoch must look different.
        return self.apply(images, self._latest[1][(indices + position) % self.n])

    def draw(self, *place: int) -> Tensor:
        """(n, 3): the top and left edge of each crop in the padded image, and 1 to mirror it."""
        generator = torch_generator(self.seed, *place)
        corners = torch.randint(2 * self.padding + 1, (self.n, 2), generator=generator)
        mirrored = torch.randint(1 + self.flip, (self.n, 1), generator=generator)
        return torch.cat([corners, mirrored], dim=1)

    def apply(self, images: Tensor, draws: Tensor) -> Tensor:
        """Images (b, channels, h, w), each changed by its row of `draws`."""
        count, channels, height, width = images.shape
        top, left, mirrored = draws.T[:, :, None]
        down, across = (torch.arange(side, device=images.device) for side in (height, width))
        columns = left + torch.where(mirrored.bool(), across.flip(0), across)
        pixels = (top + down)[:, :, None] * (width + 2 * self.padding) + columns[:, None, :]
        padded = F.pad(images, (self.padding,) * 4).flatten(2)
        return padded.gather(2, pixels.view(count, 1, -1).expand(-1, channels, -1)).view_as(images)


class Augmented(Dataset):
    """The examples to measure on: each with a crop and flip of its own, which never change."""

    def __init__(self, images: Tensor, labels: Tensor, augmentation: Augmentation) -> None:
        self._images, self._labels, self._augmentation = images, labels, augmentation
        self._draws = augmentation.draw(*_MEASURING, 0).to(images.device)

    def __len__(self) -> int:
        return len(self._labels)

    def __getitem__(self, index: int) -> tuple[Tensor, Tensor]:
        return self.__getitems__([int(index)])[0]

    def __getitems__(self, indices: list[int]) -> list[tuple[Tensor, Tensor]]:
        images = self._augmentation.apply(self._images[indices], self._draws[indices])
        return list(zip(images, self._labels[indices], strict=True))
