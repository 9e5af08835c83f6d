"""A causal, dilated TCN. Fed a signal in chunks of any size, it gives the very bits that it gives for the whole."""

import argparse
import sys

import convdrop as cd
import convdrop.nn.functional as F
from convdrop import nn, optim
from convdrop.nn.utils.parametrizations import weight_norm


class Block(nn.Module):
    def __init__(self, channels: int, dilation: int) -> None:
        super().__init__()
        self.conv = weight_norm(nn.Conv1d(channels, channels, 3, dilation=dilation))
        self.dropout, self.reach = nn.Dropout1d(0.05), 2 * dilation

    def forward(self, x: cd.Tensor, past: cd.Tensor | None) -> tuple[cd.Tensor, cd.Tensor]:
        """The output, and the past that the next chunk needs."""
        seen = F.pad(x, (self.reach, 0)) if past is None else cd.cat([past, x], dim=2)
        return x + self.dropout(F.gelu(self.conv(seen))), seen[..., -self.reach :]


class TCN(nn.Module):
    def __init__(self, channels: int = 16, levels: int = 5) -> None:
        super().__init__()
        self.first, self.last = nn.Conv1d(1, channels, 1), nn.Conv1d(channels, 1, 1)
        self.blocks = nn.ModuleList(Block(channels, 2**level) for level in range(levels))

    def forward(self, x: cd.Tensor, pasts: list[cd.Tensor | None] | None = None) -> cd.Tensor:
        """`pasts` carries a stream from one call to the next."""
        pasts, x = pasts or [None] * len(self.blocks), self.first(x)
        for level, block in enumerate(self.blocks):
            x, pasts[level] = block(x, pasts[level])
        return self.last(x)


def signals(count: int, length: int, device: str) -> cd.Tensor:
    """Noisy triangle waves."""
    phase = cd.arange(length, device=device) * (0.02 + cd.rand(count, 1, 1, device=device) / 20)
    return (phase % 2 - 1).abs() + cd.randn(count, 1, length, device=device) / 50


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=200)
    parser.add_argument("--device", default="cpu")
    options = parser.parse_args()
    cd.manual_seed(0)
    model = TCN().to(options.device)
    optimizer = optim.Adam(model.parameters(), 3e-3)
    for step in range(options.steps):
        x = signals(8, 256, options.device)
        loss = F.mse_loss(model(x[..., :-1]), x[..., 1:])
        optimizer.zero_grad()
        loss.backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1)
        optimizer.step()
        if step % 50 == 0:
            print(f"step {step}: the next value's squared error is {loss:.5f}")

    model.eval().requires_grad_(False)
    x, pasts = signals(1, 1000, options.device), [None] * len(model.blocks)
    sizes = [1, 1, 7, 160, 33, 500, 298]
    same = cd.equal(cd.cat([model(chunk, pasts) for chunk in x.split(sizes, dim=2)], dim=2), model(x))
    print(f"Chunks of {sizes} give {'the same bits as' if same else 'OTHER BITS than'} the whole signal.")
    sys.exit(not same)
