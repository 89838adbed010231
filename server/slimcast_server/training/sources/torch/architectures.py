"""The papers' networks for 32x32 images."""

from collections import OrderedDict
from collections.abc import Callable, Sequence
from functools import partial

from torch import Tensor, nn


class ResidualBlock(nn.Module):
    def __init__(self, inputs: int, outputs: int, stride: int) -> None:
        super().__init__()
        self.first = _convolution(inputs, outputs, stride=stride)
        self.second = _convolution(outputs, outputs, relu=False)
        self.shortcut: nn.Module = nn.Identity()
        if stride != 1 or inputs != outputs:
            self.shortcut = _convolution(inputs, outputs, size=1, stride=stride, relu=False)
        self.relu = nn.ReLU(inplace=True)

    def forward(self, x: Tensor) -> Tensor:
        out: Tensor = self.relu(self.second(self.first(x)) + self.shortcut(x))
        return out


class PaperNetwork(nn.Sequential):
    """Features, a global average and one fully connected layer."""

    def __init__(
        self, features: Sequence[nn.Module], width: int, classes: int, first_part_layers: int = 1
    ) -> None:
        super().__init__(
            OrderedDict(
                features=nn.Sequential(*features),
                pool=nn.AdaptiveAvgPool2d(1),
                flatten=nn.Flatten(),
                head=nn.Linear(width, classes),
            )
        )
        self.first_part_layers = first_part_layers


def resnet(classes: int, widths: Sequence[int], blocks: int) -> PaperNetwork:
    inputs = widths[0]
    features: list[nn.Module] = [_convolution(3, inputs)]
    for width in widths:
        for _ in range(blocks):
            features.append(ResidualBlock(inputs, width, stride=1 if width == inputs else 2))
            inputs = width
    return PaperNetwork(features, inputs, classes)


def vgg16(classes: int) -> PaperNetwork:
    inputs = 3
    features: list[nn.Module] = []
    for width, depth in ((64, 2), (128, 2), (256, 3), (512, 3), (512, 3)):
        for _ in range(depth):
            features.append(_convolution(inputs, width))
            inputs = width
        features.append(nn.MaxPool2d(2))
    # The paper's first part is two layers for CIFAR-10 and four for CIFAR-100.
    return PaperNetwork(features, inputs, classes, first_part_layers=2 if classes < 100 else 4)


def mobilenet_v1(classes: int) -> PaperNetwork:
    inputs = 32
    features = [_convolution(3, inputs)]
    for width in (64, 128, 128, 256, 256, *[512] * 6, 1024, 1024):
        stride = 2 if width > inputs > 32 else 1
        features.append(_convolution(inputs, inputs, stride=stride, groups=inputs))
        features.append(_convolution(inputs, width, size=1))
        inputs = width
    return PaperNetwork(features, inputs, classes)


def _convolution(
    inputs: int, outputs: int, size: int = 3, stride: int = 1, groups: int = 1, relu: bool = True
) -> nn.Sequential:
    layers: OrderedDict[str, nn.Module] = OrderedDict(
        conv=nn.Conv2d(inputs, outputs, size, stride, size // 2, groups=groups, bias=False),
        norm=nn.BatchNorm2d(outputs),
    )
    if relu:
        layers["relu"] = nn.ReLU(inplace=True)
    return nn.Sequential(layers)


# Each takes the number of classes.
BUILT_IN: dict[str, Callable[[int], nn.Module]] = {
    "vgg16": vgg16,
    "resnet18": partial(resnet, widths=(64, 128, 256, 512), blocks=2),
    **{
        f"resnet{depth}": partial(resnet, widths=(16, 32, 64), blocks=(depth - 2) // 6)
        for depth in (20, 32, 56, 110)
    },
    "mobilenet-v1": mobilenet_v1,
}
