import io

import numpy as np
import onnx
import pytest
import torch
from torch import nn

from slimcast_server.pruning import analyse, masked
from slimcast_server.pruning.refitting import input_moments, refitted
from slimcast_server.pruning.surgery import cut, rehearse_cut
from slimcast_server.training.sources.onnx.exporting import export_model
from slimcast_server.training.sources.onnx.importing import import_model
from tests.support.graphs import Builder, run, smooth_noise

WIDTH = 16
IMAGES = smooth_noise(3, 3, 8, 8)


def conv(inputs=WIDTH, outputs=WIDTH, kernel=1, **more):
    return nn.Conv2d(inputs, outputs, kernel, padding=kernel // 2, **more)


class Between(nn.Module):
    """`middle(x, *layers)` between a stem and a head."""

    def __init__(self, middle, *layers, width=WIDTH):
        super().__init__()
        self.stem, self.middle, self.layers = conv(3, kernel=3), middle, nn.ModuleList(layers)
        self.head, self.gain = conv(width, 5), nn.Parameter(torch.rand(WIDTH, 1, 1))
        for parameter in self.layers.parameters():
            nn.init.normal_(parameter, 0.3, 0.3)

    def forward(self, x):
        return self.head(self.middle(self, self.stem(x).relu(), *self.layers))


def c2f(divide):
    def middle(_, x, inner):
        first, second = divide(x)
        return torch.cat([first, second, second + inner(second)], 1)

    return lambda: Between(middle, conv(8, 8), width=24)


def through(make):
    return lambda: Between(lambda _, x, layer: layer(x), make())


def on_last_axis(_, x, norm, up, down):
    return x + down(nn.functional.gelu(up(norm(x.permute(0, 2, 3, 1))))).permute(0, 3, 1, 2)


def excite(_, x, down, up):
    return x * up(down(x.mean((2, 3))).relu()).sigmoid().view(x.size(0), WIDTH, 1, 1)


def attend(_, x, before, values):
    flat = values(before(x).relu()).flatten(2)
    return (flat @ (flat.transpose(1, 2) @ flat).softmax(2)).view(-1, WIDTH, *x.shape[2:])


NETWORKS = {
    "split": c2f(lambda x: x.split([8, 8], 1)),
    "chunk": c2f(lambda x: x.chunk(2, 1)),
    "slices": c2f(lambda x: (x[:, :8], x[:, 8:])),
    "resize": lambda: Between(lambda _, x: nn.functional.interpolate(x, (11, 9), mode="bilinear")),
    "many groups": through(lambda: nn.GroupNorm(8, WIDTH)),
    "few groups": through(lambda: nn.GroupNorm(2, WIDTH)),
    "batch norm": through(lambda: nn.BatchNorm2d(WIDTH)),
    "instance norm": through(lambda: nn.InstanceNorm2d(WIDTH, affine=True)),
    "slopes": through(lambda: nn.PReLU(WIDTH)),
    "depthwise": through(lambda: conv(kernel=3, groups=WIDTH)),
    "grouped": through(lambda: conv(kernel=3, groups=2)),
    "transposed": through(lambda: nn.ConvTranspose2d(WIDTH, WIDTH, 2, 2)),
    "constants": lambda: Between(lambda self, x: self.gain - x * self.gain.exp()),
    "ConvNeXt": lambda: Between(
        on_last_axis, nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 32), nn.Linear(32, WIDTH)
    ),
    "squeeze-excitation": lambda: Between(excite, nn.Linear(WIDTH, 8), nn.Linear(8, WIDTH)),
    "one layer twice": lambda: Between(lambda _, x, layer: layer(layer(x).relu()), conv()),
}


def exported(network, opset=17, dynamic=False):
    axes = {"x": {0: "batch", 2: "height", 3: "width"}, "y": {0: "batch", 2: "rows", 3: "columns"}}
    torch.onnx.export(
        network.eval(),
        (torch.tensor(IMAGES[:1]),),
        file := io.BytesIO(),
        dynamo=False,
        opset_version=opset,
        input_names=["x"],
        output_names=["y"],
        dynamic_axes=axes if dynamic else None,
    )
    return onnx.load_from_string(file.getvalue())


