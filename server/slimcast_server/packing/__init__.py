"""Making packages from ONNX files, and looking inside them. Start reading at `pipeline.pack`."""

from typing import TYPE_CHECKING

from slimcast_client.system import on_first_use
from slimcast_server.errors import ModelError, OptionError, SamplesError, TargetError, UsageError
from slimcast_server.packing.bundles import (
    Bundled,
    BundleInspection,
    bundle,
    inspect_bundle,
    is_bundle,
    unpack_bundle,
)
from slimcast_server.packing.inspection import Inspection, LayerSummary, Unpacked, inspect, unpack

if TYPE_CHECKING:
    from slimcast_server.packing.exact import LeftExact
    from slimcast_server.packing.pipeline import Packed, pack
    from slimcast_server.packing.quantiser.anchoring import read_grids
    from slimcast_server.samples import ImageOptions

__all__ = [
    "BundleInspection",
    "Bundled",
    "ImageOptions",
    "Inspection",
    "LayerSummary",
    "LeftExact",
    "ModelError",
    "OptionError",
    "Packed",
    "SamplesError",
    "TargetError",
    "Unpacked",
    "UsageError",
    "bundle",
    "inspect",
    "inspect_bundle",
    "is_bundle",
    "pack",
    "read_grids",
    "unpack",
    "unpack_bundle",
]

# These import onnx, which takes far longer than inspecting or unpacking does.
__getattr__ = on_first_use(
    __name__, __all__, "..samples", ".exact", ".quantiser.anchoring", ".pipeline"
)
