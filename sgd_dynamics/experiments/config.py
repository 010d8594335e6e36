"""The options of a training run. Each field's docstring is its help on the command line.

This module does not import torch, so that `--help` answers at once.
"""

import re
from collections.abc import Collection, Mapping
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Any, Literal, Self, get_args, get_origin, get_type_hints

Activation = Literal["tanh", "relu", "gelu", "elu", "silu", "softplus", "sigmoid", "identity"]
Normalization = Literal["auto", "channel", "pixel", "soft-pixel", "unit", "none"]
# These options say where a run takes place, not what it computes.
PLACES = ("data_dir", "device")
# Past these, a number is a slip of the finger. float32 ends at 3e38.
MOST = {"width": 10**6, "image_size": 2**14, "epochs": 10**7, "seed": 2**63 - 1, "seeds": 1000}
MOST_OF_ANY, LARGEST_FACTOR = 10**12, 1e30

PRESETS: dict[str, dict[str, Any]] = {
    # He et al. (2016), section 4.2: 64,000 steps, with the rate cut at 32,000 and 48,000.
    "cifar10-resnet": {
        "data": "cifar10",
        "model": "resnet20",
        "augment": "crop-flip",
        "batch_size": 128,
        "epochs": 164,
        "optimizer": "momentum",
        "lr": 0.1,
        "weight_decay": 1e-4,
        "schedule": "step",
        "device": "auto",
    }
}


@dataclass(frozen=True, kw_only=True)
class DataConfig:
    """Which examples to use, and how to prepare them."""

    data: str = "digits"
    """digits (needs no download), mnist, fashion-mnist, cifar10 or cifar100.
    Or the path of an image folder or .npz file."""
    test_data: str | None = None
    """An image folder or .npz file to test on. Unset: the test set in --data."""
    layout: Literal["auto", "classes"] = "auto"
    """auto looks for training and test folders in --data. classes takes each folder as a class."""
    data_dir: Path = Path("data")
    """Where torchvision keeps its data sets."""
    train_size: int | None = None
    """Training examples. Unset: all, less a tenth for testing if the data has no test set."""
    test_size: int | None = None
    """Test examples. Unset: all, but no more than there are training examples."""
    subset: Literal["random", "first"] = "random"
    """Which examples --train-size keeps. The random choice is the same for every --seed."""
    sort_by_class: bool = False
    """Store the training examples class by class, the worst case for a weak shuffle."""
    normalize: Normalization = "auto"
    """Standardize each channel or each pixel. auto: soft-pixel for digits, else channel.
    soft-pixel divides by std + 1, and unit only by the largest value."""
    image_size: int | None = None
    """Resize and crop images to a square with this side."""
    channels: Literal["auto", "first", "last"] = "auto"
    """Where the channel axis is in an .npz file."""

    def __post_init__(self) -> None:
        for name, annotation in get_type_hints(type(self)).items():
            if get_origin(annotation) is Literal:
                check_choice(flag(name), getattr(self, name), get_args(annotation))
        self._check_count("train_size", least=2, words=[None])
        self._check_count("test_size", least=0, words=[None])
        self._check_count("image_size", words=[None])

    def _check_count(self, name: str, least: int = 1, words: Collection[Any] = ()) -> None:
        value = getattr(self, name)
        if value not in words and not (type(value) is int and value >= least):
            others = "".join(f" or {word!r}" for word in words if word is not None)
            raise ValueError(
                f"{flag(name)} must be a whole number of at least {least}{others}, not {value!r}."
            )
        if type(value) is int and value > (most := MOST.get(name, MOST_OF_ANY)):
            raise ValueError(f"{flag(name)} can be at most {most:,}, not {value}.")


