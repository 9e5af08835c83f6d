"""ResNet-18 with the weights timm/resnet18.a1_in1k (Apache 2.0). An image's logits do not depend on its batch."""

import argparse
import hashlib
import sys

import convdrop as cd
import convdrop.nn.functional as F
from convdrop import nn


class Block(nn.Module):
    def __init__(self, inputs: int, outputs: int, stride: int) -> None:
        super().__init__()
        self.conv1, self.bn1 = nn.Conv2d(inputs, outputs, 3, stride, 1, bias=False), nn.BatchNorm2d(outputs)
        self.conv2, self.bn2 = nn.Conv2d(outputs, outputs, 3, 1, 1, bias=False), nn.BatchNorm2d(outputs)
        shortcut = [nn.Conv2d(inputs, outputs, 1, stride, bias=False), nn.BatchNorm2d(outputs)] if stride > 1 else []
        self.downsample = nn.Sequential(*shortcut)

    def forward(self, x: cd.Tensor) -> cd.Tensor:
        y = self.bn2(self.conv2(F.relu(self.bn1(self.conv1(x)), inplace=True)))
        y += self.downsample(x)
        return F.relu(y, inplace=True)


class ResNet18(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.conv1, self.bn1 = nn.Conv2d(3, 64, 7, 2, 3, bias=False), nn.BatchNorm2d(64)
        self.layer1, self.layer2, self.layer3, self.layer4 = (
            nn.Sequential(Block(width // stride, width, stride), Block(width, width, 1))
            for width, stride in ((64, 1), (128, 2), (256, 2), (512, 2))
        )
        self.fc = nn.Linear(512, 1000)

    def forward(self, x: cd.Tensor) -> cd.Tensor:
        x = F.max_pool2d(F.relu(self.bn1(self.conv1(x)), inplace=True), 3, 2, 1)
        x = self.layer4(self.layer3(self.layer2(self.layer1(x))))
        return self.fc(F.adaptive_avg_pool2d(x, 1).flatten(1))


def download_weights() -> str:
    from huggingface_hub import hf_hub_download

    return hf_hub_download("timm/resnet18.a1_in1k", "model.safetensors")


def read_image(path: str) -> cd.Tensor:
    import numpy as np
    from PIL import Image, ImageOps

    with Image.open(path) as image:
        pixels = cd.tensor(np.asarray(ImageOps.fit(image.convert("RGB"), (224, 224))))
    return ((pixels / 255 - cd.tensor([0.485, 0.456, 0.406])) / cd.tensor([0.229, 0.224, 0.225])).permute(2, 0, 1)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("images", nargs="*", help="files to classify (needs Pillow; default: four of noise)")
    parser.add_argument("--weights", help="a safetensors file (default: download it, which needs huggingface_hub)")
    parser.add_argument("--device", default="cpu")
    options = parser.parse_args()
    model = ResNet18().eval().requires_grad_(False).to(options.device)
    model.load_state_dict(cd.load(options.weights or download_weights()))
    cd.manual_seed(0)
    batch = cd.stack([read_image(path) for path in options.images]) if options.images else cd.randn(4, 3, 224, 224)
    logits = model(batch.to(options.device))
    for chances, classes in zip(*logits.softmax(1).topk(3), strict=True):
        print(
            ", ".join(f"ImageNet class {label}: {chance:.1%}" for chance, label in zip(chances, classes, strict=True))
        )
    same = cd.equal(model(batch[:1].to(options.device)), logits[:1])
    print(f"Alone, the first image gives {'the same' if same else 'OTHER'} bits.")
    print(f"sha256={hashlib.sha256(logits.cpu().numpy().tobytes()).hexdigest()}")
    sys.exit(not same)
