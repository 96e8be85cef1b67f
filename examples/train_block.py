"""Trains a transformer block twice from the same weights: in eager PyTorch, and compiled by rocKE.

It needs rocke-torch. With no GPU the block is tiny, and rocKE's kernels are emulated.
"""

import copy

import torch
from torch import nn
from torch.nn import functional

import rocke_torch

STEPS = 20


class Block(nn.Module):
    """With an embedding and a head round it, so that it predicts the next token."""

    def __init__(self, tokens, width, heads):
        super().__init__()
        self.heads = heads
        self.embedding, self.head = nn.Embedding(tokens, width), nn.Linear(width, tokens)
        self.norm, self.qkv = nn.LayerNorm(width), nn.Linear(width, 3 * width)
        self.projection = nn.Linear(width, width)
        self.mlp = nn.Sequential(
            nn.LayerNorm(width), nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width)
        )

    def forward(self, text):
        x = self.embedding(text)
        q, k, v = self.qkv(self.norm(x)).unflatten(-1, (3, self.heads, -1)).permute(2, 0, 3, 1, 4)
        attended = functional.scaled_dot_product_attention(q, k, v, is_causal=True)
        x = x + self.projection(attended.transpose(1, 2).flatten(2))
        return self.head(x + self.mlp(x))


def train(model, batches):
    """Yields the loss of each step before its backward pass. Weights are fp32; products, bf16."""
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.4 / model.head.in_features)
    for text in batches:
        with torch.autocast(text.device.type, torch.bfloat16):
            logits = model(text[:, :-1])
        loss = functional.cross_entropy(logits.float().flatten(0, 1), text[:, 1:].flatten())
        optimizer.zero_grad()
        yield loss.item()
        loss.backward()
        optimizer.step()


def prepare(device):
    """A model and its batches. Each text repeats three tokens, which only attention can learn."""
    torch.manual_seed(0)
    width, heads, batch, positions = (512, 8, 16, 512) if device == "cuda" else (64, 2, 2, 32)
    motifs = torch.randint(16, (STEPS, batch, 3), device=device)
    return Block(64, width, heads).to(device), motifs.tile(positions)[..., : positions + 1]


if __name__ == "__main__":
    model, batches = prepare("cuda" if torch.cuda.is_available() else "cpu")
    backend = rocke_torch.Backend(emulate="gfx950")
    compiled = torch.compile(copy.deepcopy(model), backend=backend, fullgraph=True)
    losses = list(zip(train(model, batches), train(compiled, batches), strict=True))

    print(backend.explanation, "\n\nstep  PyTorch    rocKE")
    for step, (theirs, ours) in enumerate(losses):
        print(f"{step:4} {theirs:8.4f} {ours:8.4f}")
    print(f"The largest gap is {max(abs(theirs - ours) for theirs, ours in losses):.4f}.")
