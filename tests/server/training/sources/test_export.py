import onnx
import onnxruntime
import pytest
import torch
from torch import nn

from slimcast_server.training import BUILT_IN, BasisConv2d, ModelError, basis_layers, export_onnx

IMAGES = torch.randn(1, 3, 8, 8, generator=torch.Generator().manual_seed(0))


class Then(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.layer, self.function = BasisConv2d(3, 4, 3), function

    def forward(self, images):
        return self.function(self.layer(images))


def test_an_export_from_one_image_is_plain_onnx_with_a_dynamic_batch(tmp_path):
    model, images = Then(lambda x: {"boxes": x, "scores": x.sigmoid()}), torch.randn(5, 3, 8, 8)
    export_onnx(model, IMAGES, tmp_path / "model.onnx")

    proto = onnx.load(tmp_path / "model.onnx")
    assert (proto.ir_version, [(o.domain, o.version) for o in proto.opset_import]) == (
        8,
        [("", 17)],
    )
    assert [node.op_type for node in proto.graph.node] == ["Conv", "Sigmoid"]
    session = onnxruntime.InferenceSession(tmp_path / "model.onnx")
    _, scores = session.run(None, {"images": images.numpy()})
    torch.testing.assert_close(torch.from_numpy(scores), model(images)["scores"])
    assert model.training and basis_layers(model)


def test_layer_normalisation_is_spelled_out_for_jetpack_5(tmp_path):
    export_onnx(Then(nn.LayerNorm(6)), IMAGES, tmp_path / "model.onnx")

    operators = {node.op_type for node in onnx.load(tmp_path / "model.onnx").graph.node}
    assert "ReduceMean" in operators and "LayerNormalization" not in operators


def test_weights_keep_their_layers_names_after_batch_norm_is_folded(tmp_path):
    model = BUILT_IN["resnet20"](10)
    export_onnx(model, IMAGES, tmp_path / "model.onnx")

    tensors = onnx.load(tmp_path / "model.onnx").graph.initializer
    kernels = {name for name, weight in model.named_parameters() if weight.ndim == 4}
    assert {tensor.name for tensor in tensors if len(tensor.dims) == 4} == kernels


@pytest.mark.parametrize(
    ("function", "reason"),
    [
        (lambda x: x if len(x) == 2 else -x, "answers differ"),
        (lambda x: x.reshape(len(x), -1), "answers differ|dynamic batch"),
        (lambda x: x * torch.nan, "answers differ"),
        (lambda x: torch.linalg.svdvals(x), "cannot be exported"),
    ],
)
def test_a_model_that_onnx_would_get_wrong_is_refused(tmp_path, function, reason):
    with pytest.raises(ModelError, match=reason):
        export_onnx(Then(function), IMAGES, tmp_path / "model.onnx")

    assert not any(tmp_path.iterdir())
