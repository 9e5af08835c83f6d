"""Programs from other libraries' own classes: small for the tests, and `full` for the benchmark.

`python programs.py NAME [ARGUMENT]` runs a small one, and prints a hash of what it gives.
"""

import hashlib
import pickle
import sys
from pathlib import Path
from unittest.mock import MagicMock

import numpy as np
import torch
import torch.nn.functional as F
from torch import nn


def without_compressais_datasets() -> None:
    """It imports these for its datasets and point clouds, and they take gigabytes."""
    # Dynamo looks for pandas as it is imported, and would trip over the mock.
    import torch._dynamo  # noqa: F401

    for name in "torchvision", "torchvision.transforms", "torch_geometric", "torch_geometric.transforms", "pandas":
        sys.modules[name] = MagicMock(BaseTransform=object)
    for name in "torch_geometric.data", "torch_geometric.data.datapipes":
        sys.modules[name] = MagicMock()


def hyperprior(full: bool, bitstream: str | None = None) -> list[torch.Tensor]:
    """With `bitstream`, it decompresses what that file holds, or else writes the file."""
    without_compressais_datasets()
    from compressai.losses import RateDistortionLoss
    from compressai.models import ScaleHyperprior

    model = ScaleHyperprior(128, 192) if full else ScaleHyperprior(16, 24)
    images = torch.rand(4, 3, 256, 256) if full else torch.rand(2, 3, 64, 64)
    optimizer = torch.optim.Adam(model.parameters(), 1e-3)
    for _ in range(2):
        optimizer.zero_grad()
        (RateDistortionLoss()(model(images), images)["loss"] + model.aux_loss()).backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
    with torch.no_grad():
        # So early in training, every latent would round to 0, and every scale would take one table.
        model.g_a[-1].weight *= 100
        model.h_s[-2].weight *= 100
        model.eval().update(force=True)
        if bitstream and Path(bitstream).exists():
            packed = pickle.loads(Path(bitstream).read_bytes())
        else:
            packed = model.compress(images[:1])
        if bitstream:
            Path(bitstream).write_bytes(pickle.dumps(packed))
        stream = torch.tensor(list(b"".join(each for strings in packed["strings"] for each in strings)))
        return [*model.state_dict().values(), stream, model.decompress(packed["strings"], packed["shape"])["x_hat"]]


def segmentation(full: bool) -> list[torch.Tensor]:
    from monai.data import DataLoader, Dataset
    from monai.losses import DiceCELoss
    from monai.networks.nets import UNet
    from monai.transforms import Compose, RandAffined

    warp = RandAffined(
        ["image", "label"], prob=1, rotate_range=[0.3] * 3, scale_range=[0.1] * 3, mode=["bilinear", "nearest"]
    )
    side, widths = (64, (16, 32, 64, 128, 256)) if full else (16, (4, 8, 16))
    scans = [{"image": each, "label": (each > 0).float()} for each in torch.randn(4 + 4 * full, 1, side, side, side)]
    loader = DataLoader(Dataset(scans, Compose([warp]).set_random_state(0)), batch_size=2, shuffle=True, num_workers=1)
    model = UNet(3, 1, 2, widths, [2] * (len(widths) - 1), num_res_units=1 + full)
    loss = DiceCELoss(to_onehot_y=True, softmax=True)
    optimizer = torch.optim.AdamW(model.parameters(), 1e-2)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 3)
    for batch in loader:
        optimizer.zero_grad()
        loss(model(batch["image"]), batch["label"]).backward()
        optimizer.step()
        schedule.step()
    return list(model.state_dict().values())


@torch.no_grad()
def diffusion(full: bool) -> list[torch.Tensor]:
    from diffusers import AutoencoderKL, DDIMScheduler, UNet2DConditionModel

    blocks = {
        "down_block_types": ["CrossAttnDownBlock2D", "DownBlock2D"],
        "up_block_types": ["UpBlock2D", "CrossAttnUpBlock2D"],
    }
    side, widths, text = (32, (128, 256), torch.randn(1, 77, 768)) if full else (8, (32, 32), torch.randn(1, 5, 16))
    unet = UNet2DConditionModel(
        side, block_out_channels=widths, layers_per_block=1, cross_attention_dim=text.shape[2], **blocks
    )
    schedule, latents = DDIMScheduler(beta_schedule="scaled_linear"), torch.randn(1, 4, side, side)
    schedule.set_timesteps(10 if full else 3)
    for step in schedule.timesteps:
        latents = schedule.step(unet.eval()(latents, step, text).sample, step, latents, eta=0.5).prev_sample
    return [AutoencoderKL(block_out_channels=widths[1:]).eval().decode(latents).sample]


