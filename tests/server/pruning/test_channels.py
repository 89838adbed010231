"""The masked model's output equals the cut model's, whatever is cut."""

import numpy as np
import pytest
import timm
import torch
import torchvision
from torch import nn
from torch.nn import functional
from torchvision.models.densenet import DenseNet
from torchvision.models.resnet import Bottleneck, ResNet

from slimcast_server.pruning import PruningError, analyse, masked, resized
from slimcast_server.pruning.surgery import cut, reordered
from slimcast_server.pruning.widths import knobs_for
from slimcast_server.training import BUILT_IN, ModelError, basis_layers, convert
from slimcast_server.training.models.padded_sums import with_padded_sums
from tests.server.pruning.networks import Between, UNet, block, lively

IMAGES = torch.randn(2, 3, 32, 32, generator=torch.Generator().manual_seed(0))


def assert_same(first, second):
    with torch.no_grad():
        x = IMAGES.double()
        torch.testing.assert_close(first.double()(x), second.double()(x), rtol=1e-9, atol=1e-11)


def check_surgery(model, grow=True):
    """Cut and grow at random; return the analysis."""
    model, rng = lively(model), np.random.default_rng(0)
    channels = analyse(model, IMAGES)
    by_unit = np.ones(channels.units, int)
    for group in channels.free:
        by_unit[group.units] = rng.choice(3, len(group.units), p=(0.5, 0.5 - grow / 10, grow / 10))
        by_unit[rng.choice(group.units)] = 1
    copies = by_unit[channels.unit_of]
    smaller = resized(model, channels, copies)
    assert analyse(smaller, IMAGES).cost == channels.cost_of(copies) != channels.cost
    assert_same(smaller, masked(model, channels, copies))
    smaller.train()(IMAGES.double())
    return channels


# The deepest networks, with each kind of block and fewer repeats of it.
SHALLOW = {
    "timm's DenseNet": lambda: timm.create_model("densenet121", block_config=(3, 3, 2, 2)),
    "DenseNet": lambda: DenseNet(block_config=(3, 3, 2, 2)),
    "ResNet": lambda: ResNet(Bottleneck, [3, 2, 1, 1]),
    "ResNeXt": lambda: ResNet(Bottleneck, [3, 2, 1, 1], groups=32, width_per_group=4),
}


@pytest.mark.parametrize("name", SHALLOW)
def test_bottlenecks_and_dense_blocks_are_cut_everywhere(name):
    assert check_surgery(SHALLOW[name]()).left_whole == {}


@pytest.mark.parametrize(
    "name",
    [
        *("vgg16", "resnet18", "resnet20", "mobilenet-v1"),
        *("timm:resnet18", "timm:resnext26ts", "timm:seresnet18", "timm:mobilenetv2_050"),
        *("timm:mobilenetv3_small_050", "timm:tf_efficientnet_b0", "vision:mobilenet_v2"),
        *("vision:mobilenet_v3_small", "vision:efficientnet_b0", "vision:squeezenet1_1"),
    ],
)
def test_real_networks_are_cut_everywhere(name):
    library, _, name = name.rpartition(":")
    build = {"timm": timm.create_model, "vision": torchvision.models.get_model}
    model = build[library](name) if library else BUILT_IN[name](10)
    assert check_surgery(model).left_whole == {}


def test_torchvisions_vgg():
    with torch.device("meta"):  # its own head has 120 million weights
        model = torchvision.models.vgg11_bn()
    model.features = torchvision.models.vgg.make_layers([8, "M", 16], batch_norm=True)
    model.classifier = nn.Sequential(nn.Linear(16 * 49, 9), *model.classifier[1:3], nn.Linear(9, 3))
    assert len(check_surgery(model).free) == 3


def test_a_u_net():
    channels = check_surgery(UNet())
    assert len(channels.free) == 6


def squeeze_excitation(parts, x):
    batch, width, _, _ = x.size()
    gates = parts["gates"](functional.adaptive_avg_pool2d(x, 1).view(batch, width))
    return x * gates.view(batch, width, 1, 1).expand_as(x)


def gate_by_half(parts, x):
    first, second = parts["depthwise"](x).chunk(2, dim=1)
    return first * second.sigmoid()


