"""A small GPT trained with Muon and AdamW, in the style of nanoGPT, with a loss spike injected.

    python examples/nanogpt_muon.py [--steps 300] [--spike-at 200] [--out runs/nanogpt]

Three lines attach the tracker: `options`, `sgd.track` and the summary. The text that it learns is
the source of Python's argparse.
"""

import argparse
import inspect

import torch
import torch.nn.functional as F
from torch import nn

import sgd_dynamics as sgd

WIDTH, HEADS, LAYERS, BLOCK, BATCH = 32, 2, 2, 32, 16


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm_1, self.norm_2 = nn.LayerNorm(WIDTH), nn.LayerNorm(WIDTH)
        self.qkv, self.out = nn.Linear(WIDTH, 3 * WIDTH), nn.Linear(WIDTH, WIDTH)
        self.up, self.down = nn.Linear(WIDTH, 4 * WIDTH), nn.Linear(4 * WIDTH, WIDTH)

    def forward(self, x):
        q, k, v = self.qkv(self.norm_1(x)).unflatten(-1, (3, HEADS, -1)).permute(2, 0, 3, 1, 4)
        attended = F.scaled_dot_product_attention(q, k, v, is_causal=True)
        x = x + self.out(attended.transpose(1, 2).flatten(2))
        return x + self.down(F.gelu(self.up(self.norm_2(x))))


class GPT(nn.Module):
    def __init__(self, vocabulary):
        super().__init__()
        self.tokens, self.positions = nn.Embedding(vocabulary, WIDTH), nn.Embedding(BLOCK, WIDTH)
        self.blocks = nn.Sequential(*(Block() for _ in range(LAYERS)))
        self.norm, self.head = nn.LayerNorm(WIDTH), nn.Linear(WIDTH, vocabulary)

    def forward(self, ids, targets):
        x = self.tokens(ids) + self.positions(torch.arange(ids.shape[1], device=ids.device))
        logits = self.head(self.norm(self.blocks(x)))
        return logits, F.cross_entropy(logits.flatten(0, 1), targets.flatten())


def main(steps, spike_at, out):
    torch.manual_seed(0)
    letters, text = torch.tensor(list(inspect.getsource(argparse).encode())).unique(
        return_inverse=True
    )

    def get_batch():
        places = torch.randint(len(text) - BLOCK, (BATCH, 1)) + torch.arange(BLOCK)
        return text[places], text[places + 1]

    model = GPT(len(letters))
    matrices = [p for p in model.blocks.parameters() if p.dim() == 2]
    others = [p for p in model.parameters() if p not in set(matrices)]
    muon, adamw = torch.optim.Muon(matrices, lr=0.02), torch.optim.AdamW(others, lr=0.003)

    def factor(step):
        return min(1, (step + 1) / 20) * (40 if spike_at <= step < spike_at + 5 else 1)

    schedulers = [torch.optim.lr_scheduler.LambdaLR(one, factor) for one in (muon, adamw)]

    options = {"forward": lambda model, batch: (model(*batch)[0].mT, batch[1]), "examples": 32}
    with sgd.track(model, [muon, adamw], F.cross_entropy, get_batch, log_dir=out, **options) as t:
        for _ in range(steps):
            _, loss = model(*get_batch())
            loss.backward()
            nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            for part in (muon, adamw, *schedulers):
                part.step()
            model.zero_grad()
    print(t.summary())


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--steps", type=int, default=300)
    parser.add_argument("--spike-at", type=int, default=200, help="the first of five wild steps")
    parser.add_argument("--out", help="a folder for the run")
    main(**vars(parser.parse_args()))
