"""Square roots of the loss's curvature Λ in the model's outputs, found from its products alone."""

from collections.abc import Callable

import torch
from torch import Tensor

from sgd_dynamics.linalg import fixed_noise
from sgd_dynamics.objective.chunking.heads import Heads

# Maps ε to pairs (sign, s), linear in ε, so that Σ sign·ssᵀ has mean Λ when εεᵀ has mean I.
Root = Callable[[list[Tensor]], list[tuple[float, list[Tensor]]]]


def curvature_root(of: Heads) -> Root:
    """Tries the forms of squared errors and of cross-entropy, each checked on a random product."""
    heads = [head.detach() for head in of.tensors]
    noise = fixed_noise(heads)
    product = of.curvature(noise)
    if len(heads) == 1 and heads[0].dim() > 1:
        for axis in {heads[0].dim() - 1, 1}:
            if root := _softmax_root(of, axis, noise[0], product[0]):
                return root
    diagonal = of.curvature([torch.ones_like(head) for head in heads])
    columns = zip(diagonal, noise, product, strict=True)
    if all(d.min() >= 0 and _agree(d * vector, image) for d, vector, image in columns):
        return lambda signs: [(1.0, [d.sqrt() * e for d, e in zip(diagonal, signs, strict=True)])]
    size = sum(float(image.square().sum()) for image in product) / sum(map(torch.numel, product))
    scale = size**0.25 or 1.0

    def polarized(signs: list[Tensor]) -> list[tuple[float, list[Tensor]]]:
        pairs = list(zip(signs, of.curvature(signs), strict=True))
        return [
            (sign, [(scale * e + sign * image / scale) / 2 for e, image in pairs])
            for sign in (1.0, -1.0)
        ]

    return polarized


def _softmax_root(of: Heads, axis: int, noise: Tensor, product: Tensor) -> Root | None:
    """For Λ = w·(diag p − ppᵀ) along `axis`, with a weight w at each position."""
    p = of.tensors[0].detach().softmax(axis)
    top, likeliest = p.max(axis, keepdim=True)
    chosen = torch.zeros_like(p).scatter_(axis, likeliest, 1.0)
    # That class's own entry is lost to rounding when the model is sure, so w is read off the rest.
    (column,) = of.curvature([chosen])
    rest = (p * (1 - chosen)).sum(axis, keepdim=True)
    weight = (-(column * (1 - chosen)).sum(axis, keepdim=True) / (top * rest)).nan_to_num(0, 0, 0)
    guess = weight * p * (noise - (p * noise).sum(axis, keepdim=True))
    rounding = 16 * torch.finfo(p.dtype).eps * float(weight.abs().max())
    rest_agrees = _agree(guess * (1 - chosen), product * (1 - chosen))
    if weight.min() < 0 or not (rest_agrees and _agree(guess, product, rounding)):
        return None
    amplitude = (weight * p).sqrt()

    def root(signs: list[Tensor]) -> list[tuple[float, list[Tensor]]]:
        others = amplitude * signs[0] * (1 - chosen)
        own = (amplitude * signs[0] * chosen).sum(axis, keepdim=True)
        spread = others.sum(axis, keepdim=True)
        vector = torch.where(chosen > 0, own * rest - top * spread, others - p * (own + spread))
        return [(1.0, [vector])]

    return root


def _agree(guess: Tensor, product: Tensor, rounding: float = 0.0) -> bool:
    tolerance = 1e3 * torch.finfo(product.dtype).eps
    return bool((guess - product).abs().max() <= tolerance * product.abs().max() + rounding)
