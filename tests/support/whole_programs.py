"""Small programs from other libraries' own classes. `python whole_programs.py NAME...` prints a hash for each."""

import hashlib
import sys
from unittest.mock import MagicMock

import numpy as np
import torch
import torch.nn.functional as F
from torch import nn


def without_compressais_datasets():
    """It imports these for its datasets and point clouds, and they take gigabytes."""
    # Dynamo looks for pandas as it is imported, and would trip over the mock.
    import torch._dynamo  # noqa: F401

    for name in "torchvision", "torchvision.transforms", "torch_geometric", "torch_geometric.transforms", "pandas":
        sys.modules[name] = MagicMock(BaseTransform=object)
    for name in "torch_geometric.data", "torch_geometric.data.datapipes":
        sys.modules[name] = MagicMock()


def hyperprior():
    without_compressais_datasets()
    from compressai.losses import RateDistortionLoss
    from compressai.models import ScaleHyperprior

    model, images = ScaleHyperprior(16, 24), torch.rand(2, 3, 64, 64)
    optimizer = torch.optim.Adam(model.parameters(), 1e-3)
    for _ in range(2):
        optimizer.zero_grad()
        (RateDistortionLoss()(model(images), images)["loss"] + model.aux_loss()).backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
    model.eval().update(force=True)
    with torch.no_grad():
        packed = model.compress(images[:1])
        stream = torch.tensor(list(b"".join(each for strings in packed["strings"] for each in strings)))
        return [*model.state_dict().values(), stream, model.decompress(packed["strings"], packed["shape"])["x_hat"]]


def segmentation():
    from monai.data import DataLoader, Dataset
    from monai.losses import DiceCELoss
    from monai.networks.nets import UNet
    from monai.transforms import Compose, RandAffined

    warp = RandAffined(
        ["image", "label"], prob=1, rotate_range=[0.3] * 3, scale_range=[0.1] * 3, mode=["bilinear", "nearest"]
    )
    scans = [{"image": each, "label": (each > 0).float()} for each in torch.randn(4, 1, 16, 16, 16)]
    loader = DataLoader(Dataset(scans, Compose([warp]).set_random_state(0)), batch_size=2, shuffle=True, num_workers=1)
    model, loss = UNet(3, 1, 2, (4, 8, 16), (2, 2), num_res_units=1), DiceCELoss(to_onehot_y=True, softmax=True)
    optimizer = torch.optim.AdamW(model.parameters(), 1e-2)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 3)
    for batch in loader:
        optimizer.zero_grad()
        loss(model(batch["image"]), batch["label"]).backward()
        optimizer.step()
        schedule.step()
    return list(model.state_dict().values())


@torch.no_grad()
def diffusion():
    from diffusers import AutoencoderKL, DDIMScheduler, UNet2DConditionModel

    blocks = {
        "down_block_types": ["CrossAttnDownBlock2D", "DownBlock2D"],
        "up_block_types": ["UpBlock2D", "CrossAttnUpBlock2D"],
    }
    unet = UNet2DConditionModel(8, block_out_channels=(32, 32), layers_per_block=1, cross_attention_dim=16, **blocks)
    schedule, latents, text = (
        DDIMScheduler(beta_schedule="scaled_linear"),
        torch.randn(1, 4, 8, 8),
        torch.randn(1, 5, 16),
    )
    schedule.set_timesteps(3)
    for step in schedule.timesteps:
        latents = schedule.step(unet.eval()(latents, step, text).sample, step, latents, eta=0.5).prev_sample
    return [AutoencoderKL(block_out_channels=(32,)).eval().decode(latents).sample]


@torch.no_grad()
def speech():
    from transformers import VitsConfig, VitsModel

    sizes = {"hidden_size": 16, "ffn_dim": 32, "flow_size": 16, "upsample_initial_channel": 32, "num_hidden_layers": 2}
    return [
        VitsModel(VitsConfig(**sizes, posterior_encoder_num_wavenet_layers=2)).eval()(torch.arange(9)[None]).waveform
    ]


def vocoder():
    from transformers import SpeechT5HifiGan, SpeechT5HifiGanConfig

    model = SpeechT5HifiGan(SpeechT5HifiGanConfig(upsample_initial_channel=32, initializer_range=0.1))
    model.apply_weight_norm()
    optimizer, filters = torch.optim.AdamW(model.parameters(), 2e-4), torch.rand(80, 257)

    def mel(sound):
        spectrum = torch.stft(sound, 512, 128, window=torch.hann_window(512), return_complex=True)
        return (filters @ spectrum.abs()).clamp(min=1e-5).log()

    F.l1_loss(mel(model(torch.randn(2, 8, 80))), mel(torch.randn(2, 2048))).backward()
    optimizer.step()
    return list(model.state_dict().values())


@torch.no_grad()
def whisper():
    from transformers import WhisperForConditionalGeneration

    results, features = [], torch.randn(1, 80, 3000)
    for dtype in (torch.float32, torch.bfloat16):
        model = WhisperForConditionalGeneration.from_pretrained("openai/whisper-tiny", dtype=dtype)
        found = model.generate(features.to(dtype), max_new_tokens=4, return_dict_in_generate=True, output_logits=True)
        results += [found.sequences, *[each.float() for each in found.logits]]
    return results


class Recogniser(nn.Module):
    def __init__(self):
        super().__init__()
        self.front, self.head = nn.Conv1d(20, 24, 3), nn.Linear(32, 9)
        self.recurrent = nn.GRU(24, 16, 2, dropout=0.1, bidirectional=True)

    def forward(self, features, lengths):
        packed = nn.utils.rnn.pack_padded_sequence(
            F.gelu(self.front(features)).permute(2, 0, 1), lengths - 2, False, False
        )
        return self.head(nn.utils.rnn.pad_packed_sequence(self.recurrent(packed)[0])[0]).log_softmax(2)


def recogniser():
    model, features, lengths = Recogniser(), torch.randn(3, 20, 30), torch.tensor([22, 30, 17])
    optimizer = torch.optim.Adam(model.parameters(), 1e-2, fused=True)
    for _ in range(2):
        optimizer.zero_grad()
        F.ctc_loss(
            model(features, lengths), torch.randint(1, 9, (3, 5)), lengths - 2, torch.tensor([5, 3, 4])
        ).backward()
        optimizer.step()
    return [*model.state_dict().values(), model.eval()(features, lengths)]


PROGRAMS = {each.__name__: each for each in (hyperprior, segmentation, diffusion, speech, vocoder, whisper, recogniser)}


def hash_of(name):
    torch.manual_seed(0)
    values = [np.ascontiguousarray(each.detach().numpy()) for each in PROGRAMS[name]()]
    return hashlib.sha256(b"".join(each.tobytes() for each in values)).hexdigest()[:16]


if __name__ == "__main__":
    for argument in sys.argv[1:]:
        print(argument, hash_of(argument), flush=True)
