"""A WGAN with a gradient penalty (Gulrajani et al., 2017) on Fashion-MNIST. The penalty needs a second derivative."""

import argparse
import hashlib

import convdrop as cd
from convdrop import autograd, nn, optim
from convdrop._demo import idx

NOISE = 64


def critic_network() -> nn.Module:
    layers = []
    for inputs, outputs, kernel in ((1, 32, 4), (32, 64, 4), (64, 128, 3)):
        layers += [nn.Conv2d(inputs, outputs, kernel, stride=2, padding=1), nn.LeakyReLU(0.2)]
    return nn.Sequential(*layers, nn.Flatten(), nn.Linear(128 * 4 * 4, 1))


def generator_network() -> nn.Module:
    return nn.Sequential(
        nn.ConvTranspose2d(NOISE, 64, 7, bias=False),
        nn.BatchNorm2d(64),
        nn.ReLU(),
        nn.ConvTranspose2d(64, 32, 4, stride=2, padding=1, bias=False),
        nn.BatchNorm2d(32),
        nn.ReLU(),
        nn.ConvTranspose2d(32, 1, 4, stride=2, padding=1),
        nn.Tanh(),
    )


def gradient_penalty(critic: nn.Module, real: cd.Tensor, fake: cd.Tensor) -> cd.Tensor:
    between = real.lerp(fake, cd.rand(len(real), 1, 1, 1, device=real.device)).requires_grad_()
    (slope,) = autograd.grad(critic(between).sum(), between, create_graph=True)
    return ((slope.flatten(1).norm(dim=1) - 1) ** 2).mean()


class Trainer:
    def __init__(self, device: str) -> None:
        self.critic, self.generator = critic_network().to(device), generator_network().to(device)
        self.optimizers = [optim.Adam(each.parameters(), 2e-4, (0.5, 0.9)) for each in (self.critic, self.generator)]

    def step(self, real: cd.Tensor) -> cd.Tensor:
        """Updates the critic, then the generator. Returns the critic's loss."""
        fake = self.generator(cd.randn(len(real), NOISE, 1, 1, device=real.device))
        loss = self.critic(fake.detach()).mean() - self.critic(real).mean()
        loss = loss + 10 * gradient_penalty(self.critic, real, fake.detach())
        self.optimizers[0].zero_grad()
        loss.backward()
        self.optimizers[0].step()

        self.optimizers[1].zero_grad()
        (-self.critic(fake).mean()).backward(inputs=list(self.generator.parameters()))
        self.optimizers[1].step()
        return loss.detach()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=500)
    parser.add_argument("--batch", type=int, default=32)
    parser.add_argument("--device", default="cpu")
    options = parser.parse_args()
    images = cd.tensor(idx.read_split(idx.SHIPPED, "train").images, device=options.device).unsqueeze(1)
    cd.manual_seed(0)
    trainer = Trainer(options.device)
    for step in range(options.steps):
        loss = trainer.step(images[cd.randint(len(images), (options.batch,))] / 127.5 - 1)
        if step % 50 == 0:
            print(f"step {step}: critic's loss {loss:.3f}", flush=True)
    samples = trainer.generator.eval()(cd.randn(4, NOISE, 1, 1, device=options.device))
    print(f"sha256={hashlib.sha256(samples.numpy(force=True).tobytes()).hexdigest()}")
