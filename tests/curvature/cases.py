"""One table of models and losses, each with its loss written out example by example."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial

import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils import parametrizations

from tests.curvature import models
from tests.curvature.models import Net, cnn, mlp, two_layers

N = 11
GROUP = 4


@dataclass
class Case:
    model: nn.Module
    loss_fn: Callable
    data: object
    terms: Callable  # float64 model -> (list of logits, each example's share of the loss)
    options: dict = field(default_factory=dict)
    plain: nn.Module | None = None  # the model for the reference, if it is another
    layer_rules: bool = True  # every parameter has one, so traces take a single pass


def double(tensor):
    return tensor.double() if tensor.is_floating_point() else tensor


def by_example(losses):
    return losses.reshape(len(losses), -1).sum(1)


def cross_entropies(logits, y, **options):
    return by_example(F.cross_entropy(logits, y, reduction="none", **options))


def case(model, x, y, loss_fn, shares, group=None, logits=lambda m, x: m(x), **rest):
    def terms(model):
        outputs = torch.cat([logits(model, part.clone()) for part in double(x).split(group or N)])
        return [outputs], shares(outputs, double(y))

    return Case(model, loss_fn, (x, y), terms, {"batch_size": group}, **rest)


def classifier(model, shape=(4,), **rest):
    x, y = torch.randn(N, *shape), torch.randint(3, (N,))
    return case(model, x, y, F.cross_entropy, lambda f, y: cross_entropies(f, y) / N, **rest)


def labelled(loss_fn, shares, model=None, y=None, **rest):
    y = torch.randint(3, (N,)) if y is None else y
    return case(model or mlp(), torch.randn(N, 4), y, loss_fn, shares, **rest)


def before_link(m, x):
    return m[:3](x)


def class_weights():
    weight = torch.tensor([0.2, 1.0, 3.0])

    def shares(f, y):
        return cross_entropies(f, y, weight=weight.double()) / weight.double()[y].sum()

    def loss_fn(f, y):
        return F.cross_entropy(f, y, weight.to(f))

    return labelled(loss_fn, shares)


def ignored_labels():
    y = torch.tensor([-100] * 6 + [0, 1, -100, 2, 1])
    return labelled(F.cross_entropy, lambda f, y: cross_entropies(f, y) / 4, y=y)


def tokens(model, flatten=False, **rest):
    x, y = torch.randint(5, (N, 3)), torch.randint(5, (N, 3))
    y[torch.rand(N, 3) < 0.3] = -100

    def shares(f, y):
        return cross_entropies(f.mT, y) / (y >= 0).sum()

    built = case(model, x, y, lambda f, y: F.cross_entropy(f.mT, y), shares, **rest)
    if flatten:
        built.loss_fn = F.cross_entropy
        built.options["forward"] = lambda m, b: (m(b[0].T).flatten(0, 1), b[1].T.flatten())
    return built


def ragged_causal():
    batches = [torch.randint(5, shape) for shape in [(5, 4), (2, 2), (3, 6)]]

    def loss_fn(f, ids):
        return F.cross_entropy(f[:, :-1].flatten(0, 1), ids[:, 1:].flatten())

    def terms(model):
        logits = [model(ids) for ids in batches]
        sums = [
            cross_entropies(f[:, :-1].mT, ids[:, 1:])
            for f, ids in zip(logits, batches, strict=True)
        ]
        return logits, torch.cat(sums) / (5 * 3 + 2 * 1 + 3 * 5)

    options = {"forward": lambda m, batch: (m(batch["ids"]), batch["ids"])}
    return Case(models.language_model(), loss_fn, [{"ids": ids} for ids in batches], terms, options)


def pixels():
    x, y = torch.randn(N, 2, 2, 2), torch.randint(3, (N, 2, 2))
    model = nn.Sequential(nn.Conv2d(2, 2, 3, padding="same"), nn.Tanh(), nn.Conv2d(2, 3, 1))
    return case(model, x, y, F.cross_entropy, lambda f, y: cross_entropies(f, y) / y.numel())


def two_inputs_two_outputs():
    model = two_layers(lambda m, u, v: ((h := m.a(u * v).tanh()), {"logits": m.b(h), "id": h * 2}))
    data = {"u": torch.randn(N, 4), "v": torch.randn(N, 4), "y": torch.randint(3, (N,))}

    def loss_fn(output, y):
        return F.cross_entropy(output[1]["logits"], y) + output[0].square().mean()

    def terms(model):
        hidden, more = model(data["u"].double(), data["v"].double())
        outputs = [hidden.clone(), more["logits"]]
        shares = cross_entropies(outputs[1], data["y"]) + outputs[0].square().mean(1)
        return outputs, shares / N

    options = {"forward": lambda m, batch: (m(batch["u"], batch["v"]), batch["y"])}
    return Case(model, loss_fn, [{**data, "name": ["text"] * N}], terms, options)


def penalty(reduction):
    model, (x, y) = mlp(), (torch.randn(N, 4), torch.randint(3, (N,)))

    def loss_fn(f, y):
        return F.cross_entropy(f, y, reduction=reduction) + 0.1 * model[0].weight.pow(4).sum()

    def terms(m):
        f = m(x.double())
        data = cross_entropies(f, y) / (N if reduction == "mean" else 1)
        return [f], data + 0.1 * m[0].weight.pow(4).sum() / N

    return Case(model, loss_fn, (x, y), terms, layer_rules=False)


def checkpointed(reentrant):
    model, plain = models.checkpointed(reentrant), two_layers()
    plain.load_state_dict(model.state_dict())
    return classifier(model, plain=plain)


def autocast_inside():
    def forward(m, x):
        with torch.autocast(x.device.type, enabled=x.dtype == torch.float32):
            return m.b(m.a(x).tanh())

    return classifier(two_layers(forward))


def weight_norm():
    def forward(m, x):
        return m.b(F.linear(x, m.g * m.v / m.v.norm(dim=1, keepdim=True), m.bias).tanh())

    model = mlp()
    parametrizations.weight_norm(model[0])
    bias, g, v = (p.detach().clone() for p in model[0].parameters())
    plain = Net(forward, bias=bias, g=g, v=v, b=model[2])
    return classifier(model, plain=plain, layer_rules=False)


def hard_sigmoid():
    model = two_layers(lambda m, x: m.b(F.hardsigmoid(5 * m.a(x), inplace=True)))
    plain = Net(lambda m, x: m.b((5 * m.a(x) / 6 + 0.5).clamp(0, 1)), a=model.a, b=model.b)
    return classifier(model, plain=plain)


def batch_norm_eval():
    model = cnn(nn.BatchNorm2d(2), nn.ReLU())
    model(torch.randn(20, 2, 5, 5) * 2 + 1)
    return image(model.eval())


def squares(f, y):
    return by_example((f - y) ** 2)


image = partial(classifier, shape=(2, 5, 5))
sequence = partial(classifier, shape=(3, 4))
general = partial(classifier, layer_rules=False)

CASES = {
    "mlp": lambda: classifier(mlp()),
    "linear, repeated eigenvalues": lambda: labelled(
        nn.MSELoss(), lambda f, y: squares(f, y) / y.numel(), nn.Linear(4, 3), torch.randn(N, 3)
    ),
    "in-place relu": lambda: classifier(mlp(nn.ReLU(inplace=True))),
    "in-place on the input": lambda: classifier(nn.Sequential(nn.SiLU(inplace=True), mlp())),
    "smooth activations": lambda: classifier(mlp(nn.GELU(), nn.SiLU(), nn.ELU(), nn.Softplus(2))),
    "prelu": lambda: general(mlp(nn.PReLU())),
    "dropout": lambda: classifier(mlp(nn.Tanh(), nn.Dropout(0.5))),
    "unused parameter": lambda: classifier(two_layers(spare=nn.Linear(2, 2))),
    "frozen layer": lambda: classifier(models.frozen()),
    "layer called twice": lambda: classifier(two_layers(lambda m, x: m.b(m.a(m.a(x).tanh())))),
    "weight outside its module": lambda: general(
        two_layers(lambda m, x: m.b(m.a(x).tanh() @ m.a.weight))
    ),
    "weight in a dead branch": lambda: general(
        two_layers(lambda m, x: (m.a(x), m.b((x @ m.a.weight).tanh()))[1])
    ),
    "own parameters": lambda: classifier(
        two_layers(
            lambda m, x: m.b((m.s * m.a(x) + m.t).sin()), s=torch.randn(4), t=torch.randn(())
        )
    ),
    "layer shared by all examples": lambda: general(
        two_layers(lambda m, x: m.b((x + m.a(m.c).sum(0)).tanh()), c=torch.randn(5, 4))
    ),
    "weight norm": weight_norm,
    "custom function": lambda: classifier(two_layers(lambda m, x: m.b(models.Cube.apply(m.a(x))))),
    "experts": lambda: general(models.experts()),
    "examples sorted inside": lambda: general(models.sorted_inside()),
    "checkpointing": lambda: checkpointed(False),
    "reentrant checkpointing": lambda: checkpointed(True),
    "autocast inside": autocast_inside,
    "cnn": lambda: image(cnn(nn.ReLU(), nn.MaxPool2d(2, 1))),
    "strided, grouped, dilated": lambda: image(cnn(stride=(2, 1), groups=2, dilation=(1, 2))),
    "average pooling": lambda: image(cnn(nn.Tanh(), nn.AvgPool2d(3, 2, 1, True, False))),
    "few positions": lambda: classifier(
        nn.Sequential(
            nn.Conv2d(1, 4, 3, (2, 1), (1, 0), (2, 1)), nn.MaxPool2d((2, 1)), nn.Flatten(), mlp()
        ),
        (1, 5, 3),
    ),
    "frames as a batch": lambda: classifier(
        two_layers(
            lambda m, x: m.b(m.a(m.c(x.flatten(0, 1)).tanh().view(len(x), -1, 4)).mean(1)),
            c=nn.Conv2d(1, 2, 2),
        ),
        (2, 1, 3, 3),
    ),
    "reflected padding": lambda: image(cnn(padding_mode="reflect")),
    "conv1d": lambda: sequence(
        nn.Sequential(nn.Conv1d(3, 2, 3, padding=1), nn.MaxPool1d(2), nn.Flatten(), mlp())
    ),
    "conv3d": lambda: classifier(
        nn.Sequential(nn.Conv3d(1, 2, 2), nn.Flatten(), mlp()), (1, 2, 3, 2)
    ),
    "transposed convolution": lambda: image(cnn(nn.ConvTranspose2d(2, 2, 2)), layer_rules=False),
    "padded transposed convolution": lambda: image(
        cnn(nn.ConvTranspose2d(2, 2, 2, 2, (1, 0), 1), nn.Tanh()), layer_rules=False
    ),
    "group and instance norm": lambda: image(
        cnn(nn.GroupNorm(1, 2), nn.Tanh(), nn.InstanceNorm2d(2, affine=True))
    ),
    "batch norm, evaluating": batch_norm_eval,
    "batch norm, training": lambda: general(mlp(nn.BatchNorm1d(4), nn.Tanh())),
    "batch norm in groups": lambda: image(models.residual_block(), group=GROUP, layer_rules=False),
    "own batch statistics": lambda: general(
        two_layers(lambda m, x: m.b(((h := m.a(x)) - h.mean(0)).tanh())), group=GROUP
    ),
    "statistics behind a zero layer": lambda: general(models.zero_head()),
    "transformer": lambda: sequence(models.transformer()),
    "time-first transformer": lambda: sequence(models.transformer(batch_first=False)),
    "class token and positions": lambda: sequence(models.positions()),
    "positions used twice": lambda: sequence(models.positions(twice=True), layer_rules=False),
    "hard sigmoid": hard_sigmoid,
    "lstm": lambda: sequence(models.recurrent(nn.LSTM)),
    "gru": lambda: sequence(models.recurrent(nn.GRU)),
    "two-way rnn": lambda: sequence(models.recurrent(nn.RNN, bidirectional=True)),
    "two-way lstm": lambda: sequence(models.recurrent(nn.LSTM, bidirectional=True)),
    "lstm without bias": lambda: sequence(models.recurrent(nn.LSTM, bias=False), layer_rules=False),
    "tokens": lambda: tokens(models.language_model()),
    "tokens, flattened time first": lambda: tokens(models.language_model(), flatten=True),
    "padding token": lambda: tokens(models.language_model(padding_idx=1)),
    "tied embedding": lambda: tokens(models.language_model(tied=True)),
    "tied embedding, looked up twice": lambda: tokens(
        Net(
            lambda m, x: F.linear((m.table(x) * m.table(x.flip(1))).tanh(), m.table.weight),
            table=nn.Embedding(5, 4, padding_idx=1),
        )
    ),
    "convolution on two scales": lambda: image(
        two_layers(
            lambda m, x: m.b(m.c(x).tanh().mean((2, 3)) * m.c(x[..., :2, :2]).flatten(1)),
            c=nn.Conv2d(2, 4, 2),
        )
    ),
    "layer on examples and on a constant": lambda: general(
        two_layers(lambda m, x: m.b((m.a(x) * m.a(m.c).sum(0)).tanh()), c=torch.randn(5, 4))
    ),
    "ragged batches, shifted labels": ragged_causal,
    "pixels": pixels,
    "two inputs, two outputs": two_inputs_two_outputs,
    "class weights": class_weights,
    "ignored labels": ignored_labels,
    "label smoothing": lambda: labelled(
        nn.CrossEntropyLoss(label_smoothing=0.2),
        lambda f, y: cross_entropies(f, y, label_smoothing=0.2) / N,
    ),
    "temperature": lambda: labelled(
        lambda f, y: F.cross_entropy(f / 0.3, y), lambda f, y: cross_entropies(f / 0.3, y) / N
    ),
    "sum": lambda: labelled(nn.CrossEntropyLoss(reduction="sum"), cross_entropies),
    "log-softmax and nll": lambda: labelled(
        F.nll_loss,
        lambda f, y: cross_entropies(f, y) / N,
        mlp(end=[nn.LogSoftmax(1)]),
        logits=before_link,
    ),
    "sigmoid and bce": lambda: labelled(
        nn.BCELoss(),
        lambda f, y: by_example(F.softplus(f) - y * f) / y.numel(),
        mlp(end=[nn.Sigmoid()]),
        torch.rand(N, 3),
        logits=before_link,
    ),
    "one squeezed sigmoid": lambda: labelled(
        nn.BCELoss(),
        lambda f, y: (F.softplus(f[:, 0]) - y * f[:, 0]) / N,
        mlp(outputs=1, end=[nn.Sigmoid(), nn.Flatten(0)]),
        torch.rand(N),
        logits=before_link,
    ),
    "sigmoid and squared error": lambda: labelled(
        lambda f, y: 0.5 * (f - y).square().sum(1).mean(),
        lambda f, y: squares(f, y) / (2 * N),
        mlp(end=[nn.Sigmoid()]),
        torch.rand(N, 3),
    ),
    "loss that is not convex": lambda: labelled(
        lambda f, y: (3 * f - y).cos().mean(),
        lambda f, y: (3 * f - y).cos().mean(1) / N,
        y=torch.randn(N, 3),
    ),
    "penalty under a mean": lambda: penalty("mean"),
    "penalty under a sum": lambda: penalty("sum"),
}
