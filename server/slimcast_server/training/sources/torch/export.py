"""A torch model as plain ONNX, proved to compute the same."""

import io
import warnings
from collections.abc import Mapping, Sequence
from pathlib import Path

import onnx
import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves

from slimcast_client.system import check_destination, local_path, opening
from slimcast_codec.files import atomic_write
from slimcast_codec.packages.description import Change, Preprocessing, TaskName
from slimcast_server.errors import ModelError, gist
from slimcast_server.graphs import Notes, TrainedGrid, open_session, write_notes
from slimcast_server.training.bases import dense_copy
from slimcast_server.training.models import agree, widths

# The newest that JetPack 5 reads. It lacks LayerNormalization, which the opset before spells out.
OPSET = 17
IR_VERSION = 8
INPUT, OUTPUT, PRODUCER = "images", "output", "slimcast"


def export_onnx(
    model: nn.Module,
    samples: Tensor,
    path: Path | str,
    *,
    preprocessing: Preprocessing | None = None,
    class_names: Sequence[str] = (),
    widths_before: Mapping[str, int] | None = None,
    max_drift: float | None = None,
    grids: Sequence[TrainedGrid] = (),
    changes: Sequence[Change] = (),
    task: TaskName | None = None,
    force: bool = False,
) -> None:
    """Export `model` to ONNX, with dense convolutions, a dynamic batch and metadata for `pack`.

    Raises `ModelError`, and writes nothing, unless ONNX Runtime gives the same outputs as torch on
    `samples`, a batch of inputs. Without `force`, it overwrites only its own earlier exports.

    The metadata records `max_drift` as `pack`'s default budget, `widths_before` pruning for
    `inspect` to show, the quantisation `grids` that the weights lie on, and the `changes` in
    accuracy that earlier runs caused.
    """
    check_destination(path := local_path(path), _was_exported, force)
    proto = checked_onnx(model, samples)
    before, now = widths_before or {}, widths(model)
    both = {f"{name}.weight": (before[name], now[name]) for name in before if name in now}
    write_notes(
        proto,
        Notes(
            preprocessing,
            (*class_names,),
            max_drift,
            both,
            grids=(*grids,),
            changes=(*changes,),
            task=task,
        ),
    )
    with atomic_write(path) as file:
        file.write(proto.SerializeToString())


@torch.no_grad()
def checked_onnx(model: nn.Module, samples: Tensor) -> onnx.ModelProto:
    """Trace on two inputs and check on one and on three, so that a fixed batch size is caught."""
    model = dense_copy(model).cpu().eval()
    one, two, three = (samples.cpu()[torch.arange(size) % len(samples)] for size in (1, 2, 3))
    try:
        proto = _trace(model, two, OPSET)
        if any(node.op_type == "LayerNormalization" for node in proto.graph.node):
            proto = _trace(model, two, OPSET - 1)
        session = open_session(proto.SerializeToString())
        answers = [session.run(None, {INPUT: x.contiguous().numpy()}) for x in (one, three)]
    except Exception as error:  # neither library's errors share a narrower class
        raise ModelError(
            f"The model cannot be exported with opset {OPSET} and a dynamic batch "
            f"({gist(error)}); replace the operation at fault."
        ) from error
    for inputs, outputs in zip((one, three), answers, strict=True):
        if not all(map(agree, outputs, tree_leaves(model(inputs)))):
            raise ModelError(
                "The exported model's answers differ from torch's; look for randomness, NaN, or "
                "a branch on a tensor's values or on the batch size in its forward()."
            )
    return proto


def _was_exported(path: Path) -> bool:
    start = onnx.ModelProto(ir_version=IR_VERSION, producer_name=PRODUCER).SerializeToString()
    return opening(path).startswith(start)


def _trace(model: nn.Module, inputs: Tensor, opset: int) -> onnx.ModelProto:
    """Export with the TorchScript exporter, since the `torch.export` one cannot write opset 17."""
    outputs = tree_leaves(model(inputs))
    names = [OUTPUT] if len(outputs) == 1 else [f"{OUTPUT}_{i}" for i in range(len(outputs))]
    batched = [n for n, x in zip(names, outputs, strict=True) if x.shape[:1] == inputs.shape[:1]]
    file = io.BytesIO()
    torch._C._jit_set_onnx_log_output_stream("stderr")  # a failure prints the whole graph
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # the result is checked instead
        torch.onnx.export(
            model,
            (inputs,),
            file,  # type: ignore[arg-type]
            dynamo=False,
            opset_version=opset,
            input_names=[INPUT],
            output_names=names,
            dynamic_axes={name: {0: "batch"} for name in (INPUT, *batched)},
        )
    proto = onnx.load_from_string(file.getvalue())
    proto.ir_version, proto.producer_name = IR_VERSION, PRODUCER
    _name_folded_weights(proto.graph, model)
    onnx.checker.check_model(proto)
    return proto


def _name_folded_weights(graph: onnx.GraphProto, model: nn.Module) -> None:
    """Folding batch norm leaves names like "onnx::Conv_203", which say nothing in `inspect`.

    It only scales each filter, so a weight is known by the directions of its filters.
    """
    names = {tensor.name for tensor in graph.initializer}
    nameless = {n: weight for n, weight in model.named_parameters() if n not in names}
    renamed = {}
    for tensor in graph.initializer:
        if tensor.name.startswith("onnx::Conv") and len(tensor.dims) > 2:
            filters = torch.tensor(onnx.numpy_helper.to_array(tensor)).flatten(1)
            for name, weight in nameless.items():
                if weight.shape == tuple(tensor.dims) and _are_parallel(filters, weight.flatten(1)):
                    renamed[tensor.name], tensor.name = name, name
                    del nameless[name]
                    break
    for node in graph.node:
        node.input[:] = [renamed.get(name, name) for name in node.input]


def _are_parallel(folded: Tensor, filters: Tensor) -> bool:
    lengths = folded.norm(dim=1) * filters.norm(dim=1)
    return torch.allclose((folded * filters).sum(1).abs(), lengths, rtol=1e-3, atol=1e-20)
