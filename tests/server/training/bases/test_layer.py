import copy
from typing import get_args

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

from slimcast_server.training import Bases, BasesError, BasisConv2d, convert, dense_copy
from slimcast_server.training.bases.kinds import Kind, fitted, low_frequency, make_bases, project

KERNELS = torch.randn(8, 8, 3, 3, generator=torch.Generator().manual_seed(0))


def pairs(least, most):
    return st.tuples(st.integers(least, most), st.integers(least, most))


@settings(max_examples=60, deadline=None, derandomize=True)
@given(
    kernel=pairs(1, 5).filter(lambda size: size != (1, 1)),
    stride=pairs(1, 2),
    padding=pairs(0, 2) | st.sampled_from(["same", "valid"]),
    mode=st.sampled_from(["zeros", "reflect", "replicate", "circular"]),
    dilation=pairs(1, 2),
    groups=st.sampled_from([1, 2, 4]),
    bias=st.booleans(),
    count=st.integers(1, 8),
)
@pytest.mark.filterwarnings("ignore:Using padding='same'")
def test_it_computes_what_conv2d_does_with_the_combined_kernels(
    kernel, stride, padding, mode, dilation, groups, bias, count
):
    count = min(count, kernel[0] * kernel[1] - 1)
    stride = 1 if padding == "same" else stride
    arguments = (4, 8, kernel, stride, padding, dilation, groups, bias, mode)
    layer, dense = BasisConv2d(*arguments, bases=count), nn.Conv2d(*arguments)
    dense.weight.data = torch.einsum("oik,khw->oihw", layer.coefficients, layer.bases)
    dense.bias = layer.bias
    images = torch.randn(2, 4, 12, 11)

    assert layer.coefficients.shape == (8, 4 // groups, count)
    torch.testing.assert_close(layer(images), dense(images))


@pytest.mark.parametrize("kind", sorted(set(get_args(Kind)) - {"fitted"}))
def test_only_learned_bases_change_in_training(kind):
    layer = BasisConv2d(4, 4, 3, bases=Bases(3, kind))
    before = copy.deepcopy(layer)
    layer(torch.randn(2, 4, 6, 6)).square().sum().backward()
    torch.optim.SGD(layer.parameters(), 0.1).step()

    assert not torch.equal(layer.coefficients, before.coefficients)
    assert torch.equal(layer.bases, before.bases) == (kind != "learned")


@pytest.mark.parametrize("kind", ["learned", "normal", "exponential", "sobel"])
def test_new_kernels_have_conv2ds_scale(kind):
    layer, scale = BasisConv2d(32, 32, 3, bases=Bases(3, kind)), nn.Conv2d(32, 32, 3).weight.norm()
    first = layer.weight
    layer.reset_parameters()

    assert not torch.equal(layer.weight, first)
    for kernels in (first, layer.weight):
        torch.testing.assert_close(kernels.norm(), scale, rtol=0.05, atol=0)


@pytest.mark.parametrize(("kernel", "count"), [(3, 9), (3, 12), (1, 1), ((1, 3), 3)])
def test_a_count_that_saves_nothing_is_refused(kernel, count):
    with pytest.raises(BasesError, match="save nothing"):
        BasisConv2d(4, 4, kernel, bases=count)


@pytest.mark.parametrize(
    ("kernel", "count", "kind", "reason"),
    [
        (3, 0, "normal", "at least one"),
        (3, 3, "gabor", "not a kind of basis"),
        (3, 5, "sobel", "four sobel bases"),
        (5, 3, "line", "all 3x3"),
        (3, 3, "fitted", "need a trained model"),
    ],
)
def test_bases_that_do_not_exist_are_refused(kernel, count, kind, reason):
    with pytest.raises(BasesError, match=reason):
        BasisConv2d(4, 4, kernel, bases=Bases(count, kind))


@pytest.mark.parametrize(
    ("kind", "mean", "std"), [("normal", 0, 1), ("uniform", 0, 3**0.5), ("exponential", 1, 1)]
)
def test_random_bases_follow_the_papers_distributions_and_their_seed(kind, mean, std):
    def draw(seed):
        return make_bases(Bases(100, kind, seed), torch.empty(1, 1, 11, 11), trained=False)

    assert draw(0).mean().item() == pytest.approx(mean, abs=0.05)
    assert draw(0).std().item() == pytest.approx(std, abs=0.05)
    assert torch.equal(draw(0), draw(0))
    assert not torch.equal(draw(0), draw(1))


@pytest.mark.parametrize("kind", ["sobel", "line"])
def test_the_four_detectors_are_independent_and_ignore_flat_areas(kind):
    bases = make_bases(Bases(4, kind), KERNELS, trained=False).flatten(1)

    assert torch.linalg.matrix_rank(bases) == 4
    assert not bases.sum(1).any()


@pytest.mark.parametrize("size", [(3, 3), (1, 7), (2, 2), (5, 3), (7, 7), (31, 31)])
def test_low_frequency_bases_are_orthonormal_and_begin_with_a_bump(size):
    count = min(20, size[0] * size[1] - 1)
    bases = low_frequency(count, *size).flatten(1)

    torch.testing.assert_close(bases @ bases.T, torch.eye(count))
    assert bases[0].min() >= 0


def test_fitted_bases_recover_kernels_of_that_rank():
    kernels = (torch.randn(8, 8, 3) @ torch.randn(3, 9)).reshape(8, 8, 3, 3)
    bases = fitted(kernels, 3)

    torch.testing.assert_close(project(kernels, bases) @ bases.flatten(1), kernels.flatten(2))


def test_a_dense_copy_computes_the_same_and_leaves_the_original_working():
    layer, images = BasisConv2d(3, 4, 3), torch.randn(1, 3, 5, 5)
    dense = dense_copy(layer)

    assert type(dense) is nn.Conv2d
    assert set(dense.state_dict()) == {"weight", "bias"}
    torch.testing.assert_close(dense(images), layer(images))


def test_a_subclass_keeps_its_own_forward():
    class Doubling(nn.Conv2d):
        def forward(self, x):
            return 2 * super().forward(x)

    model, images = nn.Sequential(Doubling(3, 4, 3, bias=False)), torch.randn(1, 3, 5, 5)
    convert(model, {"0": 3})

    torch.testing.assert_close(model(images), 2 * nn.functional.conv2d(images, model[0].weight))
    assert type(dense_copy(model)[0]) is Doubling
