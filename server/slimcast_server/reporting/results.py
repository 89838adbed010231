"""Everything that a report says."""

from dataclasses import dataclass

from slimcast_codec.packages.description import Change, Drift, Int8Form, TaskName
from slimcast_server.fidelity import Fidelity, Gate, Succession
from slimcast_server.packing import LayerSummary
from slimcast_server.reporting.delivery import Deliveries
from slimcast_server.reporting.inference import Inference


@dataclass(frozen=True)
class Download:
    name: str
    bytes: int
    times_smaller: float  # than its ONNX file
    drift: float


@dataclass(frozen=True)
class Report:
    original: str  # the two files' names
    package: str
    model_sha256: str
    runs_in: str  # the next two in words, as every command names them
    precision: str
    int8: Int8Form | None
    machine: str  # on which the times were measured
    original_bytes: int  # the ONNX file against which every saving is counted
    packed_bytes: int  # the ONNX file that was packed, which is smaller if it was pruned since
    downloads: tuple[Download, ...]  # the original first, and the package last
    patch_bytes: int | None  # the package's own size, if a patch would not pay
    fleet: int
    fleet_saved_bytes: int  # by one release, fetched whole
    deliveries: Deliveries
    inference: Inference
    fidelity: Fidelity
    held_out_drift: Drift | None  # as `pack` measured it, against the model that it was given
    changes: tuple[Change, ...]  # what `prune` and `train` cost the model before it was packed
    earlier_changes: tuple[Change, ...]  # those that the original has too, which no figure shows
    kept_classes: tuple[int, ...]  # if any, both models are judged on these alone
    lost_classes: str | None  # that the live release has, and this one never reports
    against_release: bool  # the original is another package's model
    task: TaskName
    gate: Gate | None
    succession: Succession | None  # against a package, with `gate`
    layers: tuple[LayerSummary, ...]

    @property
    def passed(self) -> bool:
        return not self.gate or self.gate.passed


@dataclass(frozen=True)
class VariantReports:
    variants: dict[str, Report]  # by target

    @property
    def passed(self) -> bool:
        return all(each.passed for each in self.variants.values())
