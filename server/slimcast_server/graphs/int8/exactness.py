"""Making a model that arrives quantised compute the same on a processor without VNNI."""

from __future__ import annotations

import numpy as np
import onnx
import onnx_ir as ir

from slimcast_server.graphs.editing import Editor, array_of
from slimcast_server.graphs.half.emulation import emulate_half
from slimcast_server.graphs.index import is_quantised
from slimcast_server.graphs.metadata import mark_int8, marked_int8


def as_meant(model: onnx.ModelProto) -> onnx.ModelProto:
    """Return a model that computes here what it does on hardware made for its precision."""
    return with_exact_integers(emulate_half(model))


def with_exact_integers(model: onnx.ModelProto) -> onnx.ModelProto:
    """Store any integers as plain bytes, and ask for kernels that cannot overflow.

    For those, ONNX Runtime rewrites each weight's zero point, and fails if that is shared.
    """
    if not is_quantised(model) or marked_int8(model):
        return model
    edit = Editor(model)
    for value in edit.graph.initializers.values():
        if value.dtype in (ir.DataType.INT8, ir.DataType.UINT8):
            value.const_value = ir.tensor(np.array(array_of(value)), name=value.name)
    for node in edit.graph:
        arrays = {
            i: a
            for i, v in enumerate(node.inputs)
            if (a := array_of(v)) is not None and a.dtype == np.int8
        }
        for position, array in arrays.items() if any(a.ndim > 1 for a in arrays.values()) else ():
            if array.ndim < 2 and (zero := node.inputs[position]) and len(zero.uses()) > 1:
                node.replace_input_with(position, edit.constant(array, edit.fresh(str(zero.name))))
    mark_int8(result := edit.result())
    return result
