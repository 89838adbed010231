"""Making packages from ONNX files, and looking inside them. Start reading at `pipeline.pack`."""

from typing import TYPE_CHECKING

from slimcast_client.system import on_first_use
from slimcast_server.errors import ModelError, OptionError, SamplesError, TargetError, UsageError
from slimcast_server.packing.bundles import (
    Bundled,
    BundleInspection,
    bundle,
    has_variants,
    inspect,
    inspect_bundle,
    is_bundle,
    named_target,
    packages_of,
    unpack,
    unpack_bundle,
    variant_for,
)
from slimcast_server.packing.inspection import Inspection, LayerSummary, Unpacked

if TYPE_CHECKING:
    from slimcast_server.packing.calibrated import Calibrated, calibrate
    from slimcast_server.packing.exact import LeftExact
    from slimcast_server.packing.options import Goal, Precision
    from slimcast_server.packing.pipeline import (
        RUINOUS_BUDGETS,
        Packed,
        PackedVariants,
        check_sized,
        is_from_a_run,
        pack,
        round_within_drift,
    )
    from slimcast_server.packing.stages import planned_stages
    from slimcast_server.packing.variants import (
        Variant,
        plan_variants,
        read_targets,
        require_lowerable,
    )
    from slimcast_server.packing.verification import Verified
    from slimcast_server.samples import ImageOptions

__all__ = [
    "RUINOUS_BUDGETS",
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
    "PackedVariants",
    "Precision",
    "SamplesError",
    "TargetError",
    "Unpacked",
    "UsageError",
    "Variant",
    "Verified",
    "bundle",
    "calibrate",
    "check_sized",
    "has_variants",
    "inspect",
    "inspect_bundle",
    "is_bundle",
    "is_from_a_run",
    "named_target",
    "pack",
    "packages_of",
    "plan_variants",
    "planned_stages",
    "read_targets",
    "require_lowerable",
    "round_within_drift",
    "unpack",
    "unpack_bundle",
    "variant_for",
]

# These import onnx, which takes far longer than inspecting or unpacking does.
__getattr__ = on_first_use(__name__, __all__, "..samples", ".exact", ".calibrated", ".pipeline")
