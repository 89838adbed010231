"""Which packages a `pack` makes: one for every device, or a variant for each target."""

from __future__ import annotations

import logging
from collections.abc import Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path

import onnx
from msgspec import structs

from slimcast_codec.packages.package import Package
from slimcast_codec.releases.targets import Target, TargetNameError, parse_targets
from slimcast_server.errors import UsageError
from slimcast_server.graphs import computes_in_half, fold, is_quantised
from slimcast_server.packing.bundles import packages_of, variant_for
from slimcast_server.packing.options import FP32, Goal, Int8Choice, Precision

log = logging.getLogger(__name__)

Bases = Mapping[Target | None, Package]


@dataclass(frozen=True)
class Variant:
    target: Target | None  # None in a package for every device
    precision: Precision
    base: Package | None  # what this target's devices have now


@contextmanager
def open_bases(base: Path | None) -> Iterator[Bases]:
    with ExitStack() as stack:
        paths = stack.enter_context(packages_of(base)) if base else {}
        yield {target: stack.enter_context(Package(path)) for target, path in paths.items()}


def read_targets(given: str | Iterable[str] | None, goal: Goal) -> tuple[Target, ...]:
    if given is None:
        return ()
    text = (given if isinstance(given, str) else ",".join(given)).lower()
    if goal.lossless and (":fp16" in text or ":int8" in text):
        raise UsageError("FP16 and INT8 are losses; with --lossless, name the targets alone.")
    try:
        return parse_targets(text)
    except TargetNameError as error:
        raise UsageError(str(error)) from error


def plan_variants(
    model: onnx.ModelProto,
    targets: Iterable[Target],
    goal: Goal,
    fp16: bool | None,
    int8: Int8Choice | None,
    bases: Bases,
) -> list[Variant]:
    """With no `targets`, keep the base's. A model that has a precision of its own keeps that."""
    if not (targets := [*(targets or filter(None, bases))]):
        base = bases.get(None)
        return [Variant(None, Precision.of(fp16, int8, model, base), base)]
    if fp16 is not None or int8 is not None:
        raise UsageError(
            "Each target has its own precision, so leave out --fp16, --fp32 and --int8, and write "
            "it after the target's name, as in --for cpu,jetpack6:int8."
        )
    is_settled = computes_in_half(folded := fold(model)) or is_quantised(folded)
    if goal.lossless and not is_settled:
        targets = dict.fromkeys(structs.replace(each, precision="fp32") for each in targets)
    keeps = goal.lossless or is_settled
    return [
        Variant(target, FP32 if keeps else _precision(target), variant_for(target, bases))
        for target in targets
    ]


def _precision(target: Target) -> Precision:
    """On a GPU, what INT8 leaves runs in FP16."""
    if target.precision != "int8":
        return Precision(fp16=target.precision == "fp16")
    if target.runtime == "cuda":
        log.warning("ONNX Runtime's CUDA provider is no faster in INT8; only TensorRT is.")
    if target.runtime == "cpu":
        return Precision(int8="cpu")
    is_strongly_typed = target.runtime == "tensorrt" and target.oldest >= (10, 0)
    return Precision(True, "tensorrt", half_scales=is_strongly_typed)
