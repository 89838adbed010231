"""Small networks, each with one way of tying channels."""

import torch
from torch import nn
from torch.nn import functional

from slimcast_server.training.sources.torch.architectures import resnet
from tests.server.training import toys

RESIDUAL = f"{__name__}:residual"


def residual():
    """Like the other toy, it can be told to die in the middle of training."""
    model = resnet(len(toys.COLOURS), (16, 32), 1)
    model.features[0].conv.register_forward_pre_hook(toys.fatal_hook())
    return model


def block(inputs, outputs, size=3, **options):
    convolution = nn.Conv2d(inputs, outputs, size, padding=size // 2, **options)
    return nn.Sequential(convolution, nn.BatchNorm2d(outputs), nn.ReLU(inplace=True))


class Between(nn.Module):
    """`middle(self, x)` between a layer `first` of 8 channels and one that reads `width`."""

    def __init__(self, middle, width=8, **layers):
        super().__init__()
        self.first, self.middle, self.last = block(3, 8), middle, block(width, 6)
        self.parts, self.head = nn.ModuleDict(layers), nn.Linear(6, 3)

    def forward(self, x, unused=None):
        assert unused is None
        return self.head(self.last(self.middle(self.parts, self.first(x))).mean((2, 3)))


class UNet(nn.Module):
    def __init__(self):
        super().__init__()
        self.down = nn.ModuleList([block(3, 8), block(8, 16), block(16, 32)])
        self.up = nn.ConvTranspose2d(32, 16, 2, stride=2)
        self.merge = nn.ModuleList([block(32, 16), block(24, 8)])
        self.mask, self.depth = nn.Conv2d(8, 2, 1), nn.Conv2d(8, 1, 1)

    def forward(self, x):
        fine = self.down[0](x)
        middle = self.down[1](functional.max_pool2d(fine, 2))
        x = self.up(self.down[2](functional.max_pool2d(middle, 2)))
        x = self.merge[0](torch.cat([middle, x], dim=1))
        x = self.merge[1](torch.cat((functional.interpolate(x, size=fine.shape[2:]), fine), 1))
        return {"mask": self.mask(x).sigmoid(), "depth": self.depth(x)}


def lively(model):
    """With every norm's scale, shift and statistics unlike their start, which would hide faults."""
    for layer in model.modules():
        if isinstance(layer, nn.BatchNorm2d):
            for tensor in (layer.weight, layer.running_var):
                nn.init.uniform_(tensor, 0.5, 1.5)
            for tensor in (layer.bias, layer.running_mean):
                nn.init.normal_(tensor, 0.1, 0.3)
    return model.eval()