@torch.no_grad()
def speech(full: bool) -> list[torch.Tensor]:
    from transformers import VitsConfig, VitsModel

    sizes = {"hidden_size": 16, "ffn_dim": 32, "flow_size": 16, "upsample_initial_channel": 32, "num_hidden_layers": 2}
    config = VitsConfig() if full else VitsConfig(**sizes, posterior_encoder_num_wavenet_layers=2)
    return [VitsModel(config).eval()(torch.arange(100 if full else 9)[None] % 38).waveform]


def vocoder(full: bool) -> list[torch.Tensor]:
    from transformers import SpeechT5HifiGan, SpeechT5HifiGanConfig

    config = SpeechT5HifiGanConfig(upsample_initial_channel=512 if full else 32, initializer_range=0.1)
    model, (size, frames) = SpeechT5HifiGan(config), (1024, 32) if full else (512, 8)
    model.apply_weight_norm()
    optimizer, filters = torch.optim.AdamW(model.parameters(), 2e-4), torch.rand(80, size // 2 + 1)

    def mel(sound: torch.Tensor) -> torch.Tensor:
        spectrum = torch.stft(sound, size, size // 4, window=torch.hann_window(size), return_complex=True)
        return (filters @ spectrum.abs()).clamp(min=1e-5).log()

    F.l1_loss(mel(model(torch.randn(2, frames, 80))), mel(torch.randn(2, 256 * frames))).backward()
    optimizer.step()
    return list(model.state_dict().values())


@torch.no_grad()
def whisper(full: bool) -> list[torch.Tensor]:
    from transformers import WhisperForConditionalGeneration

    results, features = [], torch.randn(1, 80, 3000)
    for dtype in (torch.float32, torch.bfloat16):
        model = WhisperForConditionalGeneration.from_pretrained("openai/whisper-tiny", dtype=dtype)
        count = {"min_new_tokens": 30, "max_new_tokens": 30} if full else {"max_new_tokens": 4}
        found = model.generate(features.to(dtype), **count, return_dict_in_generate=True, output_logits=True)
        results += [found.sequences, *[each.float() for each in found.logits]]
    return results


class Recogniser(nn.Module):
    def __init__(self, bins: int = 20, width: int = 16, classes: int = 9) -> None:
        super().__init__()
        self.front, self.head = nn.Conv1d(bins, width * 3 // 2, 3), nn.Linear(2 * width, classes)
        self.recurrent = nn.GRU(width * 3 // 2, width, 2, dropout=0.1, bidirectional=True)

    def forward(self, features: torch.Tensor, lengths: torch.Tensor) -> torch.Tensor:
        packed = nn.utils.rnn.pack_padded_sequence(
            F.gelu(self.front(features)).permute(2, 0, 1), lengths - 2, False, False
        )
        return self.head(nn.utils.rnn.pad_packed_sequence(self.recurrent(packed)[0])[0]).log_softmax(2)


def recogniser(full: bool) -> list[torch.Tensor]:
    batch, frames, bins, width, classes = (16, 300, 80, 256, 29) if full else (3, 30, 20, 16, 9)
    model, features = Recogniser(bins, width, classes), torch.randn(batch, bins, frames)
    lengths, targets = torch.randint(frames // 2, frames, (batch,)), torch.randint(1, classes, (batch, frames // 6))
    optimizer = torch.optim.Adam(model.parameters(), 1e-3, fused=True)
    for _ in range(2):
        optimizer.zero_grad()
        F.ctc_loss(model(features, lengths), targets, lengths - 2, lengths // 6).backward()
        optimizer.step()
    return [*model.state_dict().values(), model.eval()(features, lengths)]


PROGRAMS = {each.__name__: each for each in (hyperprior, segmentation, diffusion, speech, vocoder, whisper, recogniser)}


def results_of(name: str, full: bool, *arguments: str) -> list[torch.Tensor]:
    torch.manual_seed(0)
    return PROGRAMS[name](full, *arguments)


if __name__ == "__main__":
    found = results_of(sys.argv[1], False, *sys.argv[2:])
    print(hashlib.sha256(b"".join(np.ascontiguousarray(each.detach().numpy()).tobytes() for each in found)).hexdigest())
