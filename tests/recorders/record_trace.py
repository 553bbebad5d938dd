"""The module whose trace is kept in tests/data/formats/trace-v1.json. Running this prints one."""

import json

import torch
from torch import nn

import zsim

VOCAB, WIDTH, HEADS, LENGTH = 512, 64, 4, 32


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.qkv = nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 3 * WIDTH)
        self.mix = nn.Conv1d(WIDTH, WIDTH, 3, padding=1)

    def forward(self, stream):
        parts = self.qkv(self.norm(stream)).unflatten(2, (3 * HEADS, -1)).transpose(1, 2)
        attended = nn.functional.scaled_dot_product_attention(*parts.chunk(3, 1), is_causal=True)
        return stream + self.mix(attended.transpose(1, 2).flatten(2).mT).relu().mT


class Tiny(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed = nn.Embedding(VOCAB, WIDTH)
        self.blocks = nn.Sequential(Block(), Block())
        self.head = nn.Linear(WIDTH, VOCAB, bias=False)

    def forward(self, ids):
        logits = self.head(self.blocks(self.embed(ids)))
        return nn.functional.cross_entropy(logits.flatten(0, 1), ids.flatten())


if __name__ == "__main__":
    print(json.dumps(zsim.from_torch(Tiny(), sample=torch.zeros(2, LENGTH, dtype=torch.long))))
