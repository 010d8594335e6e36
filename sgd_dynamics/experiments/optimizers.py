"""The optimizer and learning-rate schedule that a config names."""

import math

from torch import nn, optim
from torch.optim.lr_scheduler import CosineAnnealingLR, LambdaLR, LRScheduler, MultiStepLR

from sgd_dynamics.experiments.config import TrainConfig
from sgd_dynamics.experiments.muon import MuonWithAdamW
from sgd_dynamics.schedules import PowerDecay, PowerLaw


def build_optimizer(config: TrainConfig, model: nn.Module) -> optim.Optimizer:
    parameters = [parameter for parameter in model.parameters() if parameter.requires_grad]
    if not parameters:
        raise ValueError(f"--model {config.model} has no trainable parameters.")
    lr, beta, decay = config.rate, config.beta, config.weight_decay
    if config.optimizer in ("adam", "adamw"):
        adam = optim.Adam if config.optimizer == "adam" else optim.AdamW
        return adam(parameters, lr, betas=(float(beta), 0.999), weight_decay=decay)
    if config.optimizer == "muon":
        return MuonWithAdamW(parameters, lr, beta, decay)
    nesterov = config.optimizer == "nesterov"
    return optim.SGD(parameters, lr, momentum=beta, weight_decay=decay, nesterov=nesterov)


def build_scheduler(
    config: TrainConfig, optimizer: optim.Optimizer, steps: int
) -> LRScheduler | None:
    """A scheduler to advance after each of the run's `steps` steps; None for a constant rate."""
    if config.warmup > config.epochs:
        raise ValueError(f"--warmup counts epochs, and the run has only {config.epochs}. Lower it.")
    if config.warmup:
        rising = max(1, round(config.warmup * steps / config.epochs))
        return LambdaLR(optimizer, lambda k: min(1, (k + 1) / rising) * _factor(config, k, steps))
    match config.schedule:
        case "cosine":
            return CosineAnnealingLR(optimizer, T_max=steps)
        case "step":
            return MultiStepLR(optimizer, _cuts(steps), gamma=0.1)
        case "power":
            return PowerDecay(optimizer, config.power_c, config.power_beta)
    return None


def _factor(config: TrainConfig, step: int, steps: int) -> float:
    """The schedule's share of the rate. PyTorch's schedulers cannot be multiplied by a warm-up."""
    match config.schedule:
        case "cosine":
            return (1 + math.cos(math.pi * step / steps)) / 2
        case "step":
            return 0.1 ** sum(step >= cut for cut in _cuts(steps))
        case "power":
            return PowerLaw(config.power_c, config.power_beta)(step * config.rate)
    return 1.0


def _cuts(steps: int) -> list[int]:
    return [(steps + 1) // 2, (3 * steps + 3) // 4]
