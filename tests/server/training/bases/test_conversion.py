import copy

import pytest
import torch
from torch import nn

from slimcast_server.training import (
    BUILT_IN,
    Bases,
    BasesError,
    Parts,
    basis_layers,
    convert,
    parameter_count,
)

NORMAL, UNIFORM, SOBEL = Bases(3, "normal"), Bases(3, "uniform"), Bases(4, "sobel")


def stack(*kernels):
    return nn.Sequential(*(nn.Conv2d(4, 4, kernel, padding="same") for kernel in kernels))


@pytest.mark.parametrize(
    ("name", "dense", "with_bases", "parts"),
    [("resnet18", 11.174e6, 3.854e6, (1, 12, 4)), ("vgg16", 14.738e6, 4.948e6, (2, 8, 3))],
)
def test_the_papers_networks_have_its_parts_and_parameter_counts(name, dense, with_bases, parts):
    model = BUILT_IN[name](10)
    assert parameter_count(model) == pytest.approx(dense, rel=0.01)

    convert(model, 3, trained=False)
    assert parameter_count(model) == pytest.approx(with_bases, rel=0.01)

    layers = convert(model, Parts(SOBEL, NORMAL, UNIFORM), trained=False).values()
    first, middle, last = parts
    assert [x.choice for x in layers] == [SOBEL] * first + [NORMAL] * middle + [UNIFORM] * last


@pytest.mark.parametrize(
    ("name", "parameters"),
    [
        ("resnet20", 0.272e6),
        ("resnet32", 0.467e6),
        ("resnet56", 0.856e6),
        ("resnet110", 1.731e6),
        ("mobilenet-v1", 3.217e6),
    ],
)
def test_the_other_built_in_networks_have_their_usual_sizes_and_take_bases(name, parameters):
    model = BUILT_IN[name](10).eval()
    assert parameter_count(model) == pytest.approx(parameters, rel=0.01)

    convert(model, 3, trained=False)
    assert model(torch.randn(1, 3, 32, 32)).shape == (1, 10)


def test_the_first_layer_and_pointwise_layers_stay_dense():
    assert list(convert(stack(3, 1, 3, 5))) == ["2", "3"]


def test_a_part_shares_one_set_of_random_bases():
    model = stack(3, 3, 3, 3)
    convert(model, Parts(None, NORMAL, Bases(3, "normal", seed=1), last_layers=1))

    assert torch.equal(model[1].bases, model[2].bases)
    assert not torch.equal(model[2].bases, model[3].bases)


def test_layers_can_be_chosen_by_name():
    layers = convert(stack(3, 3, 5), {"0": SOBEL, "2": 6})

    assert {name: len(layer.bases) for name, layer in layers.items()} == {"0": 4, "2": 6}


@pytest.mark.parametrize(
    ("plan", "reason"),
    [({"1": 9, "2": 9}, "Layer 2: 9 bases save nothing"), ({"1": 3, "x": 3}, "'x' is not a conv")],
)
def test_a_refused_plan_changes_nothing(plan, reason):
    model = stack(3, 5, 3)
    with pytest.raises(BasesError, match=reason):
        convert(model, plan)

    assert not basis_layers(model)


def test_a_model_with_nothing_to_convert_is_refused():
    with pytest.raises(BasesError, match="None of the model's 1 convolutions"):
        convert(stack(3, 1))


def test_a_layer_used_twice_stays_one_and_tied_weights_stay_dense():
    model = stack(3, 3, 3, 3, 3)
    model[2] = model[1]
    model[4].weight = model[3].weight

    assert list(convert(model)) == ["1"]
    assert model[2] is model[1]
    assert model[4].weight is model[3].weight


def test_frozen_layers_stay_frozen_and_keep_their_precision():
    model = stack(3, 3).double().requires_grad_(False)
    convert(model)

    assert model(torch.randn(1, 4, 5, 5).double()).dtype == torch.float64
    assert not any(parameter.requires_grad for parameter in model.parameters())


def test_samples_bring_the_outputs_closer_on_smooth_images():
    def smooth_images():
        return nn.functional.interpolate(torch.randn(16, 4, 5, 5), size=20, mode="bicubic")

    original = nn.Sequential(nn.Conv2d(4, 32, 3))
    blind, informed = copy.deepcopy(original), copy.deepcopy(original)
    convert(blind, {"0": Bases(3, "fitted")})
    convert(informed, {"0": Bases(3, "fitted")}, samples=smooth_images())
    unseen = smooth_images()

    blind_error, informed_error = ((m(unseen) - original(unseen)).norm() for m in (blind, informed))
    assert informed_error < blind_error / 4


def test_looking_at_samples_leaves_batch_norm_and_modes_alone():
    model = nn.Sequential(*stack(3, 3), nn.BatchNorm2d(4), nn.Dropout().eval())
    convert(model, samples=torch.randn(2, 4, 1, 1))

    assert model[2].num_batches_tracked == 0
    assert (model[2].training, model[3].training) == (True, False)
    assert model[1].weight.isfinite().all()
