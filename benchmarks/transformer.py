"""A causal transformer language model. A control: most steps bring a new sequence length.

The blocks are those of Vaswani et al., with the norms first as in GPT-2.
"""

import random
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import nn

from common.clock import Clock
from common.options import make_parser, parse, set_up, sized
from common.results import Results

DROPOUT = 0.1


@dataclass(frozen=True)
class Size:
    layers: int
    width: int
    heads: int
    vocabulary: int
    lengths: range
    batch: int


SIZES = {
    "full": Size(layers=6, width=512, heads=8, vocabulary=8192, lengths=range(32, 513), batch=8),
    "tiny": Size(layers=2, width=16, heads=2, vocabulary=32, lengths=range(4, 65), batch=4),
}


class Block(nn.Module):
    def __init__(self, width, heads):
        super().__init__()
        self.heads = heads
        self.project = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, 3 * width))
        self.merge = nn.Sequential(nn.Linear(width, width), nn.Dropout(DROPOUT))
        self.feed_forward = nn.Sequential(
            nn.LayerNorm(width),
            nn.Linear(width, 4 * width),
            nn.GELU(),
            nn.Linear(4 * width, width),
            nn.Dropout(DROPOUT),
        )

    def forward(self, x):
        projected = self.project(x).unflatten(2, (3, self.heads, -1))
        queries, keys, values = projected.permute(2, 0, 3, 1, 4)
        attended = F.scaled_dot_product_attention(queries, keys, values, is_causal=True)
        x = x + self.merge(attended.transpose(1, 2).flatten(2))
        return x + self.feed_forward(x)


class LanguageModel(nn.Module):
    def __init__(self, size):
        super().__init__()
        self.tokens = nn.Embedding(size.vocabulary, size.width)
        self.positions = nn.Embedding(max(size.lengths), size.width)
        self.blocks = nn.Sequential(*(Block(size.width, size.heads) for _ in range(size.layers)))
        self.head = nn.Sequential(nn.LayerNorm(size.width), nn.Linear(size.width, size.vocabulary))

    def forward(self, tokens):
        positions = torch.arange(tokens.size(1), device=tokens.device)
        return self.head(self.blocks(self.tokens(tokens) + self.positions(positions)))


def sequences(size, seed):
    """Endless batches of random tokens. The longest comes first, and sets the peak memory."""
    lengths = random.Random(seed)
    length = max(size.lengths)
    while True:
        yield torch.randint(size.vocabulary, (size.batch, length + 1))
        length = lengths.choice(size.lengths)


def main():
    options = parse(make_parser(__doc__))
    size = sized(SIZES, options)
    device = set_up(options)
    clock, results = Clock(options, device), Results(options)

    model = LanguageModel(size).to(device)
    if len(options.device_ids) > 1:
        model = nn.DataParallel(model, options.device_ids)
    optimizer = torch.optim.AdamW(model.parameters(), lr=3e-4)

    for tokens in clock.over(sequences(size, options.seed)):
        tokens = tokens.to(device)
        logits = model(tokens[:, :-1])
        loss = F.cross_entropy(logits.flatten(0, 1), tokens[:, 1:].flatten())
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        print(f"step {clock.step}: length {logits.size(1)}, loss {loss.item():.4f}")
        results.add("train", loss)

    clock.report()
    results.save(model=model.state_dict())


if __name__ == "__main__":
    main()
