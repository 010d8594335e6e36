"""A user's image folder: its files, decoded to one shape."""

import logging
import re
from dataclasses import dataclass
from pathlib import Path
from statistics import median_low

import numpy as np
import torch
from PIL import Image, ImageOps
from torch import Tensor

from sgd_dynamics.experiments.data.layout import Listing, find_splits
from sgd_dynamics.experiments.data.split import Shape, Split, fit_images

log = logging.getLogger(__name__)

_GREY_MODES = {"1", "L", "LA"}
_IMAGES_FOR_SHAPE = 64


def open_folder(root: Path, test_root: Path | None, layout: str) -> tuple[Split, Split | None]:
    """The training set in `root`, and the test set if there is one."""
    train, test = find_splits(root, test_root, layout)
    return _interleaved(train), _interleaved(test) if test else None


@dataclass(frozen=True)
class FolderSplit:
    """Image files, decoded only when they are read."""

    labels: np.ndarray
    files: list[str]

    def shape(self, indices: np.ndarray) -> Shape:
        """The median size of a sample of the images; grey only if all of the sample is."""
        rng = np.random.default_rng(0)
        sample = rng.permutation(indices)[:_IMAGES_FOR_SHAPE]
        channels, heights, widths = zip(
            *(_decode(self.files[i])[0].shape for i in sample), strict=True
        )
        return max(channels), median_low(heights), median_low(widths)

    def read(self, indices: np.ndarray, shape: Shape) -> Tensor:
        inputs = torch.empty(len(indices), *shape)
        resized = greyed = 0
        stacks = []
        for row, index in enumerate(indices):
            image, more_frames = _decode(self.files[index])
            stacks += [self.files[index]] * more_frames
            resized += image.shape[1:] != shape[1:]
            if len(image) > shape[0]:
                greyed += 1
                image = image.mean(0, keepdim=True)
            inputs[row] = fit_images(image.expand(shape[0], -1, -1)[None], shape)[0]
        if resized:
            log.warning("Resized %d of %d images to %d×%d.", resized, len(indices), *shape[1:])
        if greyed:
            log.warning("Made %d colour images grey, as the others are.", greyed)
        if stacks:
            log.warning("Used only the first frame of %d files, like %s.", len(stacks), stacks[0])
        return inputs


def _decode(file: str) -> tuple[Tensor, bool]:
    """An image as a viewer shows it, upright and on white: (1 or 3, h, w), from 0 to 255.

    Also whether the file has more frames or pages than this first one.
    """
    try:
        with Image.open(file) as stored:
            pixels = _pixels(ImageOps.exif_transpose(stored))
            more_frames = getattr(stored, "is_animated", False)
    except (OSError, ValueError, SyntaxError, Image.DecompressionBombError) as error:
        raise ValueError(
            f"Cannot read the image {file} ({error}). Replace or remove it."
        ) from error
    return torch.from_numpy(np.atleast_3d(pixels)).permute(2, 0, 1), more_frames


def _pixels(image: Image.Image) -> np.ndarray:
    # Pillow's own conversion would clip deep images at 255.
    if image.mode.startswith("I;16"):
        return np.array(image, dtype=np.float32) / 257
    if image.mode in ("I", "F"):
        raise ValueError("its 32-bit values have no fixed range; such data goes in an .npz file")
    mode = "L" if image.mode in _GREY_MODES else "RGB"
    if image.has_transparency_data:
        white = Image.new("RGBA", image.size, "white")
        image = Image.alpha_composite(white, image.convert("RGBA"))
    return np.array(image.convert(mode), dtype=np.float32)


def _interleaved(listing: Listing) -> FolderSplit:
    """Interleave the classes, so that any first part of the set has each in proportion."""
    entries = [
        ((place + 0.5) / len(files), name, file)
        for name, files in listing.items()
        for place, file in enumerate(sorted(files, key=_by_number))
    ]
    _, labels, paths = zip(*sorted(entries), strict=True)
    return FolderSplit(np.array(labels), list(paths))


def _by_number(path: str) -> tuple[str, str]:
    """A sort key that puts 2.png before 10.png."""
    return re.sub(r"\d+", lambda digits: digits[0].zfill(20), path), path
