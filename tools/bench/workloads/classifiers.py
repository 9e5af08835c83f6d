"""Three image classifiers in PyTorch, as they are and after `convdrop.torch.convert`."""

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


def unit(inputs: int, outputs: int, size: int, stride: int, activation: type | None, groups: int = 1) -> nn.Module:
    convolution = nn.Conv2d(inputs, outputs, size, stride, size // 2, groups=groups, bias=False)
    return nn.Sequential(convolution, nn.BatchNorm2d(outputs), *([activation(inplace=True)] if activation else []))


def classifier(width: int) -> list[nn.Module]:
    """Without dropout, so that the two runs can be compared."""
    return [nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(width, 1000)]


def mobilenet_v1() -> nn.Module:
    layers, width = [unit(3, 32, 3, 2, nn.ReLU)], 32
    for outputs, repeats, first_stride in [(64, 1, 1), (128, 2, 2), (256, 2, 2), (512, 6, 2), (1024, 2, 2)]:
        for stride in [first_stride] + [1] * (repeats - 1):
            layers += [unit(width, width, 3, stride, nn.ReLU, width), unit(width, outputs, 1, 1, nn.ReLU)]
            width = outputs
    return nn.Sequential(*layers, *classifier(width))


class InvertedResidual(nn.Sequential):
    def __init__(self, inputs: int, outputs: int, stride: int, expansion: int) -> None:
        wide = inputs * expansion
        widen = [unit(inputs, wide, 1, 1, nn.ReLU6)] if expansion > 1 else []
        super().__init__(*widen, unit(wide, wide, 3, stride, nn.ReLU6, wide), unit(wide, outputs, 1, 1, None))
        self.residual = stride == 1 and inputs == outputs

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return x + super().forward(x) if self.residual else super().forward(x)


def mobilenet_v2() -> nn.Module:
    layers, width = [unit(3, 32, 3, 2, nn.ReLU6), InvertedResidual(32, 16, 1, 1)], 16
    for outputs, repeats, first_stride in [(24, 2, 2), (32, 3, 2), (64, 4, 2), (96, 3, 1), (160, 3, 2), (320, 1, 1)]:
        for stride in [first_stride] + [1] * (repeats - 1):
            layers.append(InvertedResidual(width, outputs, stride, 6))
            width = outputs
    return nn.Sequential(*layers, unit(width, 1280, 1, 1, nn.ReLU6), *classifier(1280))


MODELS = {
    "ResNet-18 inference": lambda: resnet18().eval(),
    "MobileNetV1 training step": mobilenet_v1,
    "MobileNetV2 training step": mobilenet_v2,
}


def prepare(task: str, batch: int, converted: bool) -> Callable[[], torch.Tensor]:
    torch.manual_seed(0)
    model = MODELS[task]()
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
