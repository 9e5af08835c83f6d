"""A learned image codec with GDN and a scale hyperprior (Balle et al., 2018).

An arithmetic decoder must compute the encoder's probabilities exactly, or the rest of the image is lost. This trains
the codec briefly, and then has other processes work out those probabilities under other conditions.
"""

import argparse
import hashlib
import os
import subprocess
import sys
import tempfile
from pathlib import Path

import convdrop as cd
import convdrop.nn.functional as F
from convdrop import nn, optim
from convdrop._demo import idx


class GDN(nn.Module):
    def __init__(self, channels: int, inverse: bool = False) -> None:
        super().__init__()
        self.inverse = inverse
        self.beta, self.gamma = nn.Parameter(cd.ones(channels)), nn.Parameter(0.3 * cd.eye(channels) + 0.01)

    def forward(self, x: cd.Tensor) -> cd.Tensor:
        energy = F.conv2d(x**2, (self.gamma**2)[..., None, None], self.beta**2 + 1e-6)
        return x * (energy.sqrt() if self.inverse else energy.rsqrt())


def probability(values: cd.Tensor, scales: cd.Tensor) -> cd.Tensor:
    """That a normal number with mean 0 rounds to each value."""
    near, far = (cd.erfc((values.abs() + side) / scales * 0.7071067811865476) for side in (-0.5, 0.5))
    return ((near - far) / 2).clamp(min=1e-9)


class Codec(nn.Module):
    def __init__(self, n: int = 24) -> None:
        super().__init__()
        self.analysis = nn.Sequential(nn.Conv2d(1, n, 5, 2, 2), GDN(n), nn.Conv2d(n, n, 5, 2, 2))
        self.synthesis = nn.Sequential(
            nn.ConvTranspose2d(n, n, 5, 2, 2, 1), GDN(n, True), nn.ConvTranspose2d(n, 1, 5, 2, 2, 1)
        )
        self.summary = nn.Sequential(nn.Conv2d(n, n, 3, 2, 1), nn.ReLU(), nn.Conv2d(n, 4, 3, 1, 1))
        self.prior = nn.Sequential(
            nn.ConvTranspose2d(4, n, 3, 2, 1), nn.ReLU(), nn.Conv2d(n, n, 3, 1, 1), nn.Softplus()
        )

    def quantize(self, x: cd.Tensor) -> cd.Tensor:
        return x + cd.rand_like(x) - 0.5 if self.training else x.round()

    def forward(self, x: cd.Tensor) -> tuple[cd.Tensor, cd.Tensor, cd.Tensor, cd.Tensor]:
        """The reconstruction, the bits spent, and the entropy model: the latents' scales and probabilities."""
        latents = self.analysis(x * 8)
        y, z = self.quantize(latents), self.quantize(self.summary(latents.abs()))
        scales = self.prior(z) + 0.11
        chances = probability(y, scales)
        bits = -chances.log2().sum() - probability(z, cd.full_like(z, 2)).log2().sum()
        return self.synthesis(y) / 8, bits, scales, chances


def images(name: str) -> cd.Tensor:
    return cd.tensor(idx.read_split(idx.SHIPPED, name).images).unsqueeze(1) / 255


def train(steps: int) -> Codec:
    cd.manual_seed(0)
    codec, data = Codec(), images("train")
    optimizer = optim.Adam(codec.parameters(), 2e-3)
    for step in range(steps):
        x = data[cd.randint(len(data), (16,))]
        decoded, bits, _, _ = codec(x)
        rate, error = bits / x.numel(), F.mse_loss(decoded, x)
        optimizer.zero_grad()
        (rate + 200 * error).backward()
        optimizer.step()
        if step % 100 == 0:
            print(f"step {step}: {rate:.2f} bits a pixel, squared error {error:.4f}", flush=True)
    return codec


@cd.no_grad()
def entropy_hash(weights: Path, batch: int, device: str) -> str:
    codec = Codec().to(device).eval()
    codec.load_state_dict(cd.load(weights))
    entropy = [cd.cat(codec(x)[2:], dim=1) for x in images("t10k")[:6].to(device).split(batch)]
    return hashlib.sha256(cd.cat(entropy).cpu().numpy().tobytes()).hexdigest()


def compare(weights: Path) -> bool:
    conditions = [("cpu", 6, {}), ("cpu", 1, {"OMP_NUM_THREADS": "1"}), ("cpu", 4, {"CONVDROP_ISA": "scalar"})]
    hashes = set()
    for device, batch, settings in conditions + [("cuda", 3, {})] * cd.cuda.is_available():
        command = [sys.executable, __file__, "--weights", weights, "--batch", str(batch), "--device", device]
        found = subprocess.check_output(command, env={**os.environ, **settings}, text=True).strip()
        print(f"{found[:16]} on {device}, at batch {batch}", *map("=".join, settings.items()))
        hashes.add(found)
    print("The entropy parameters are", "identical." if len(hashes) == 1 else "DIFFERENT.")
    return len(hashes) == 1


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=500)
    parser.add_argument("--weights", type=Path, help="only print the entropy parameters' hash under these weights")
    parser.add_argument("--batch", type=int, default=1)
    parser.add_argument("--device", default="cpu")
    options = parser.parse_args()
    if options.weights:
        print(entropy_hash(options.weights, options.batch, options.device))
        sys.exit()
    with tempfile.TemporaryDirectory() as folder:
        cd.save(train(options.steps), Path(folder, "codec.safetensors"))
        sys.exit(not compare(Path(folder, "codec.safetensors")))
