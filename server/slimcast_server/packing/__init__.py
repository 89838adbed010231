"""Making packages from ONNX files, and looking inside them. Start reading at `pipeline.pack`."""

from slimcast_server.errors import ModelError, OptionError, SamplesError, TargetError, UsageError
from slimcast_server.packing.bundles import (
    Bundled,
    BundleInspection,
    bundle,
    inspect_bundle,
    is_bundle,
    unpack_bundle,
)
from slimcast_server.packing.exact import LeftExact
from slimcast_server.packing.inspection import Inspection, LayerSummary, Unpacked, inspect, unpack
from slimcast_server.packing.pipeline import Packed, pack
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
    "unpack",
    "unpack_bundle",
]
