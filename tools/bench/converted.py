"""Whole PyTorch models, as they are and after `convdrop.torch.convert`."""

from collections.abc import Callable

import torch
from torch import nn


class Block(nn.Module):
    def __init__(self, inputs: int, outputs: int, stride: int) -> None:
        super().__init__()
        self.conv1 = nn.Conv2d(inputs, outputs, 3, stride, 1, bias=False)
        self.conv2 = nn.Conv2d(outputs, outputs, 3, 1, 1, bias=False)
        self.bn1, self.bn2, self.relu = nn.BatchNorm2d(outputs), nn.BatchNorm2d(outputs), nn.ReLU(inplace=True)
        self.downsample = nn.Identity()
        if stride > 1:
            self.downsample = nn.Sequential(nn.Conv2d(inputs, outputs, 1, stride, bias=False), nn.BatchNorm2d(outputs))

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        out = self.bn2(self.conv2(self.relu(self.bn1(self.conv1(x)))))
        out += self.downsample(x)
        return self.relu(out)


def resnet18() -> nn.Module:
    """With the usual names, so that it loads the published weights."""
    model = nn.Sequential()
    model.conv1, model.bn1, model.relu = nn.Conv2d(3, 64, 7, 2, 3, bias=False), nn.BatchNorm2d(64), nn.ReLU(True)
    model.maxpool = nn.MaxPool2d(3, 2, 1)
    for number, (inputs, width) in enumerate([(64, 64), (64, 128), (128, 256), (256, 512)], 1):
        model.add_module(f"layer{number}", nn.Sequential(Block(inputs, width, width // inputs), Block(width, width, 1)))
    model.avgpool, model.flatten, model.fc = nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(512, 1000)
    return model


def mobilenet() -> nn.Module:
    """MobileNet v1 at full width."""

    def unit(inputs: int, outputs: int, size: int, stride: int, groups: int = 1) -> list[nn.Module]:
        convolution = nn.Conv2d(inputs, outputs, size, stride, size // 2, groups=groups, bias=False)
        return [convolution, nn.BatchNorm2d(outputs), nn.ReLU(inplace=True)]

    layers, width = unit(3, 32, 3, 2), 32
    for outputs, stride in [
        (64, 1),
        (128, 2),
        (128, 1),
        (256, 2),
        (256, 1),
        (512, 2),
        *[(512, 1)] * 5,
        (1024, 2),
        (1024, 1),
    ]:
        layers += unit(width, width, 3, stride, width) + unit(width, outputs, 1, 1)
        width = outputs
    return nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(width, 1000))


def prepare(task: str, batch: int, converted: bool) -> Callable[[], torch.Tensor]:
    torch.manual_seed(0)
    model = resnet18().eval() if task == "ResNet-18 inference" else mobilenet()
    images, labels = torch.randn(batch, 3, 224, 224), torch.randint(1000, (batch,))
    if converted:
        import convdrop.torch

        convdrop.set_num_threads(torch.get_num_threads())
        convdrop.torch.convert(model)
    if not model.training:
        return torch.no_grad()(lambda: model(images))
    optimizer = torch.optim.SGD(model.parameters(), 0.01, momentum=0.9)

    def step() -> torch.Tensor:
        optimizer.zero_grad()
        logits = model(images)
        nn.functional.cross_entropy(logits, labels).backward()
        optimizer.step()
        return logits.detach()

    return step