def swap_halves(_, x):
    return torch.cat(x.chunk(2, 1)[::-1], 1)


def flat(parts, x):
    x = functional.adaptive_max_pool2d(x, 2)
    return parts["dense"](x.view(x.size(0), -1))[..., None, None]


def twice(parts, x):
    return parts["again"](parts["again"](x))


class FrozenNorm(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("gain", torch.rand(8) + 0.5)
        self.shift = nn.Parameter(torch.rand(8, 1, 1))

    def forward(self, x):
        return x * self.gain.view(1, -1, 1, 1) + self.shift


class FixedWidthNorm(FrozenNorm):
    def forward(self, x):
        return x * self.gain.view(1, 8, 1, 1)


UNDERSTOOD = {
    "a hand-written norm": lambda: Between(lambda p, x: p["n"](x), n=FrozenNorm()),
    "channels last": lambda: Between(
        lambda p, x: p["l"](x.permute(0, 2, 3, 1)).transpose(1, 3), l=nn.Linear(8, 8)
    ),
    "both copies of a concatenation": lambda: Between(lambda _, x: torch.cat([x, x], 1), 16),
    "one output channel": lambda: Between(lambda p, x: x * p["one"](x), one=block(8, 1)),
    "a chunk after depthwise": lambda: Between(gate_by_half, 4, depthwise=block(8, 8, groups=8)),
    "swapped halves": lambda: Between(swap_halves),
    "a multiplier": lambda: Between(lambda p, x: p["d"](x), 24, d=block(8, 24, groups=8)),
    "groups": lambda: Between(lambda p, x: p["g"](x), 12, g=block(8, 12, groups=2)),
    "squeeze-excitation": lambda: Between(
        squeeze_excitation, gates=nn.Sequential(nn.Linear(8, 4), nn.PReLU(4), nn.Linear(4, 8))
    ),
    "a flatten": lambda: Between(flat, 5, dense=nn.Linear(32, 5)),
    "a layer that runs twice": lambda: Between(twice, again=block(8, 8)),
    "a sigmoid and a constant": lambda: Between(lambda _, x: x.sigmoid() + 1),
    "a sum over a concatenation": lambda: Between(
        lambda p, x: torch.cat([p["a"](x), p["b"](x)], 1) + x, a=block(8, 3), b=block(8, 5)
    ),
}


@pytest.mark.parametrize("build", UNDERSTOOD.values(), ids=UNDERSTOOD)
def test_what_is_understood(build):
    channels = check_surgery(build())
    assert channels.left_whole == {} and "first.0" in channels.free[0].producers


@pytest.mark.parametrize("groups", [1, 2, 4])
def test_group_norm(groups):
    model = Between(lambda p, x: p["n"](x), n=nn.GroupNorm(groups, 8))
    assert "first.0" in check_surgery(model, grow=False).free[0].producers


def attention(parts, x):
    tokens = x[:, :, ::8, ::8].flatten(2).transpose(1, 2)
    return parts["heads"](tokens, tokens, tokens)[0].transpose(1, 2).unsqueeze(3)


class Standardised(nn.Conv2d):
    def forward(self, x):
        return self._conv_forward(x, self.weight - self.weight.mean(1, keepdim=True), None)


def tied_weights():
    model = Between(lambda p, x: p["b"](p["a"](x)), a=nn.Conv2d(8, 8, 1), b=nn.Conv2d(8, 8, 1))
    model.parts["b"].weight = model.parts["a"].weight
    return model


NOT_UNDERSTOOD = {
    "MultiheadAttention in parts.heads": lambda: Between(
        attention, heads=nn.MultiheadAttention(8, 2, batch_first=True)
    ),
    "split": lambda: Between(lambda _, x: x.split([3, 5], 1)[1], 5),
    "softmax": lambda: Between(lambda _, x: x.softmax(1)),
    "FixedWidthNorm in parts.n": lambda: Between(lambda p, x: p["n"](x), n=FixedWidthNorm()),
    "Conv2d in parts.w": lambda: Between(
        lambda p, x: p["w"](x), w=nn.utils.spectral_norm(nn.Conv2d(8, 8, 1))
    ),
    "view": lambda: Between(lambda _, x: x.view(-1, 8, 16, 64)),
    "truediv": lambda: Between(lambda _, x: x / x.shape[1]),
    "mean": lambda: Between(lambda _, x: x - x.mean(1, keepdim=True)),
    "getitem": lambda: Between(lambda _, x: x[:, 2:], 6),
    "pad": lambda: Between(lambda _, x: functional.pad(x, (0, 0, 0, 0, 1, 1)), 10),
    "Standardised in parts.s": lambda: Between(lambda p, x: p["s"](x), s=Standardised(8, 8, 1)),
    "Conv2d in parts.a": tied_weights,
    "a use of parts.c.bias": lambda: Between(
        lambda p, x: p["c"](x) * p["c"].bias.sum(), c=nn.Conv2d(8, 8, 1)
    ),
}


@pytest.mark.parametrize("reason", NOT_UNDERSTOOD)
def test_what_is_not_understood_is_left_whole_and_named(reason):
    channels = check_surgery(NOT_UNDERSTOOD[reason]())
    assert channels.left_whole["first.0"] == reason
    assert "last.0" in channels.free[-1].producers


def test_a_head_that_runs_only_in_training_is_cut_too():
    def middle(parts, x):
        return x + parts["extra"](x).mean() if parts.training else x

    model = Between(middle, extra=nn.Conv2d(8, 2, 1))
    assert check_surgery(model).free[0].consumers == ("last.0", "parts.extra")


def test_layers_with_bases_keep_them():
    model = lively(BUILT_IN["resnet20"](10))
    convert(model, 3)
    channels = analyse(model, IMAGES)
    copies = channels.without(np.concatenate([group.units[::2] for group in channels.free]))
    smaller = resized(model, channels, copies)
    assert len(basis_layers(smaller)) == 18
    assert_same(smaller, masked(model, channels, copies))


def test_sorting_channels_changes_no_output():
    model, rng = lively(UNet()), np.random.default_rng(0)
    channels = analyse(model, IMAGES)
    sources = np.arange(channels.units)
    for group in channels.free:
        sources[group.units] = rng.permutation(group.units)
    shuffled = reordered(model, channels, sources)
    assert torch.equal(shuffled.down[0][0].bias, model.down[0][0].bias[sources[3:11] - 3])
    assert_same(shuffled, model)


@pytest.mark.parametrize("seed", range(3))
def test_the_sides_of_padded_sums_take_any_widths_and_can_be_cut_again(seed):
    model, rng = lively(BUILT_IN["resnet20"](10)), np.random.default_rng(seed)
    channels = analyse(model, IMAGES)
    knobs = knobs_for(channels, channels.free, padded=True)
    assert len(knobs.each) == 21

    wider = [knob.units + rng.integers(8) for knob in knobs.each]
    assert_same(resized(with_padded_sums(model), channels, knobs.copies(wider)), model)
    widths = [rng.integers(4, 2 * knob.units) for knob in knobs.each]
    adjusted = resized(with_padded_sums(model.float()), channels, knobs.copies(widths))
    assert check_surgery(adjusted, grow=False).cost == knobs.cost(widths)


def test_a_model_that_cannot_be_traced_is_told_why():
    with pytest.raises(ModelError, match=r"cannot be traced .*control flow"):
        analyse(Between(lambda _, x: x if x.sum() > 0 else -x), IMAGES)


def test_a_cut_that_a_hook_would_spoil_is_refused():
    model = lively(Between(lambda _, x: x))
    model.first[0].register_forward_hook(lambda _, __, y: y.flip(1))
    channels = analyse(model, IMAGES)
    with pytest.raises(PruningError, match="hook"):
        cut(model, channels, channels.without(channels.free[0].units[:3]), IMAGES)


def test_a_layer_under_weight_norm_is_named():
    model = nn.Sequential(
        nn.utils.parametrizations.weight_norm(nn.Conv2d(3, 8, 3)), nn.Conv2d(8, 2, 1)
    )
    assert analyse(model, torch.zeros(1, 3, 4, 4)).left_whole == {"0": "ParametrizedConv2d in 0"}
