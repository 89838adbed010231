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
    from slimcast_server.packing.calibrated import Calibrated, calibrate
    from slimcast_server.packing.exact import LeftExact
    from slimcast_server.packing.options import Goal, Precision
    from slimcast_server.packing.pipeline import Packed, pack
    from slimcast_server.packing.stages import planned_stages
    from slimcast_server.packing.verification import Verified
    from slimcast_server.samples import ImageOptions

__all__ = [
    "BundleInspection",
    "Bundled",
    "Calibrated",
    "Goal",
    "ImageOptions",
    "Inspection",
    "LayerSummary",
    "LeftExact",
    "ModelError",
    "OptionError",
    "Packed",
    "Precision",
    "SamplesError",
    "TargetError",
    "Unpacked",
    "UsageError",
    "Verified",
    "bundle",
    "calibrate",
    "inspect",
    "inspect_bundle",
    "is_bundle",
    "pack",
    "planned_stages",
    "unpack",
    "unpack_bundle",
]

# These import onnx, which takes far longer than inspecting or unpacking does.
__getattr__ = on_first_use(__name__, __all__, "..samples", ".exact", ".calibrated", ".pipeline")