@dataclass(frozen=True, kw_only=True)
class TrainConfig(DataConfig):
    """Train a classifier while measuring its curvature and stability."""

    model: str = "mlp"
    """shallow (one hidden layer), mlp (two), cnn or resnet20.
    Or the name of a torchvision model, or your own as module:function."""
    width: int | None = None
    """Units in a hidden layer, or channels of the first convolution.
    Unset: 64 units for digits, 200 for larger images, and 16 channels."""
    activation: Activation | None = None
    """Unset: tanh for shallow and mlp, relu for cnn and resnet20."""
    loss: Literal["ce", "mse"] = "ce"
    """Cross-entropy, or half the squared distance to the one-hot label."""
    label_smoothing: float = 0.0
    """The share of each label that is spread evenly over all classes."""
    augment: Literal["none", "crop", "flip", "crop-flip"] = "none"
    """crop shifts each image at random by up to --padding pixels. flip mirrors half of them."""
    padding: int = 4
    """The largest shift of a crop, in pixels."""

    sampler: str = "random-reshuffle"
    """The order of the examples:
    random-reshuffle, single-shuffle, flip-flop-random-reshuffle, flip-flop-single-shuffle,
    with-replacement, incremental or stratified. Or a partial shuffle, with its sizes in its name:
    shuffle-buffer-1000, shuffle-buffer-1000-shard-500 or block-shuffle-4-shard-500."""
    batch_size: int | Literal["full"] = 32
    """Examples in one step, over all processes."""
    epochs: int = 50
    """Passes over the training examples."""
    optimizer: Literal["sgd", "momentum", "nesterov", "adam", "adamw", "muon"] = "sgd"
    """The update rule. muon leaves the last layer, biases and norms to AdamW."""
    lr: float | None = None
    """Learning rate. Unset: 0.1 × (1 − momentum), or 0.001 for adam, adamw and muon."""
    momentum: float | None = None
    """Momentum, or Adam's β₁. Unset: 0 for sgd, 0.95 for muon, else 0.9."""
    weight_decay: float = 0.0
    """Added to the gradient, except by adamw and muon, which decay the weights directly."""
    clip: float | None = None
    """Scale the gradient down wherever its norm is above this."""
    precision: Literal["float32", "bf16"] = "float32"
    """bf16 trains in mixed precision. Weights and measurements stay in float32."""
    warmup: float = 0.0
    """Epochs over which the rate rises in a line from 0 to its scheduled value."""
    schedule: Literal["constant", "cosine", "step", "power"] = "constant"
    """step divides the rate by 10 at 1/2 and at 3/4 of the run.
    power multiplies it by (1 + ct)^(−β), where t = step × lr."""
    power_c: float = 1.0
    """c of the power schedule."""
    power_beta: float = 0.5
    """β of the power schedule."""

    every: int | Literal["epoch", "auto", "never"] | None = None
    """Steps between measurements. Unset: 25 to 50 a run or so, at epoch ends where possible.
    auto widens the gap until measuring adds little to training."""
    examples: int | Literal["auto", "all"] = "auto"
    """Training examples to measure on. auto takes as many as --accuracy needs.
    A full-batch run measures on all."""
    accuracy: float = 0.05
    """The relative error to aim at for sharpness and the traces."""
    seed: int = 0
    """Seed of the initial weights, the order of examples and dropout."""
    device: str = "cpu"
    """A torch device, such as cpu or cuda. auto takes the accelerator if there is one."""
    out: Path | None = None
    """Folder for the run. Unset: a new one under runs/."""
    keep_checkpoints: bool = False
    """Keep about 50 checkpoints in --out/checkpoints, for `sgd-dynamics measure`."""
    resume: bool = False
    """Continue the run in --out with its saved options, or start one if there is none."""

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.activation is not None:
            check_choice("--activation", self.activation, get_args(Activation))
        self._check_count("width", words=[None])
        self._check_count("batch_size", words=["full"])
        self._check_count("epochs")
        self._check_count("every", words=[None, "epoch", "auto", "never"])
        self._check_count("examples", least=2, words=["auto", "all"])
        self._check_count("padding")
        self._check_count("seed", least=0)
        if any(int(size) > MOST_OF_ANY for size in re.findall(r"\d+", self.sampler)):
            raise ValueError(f"A size in --sampler can be at most {MOST_OF_ANY:,}.")
        if not 0 <= self.beta < 1:
            raise ValueError(f"--momentum must be at least 0 and below 1, not {self.momentum}.")
        if not 0 < self.rate < LARGEST_FACTOR:
            raise ValueError(f"--lr must be a positive number below 1e30, not {self.lr}.")
        self._check_number("weight_decay", zero=True)
        self._check_number("label_smoothing", below=1, zero=True)
        self._check_number("warmup", zero=True)
        self._check_number("accuracy", below=1)
        self._check_number("clip")
        self._check_number("power_c")
        self._check_number("power_beta", below=1)
        if self.optimizer == "nesterov" and not self.beta:
            raise ValueError("--optimizer nesterov needs a --momentum above 0.")
        if self.resume and self.out is None:
            raise ValueError("--resume needs --out, the folder of the run to continue.")

    def _check_number(self, name: str, below: float = LARGEST_FACTOR, zero: bool = False) -> None:
        value = getattr(self, name)
        if value is not None and not (0 < value < below or (zero and value == 0)):
            least = "at least" if zero else "above"
            raise ValueError(f"{flag(name)} must be {least} 0 and below {below:g}, not {value}.")

    @classmethod
    def of(cls, options: Mapping[str, Any]) -> Self:
        """From the options of a checkpoint or a command, of which any others are ignored."""
        known = {field.name: options[field.name] for field in fields(cls) if field.name in options}
        known["data_dir"] = Path(known.get("data_dir", cls.data_dir))
        return cls(**known)

    @property
    def beta(self) -> float:
        """The momentum, with its default filled in."""
        if self.momentum is not None:
            return self.momentum
        return {"sgd": 0.0, "muon": 0.95}.get(self.optimizer, 0.9)

    @property
    def rate(self) -> float:
        """The learning rate, with its default filled in."""
        if self.lr is not None:
            return self.lr
        adaptive = self.optimizer in ("adam", "adamw", "muon")
        return 0.001 if adaptive else round(0.1 * (1 - self.beta), 12)


def check_choice(what: str, value: object, choices: Collection[str]) -> None:
    """Refuse a name that is not among `choices`, listing them."""
    if value not in choices:
        raise ValueError(f"Unknown {what} {value!r}. Choose from: {', '.join(choices)}.")


def flag(name: str) -> str:
    """The command-line spelling of a field."""
    return "--" + name.replace("_", "-")