def imported_from(model):
    return import_model(model, ["y"], [{"x": each[None]} for each in IMAGES])


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(("opset", "dynamic"), [(11, False), (17, True)])
@pytest.mark.parametrize("name", NETWORKS)
def test_every_inner_layer_is_cut_and_the_graph_follows(name, opset, dynamic):
    torch.manual_seed(0)
    imported = imported_from(model := exported(NETWORKS[name](), opset, dynamic))
    trunk, images, rng = imported.trunk, torch.tensor(IMAGES), np.random.default_rng(0)
    channels = analyse(trunk, images)
    assert not channels.left_whole
    assert "stem.weight" in {trunk.label_of(n) for group in channels.free for n in group.producers}

    shares = rng.uniform(0.2, 0.6, len(channels.free))  # unequal, so a split's parts come to differ
    lost = [
        rng.permutation(g.units)[: int(s * len(g.units))]
        for g, s in zip(channels.free, shares, strict=True)
    ]
    copies = channels.without(np.concatenate(lost))
    smaller = export_model(imported, cut(trunk, channels, copies, images), [{"x": IMAGES[:1]}])

    onnx.checker.check_model(smaller, full_check=True)
    assert smaller.ByteSize() < model.ByteSize() + 200 * dynamic
    assert (
        smaller.graph.input[0] == model.graph.input[0]
        and smaller.graph.output == model.graph.output
    )
    wanted = masked(trunk, channels, copies)(images[1:2])[0].detach()
    np.testing.assert_allclose(run(smaller, {"x": IMAGES[1:2]})[0], wanted, atol=1e-4)
    if dynamic:
        other = {"x": smooth_noise(2, 3, 6, 10)}
        assert run(smaller, other)[0].shape == run(model, other)[0].shape


def test_an_expansion_that_names_only_the_last_axes_is_cut():
    b = Builder()
    pooled = b.GlobalAveragePool(b.Conv("x", b.weight(WIDTH, 3, 1, 1)))
    b.Conv(b.Expand(pooled, b.constant([4, 4], "int64")), b.weight(5, WIDTH, 1, 1), out="y")
    imported = imported_from(b.model({"x": [1, 3, 8, 8]}, {"y": [1, 5, 4, 4]}))
    trunk, images = imported.trunk, torch.tensor(IMAGES)
    halved = rehearse_cut(trunk, analyse(trunk, images), images)
    smaller = export_model(imported, halved, [{"x": IMAGES[:1]}])
    assert [WIDTH // 2, 3, 1, 1] in [tensor.dims for tensor in smaller.graph.initializer]


@pytest.mark.filterwarnings("ignore")
def test_attention_stays_whole_and_is_named():
    trunk = imported_from(exported(Between(attend, conv(), conv()))).trunk
    channels = analyse(trunk, torch.tensor(IMAGES))
    assert {
        trunk.label_of(n): trunk.in_own_words(why) for n, why in channels.left_whole.items()
    } == {"layers.1.weight": "matmul in /MatMul"}
    assert len(channels.free) == 2


@pytest.mark.parametrize(
    "reader",
    [
        lambda: conv(kernel=3, padding_mode="replicate"),
        lambda: conv(groups=2),
        lambda: nn.ConvTranspose2d(WIDTH, 4, 2, 2),
        lambda: nn.Sequential(nn.AdaptiveAvgPool2d(2), nn.Flatten(), nn.Linear(4 * WIDTH, 4)),
    ],
)
def test_a_refit_makes_up_for_channels_that_the_others_foretell(reader):
    torch.manual_seed(0)
    model, images = nn.Sequential(conv(3), reader()), torch.tensor(smooth_noise(256, 3, 8, 8))
    channels = analyse(model, images)
    (group,) = channels.free
    copies = channels.without(group.units[:2])
    better = refitted(model, channels, copies, input_moments(model, channels, images))
    plain, fitted = (
        (cut(m, channels, copies, images)(images) - model(images)).std() for m in (model, better)
    )
    assert fitted < plain / 20


def test_a_few_images_do_not_make_pooled_channels_seem_to_foretell_each_other():
    torch.manual_seed(0)
    spread = nn.Sequential(nn.AdaptiveAvgPool2d(1), nn.Upsample(scale_factor=32))
    model = nn.Sequential(conv(64), spread, conv())
    images = torch.randn(8, 64, 1, 1).expand(-1, -1, 4, 4)
    (found,) = input_moments(model, analyse(model, images), images).values()
    unforetold = 1 / (found.precision[0].diag() * found.covariance[0].diag())
    assert unforetold.min() > 0.15
