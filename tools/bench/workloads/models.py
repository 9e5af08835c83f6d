"""Other people's networks, with seeded weights. `build(name)` gives a module of one tensor, and an input."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import nn


class Network(NamedTuple):
    make: Callable[[], nn.Module]
    shape: tuple[int, ...]


class Picked(nn.Module):
    """One field of what one of a model's methods returns."""

    def __init__(self, model: nn.Module, field: str, method: str = "__call__") -> None:
        super().__init__()
        self.model, self.field, self.method = model, field, method

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return getattr(getattr(self.model, self.method)(x), self.field)


def from_transformers(name: str, field: str | None = "logits", **config: Any) -> Callable[[], nn.Module]:
    def make() -> nn.Module:
        import transformers

        kind = getattr(transformers, name)
        model = kind(kind.config_class(**config))
        return Picked(model, field) if field else model

    return make


def vae_decoder() -> nn.Module:
    from diffusers import AutoencoderKL

    blocks = {"down_block_types": ["DownEncoderBlock2D"] * 3, "up_block_types": ["UpDecoderBlock2D"] * 3}
    return Picked(AutoencoderKL(block_out_channels=(64, 128, 128), layers_per_block=1, **blocks), "sample", "decode")


def unet_3d() -> nn.Module:
    from monai.networks.nets import BasicUNet

    return BasicUNet(3, 1, 2, features=(16, 16, 32, 64, 128, 16))


IMAGE = (1, 3, 224, 224)
SMALL_TRANSFORMER = {"hidden_size": 384, "num_attention_heads": 6, "intermediate_size": 1536}
SMALL_REGNET = {"depths": [1, 3, 7, 4], "hidden_sizes": [48, 112, 256, 608], "groups_width": 16}

NETWORKS = {
    "ResNet-50": Network(from_transformers("ResNetForImageClassification"), IMAGE),
    "MobileNetV2": Network(from_transformers("MobileNetV2ForImageClassification", initializer_range=0.2), IMAGE),
    "ConvNeXt-T": Network(from_transformers("ConvNextForImageClassification"), IMAGE),
    "HiFi-GAN": Network(from_transformers("SpeechT5HifiGan", None), (1, 64, 80)),
    "VAE decoder": Network(vae_decoder, (1, 4, 32, 32)),
    "3-D U-Net": Network(unet_3d, (1, 1, 48, 48, 48)),
    # Nothing is tuned on these three.
    "ViT-S": Network(from_transformers("ViTForImageClassification", num_labels=1000, **SMALL_TRANSFORMER), IMAGE),
    "RegNetY-600MF": Network(
        from_transformers("RegNetForImageClassification", num_labels=1000, **SMALL_REGNET), (8, 3, 160, 160)
    ),
    "Wav2Vec2": Network(from_transformers("Wav2Vec2ForCTC", num_hidden_layers=4, **SMALL_TRANSFORMER), (1, 24000)),
}


def example(shape: tuple[int, ...], seed: int = 1) -> torch.Tensor:
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed))


def build(name: str) -> tuple[nn.Module, torch.Tensor]:
    torch.manual_seed(0)
    return NETWORKS[name].make().eval(), example(NETWORKS[name].shape)
