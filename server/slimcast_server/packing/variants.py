"""Which packages a `pack` makes: one for every device, or a variant for each target."""

from __future__ import annotations

import logging
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

import onnx
from msgspec import structs

from slimcast_client.runtimes import ReleaseRejectedError, ResourcesError, RuntimeUnavailableError
from slimcast_codec.packages.package import Package
from slimcast_codec.releases.targets import Target, TargetNameError, parse_targets
from slimcast_server.errors import ModelError, UnloadableError, UsageError
from slimcast_server.fidelity import Original
from slimcast_server.graphs import (
    check_lowered,
    computes_in_half,
    first_misread,
    fold,
    has_custom_operators,
    is_quantised,
    lower,
    opset_of,
    trial_build,
)
from slimcast_server.packing.bundles import packages_of, variant_for
from slimcast_server.packing.lossless import synthetic_feeds
from slimcast_server.packing.options import FP32, Goal, Int8Choice, Precision
from slimcast_server.packing.verification import Verified

log = logging.getLogger(__name__)

CHECKED_BATCHES = 2  # show a wrong rewrite; the drift is measured on many more

Bases = Mapping[Target | None, Package]


@dataclass(frozen=True)
class Variant:
    target: Target | None  # None in a package for every device
    precision: Precision
    base: Package | None  # what this target's devices have now

    def lowered(self, model: onnx.ModelProto) -> onnx.ModelProto:
        return lower(model, self.target.name).model if self.target else model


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
        raise UsageError(
            "FP16 and INT8 are lossy; with --lossless, name the targets alone, with no precision."
        )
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
        precision = Precision.of(fp16, int8, model, base)
        if precision.int8 != "cpu":
            with suppress(Exception):  # onnx's, on an odd graph: advice must not stop a pack
                _warn_of_jetpack(model)
        return [Variant(None, precision, base)]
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


def _warn_of_jetpack(model: onnx.ModelProto) -> None:
    for target, versions in (("jetpack6", "5 and 6.0"), ("jetpack5", "5")):
        if node := first_misread(model, target):
            log.warning(
                "TensorRT on JetPack %s would refuse or misread %s; for such devices, pack with "
                "--for %s.",
                *(versions, node, target),
            )
            return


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


def require_lowerable(original: Original, variants: Sequence[Variant]) -> None:
    """Refuse a model that a target cannot run, or whose rewrite computes something else."""
    model = original.model
    for name in dict.fromkeys(each.target.name for each in variants if each.target):
        if (lowered := lower(model, name)).model is model:
            continue
        try:
            feeds = original.feeds or synthetic_feeds(original)
            check_lowered(model, lowered, name, feeds[:CHECKED_BATCHES])
        except UnloadableError:
            if not has_custom_operators(model):
                raise
            log.warning("The model has a plugin, so its rewrite for %s cannot be checked.", name)


def graphs_for(model: onnx.ModelProto, variants: Sequence[Variant]) -> list[onnx.ModelProto]:
    """Lower the model for each variant. Those that can take the same graph get the same object.

    A newer target takes an older one's graph unless that may be slower, by its nodes or their
    quantisation.
    """
    own = {variant: variant.lowered(model) for variant in variants}
    in_floats = not is_quantised(model)
    oldest_first = sorted(own.values(), key=lambda graph: (opset_of(graph), graph.ir_version))

    def serves(graph: onnx.ModelProto, variant: Variant) -> bool:
        is_as_fast = len(graph.graph.node) <= len(own[variant].graph.node) and in_floats
        return graph is own[variant] or (is_as_fast and variant.lowered(graph) is graph)

    return [next(graph for graph in oldest_first if serves(graph, each)) for each in variants]


def build_on_trial(verified: Verified, target: Target) -> str | None:
    """Build a variant with TensorRT for RTX, and say what that tried. None is for nothing."""
    if has_custom_operators(model := verified.model):
        return None
    try:
        built = trial_build(model, verified.description)
    except RuntimeUnavailableError as error:
        log.info("%s had no trial build. %s", target, error)
        return None
    except ResourcesError as error:
        log.warning("%s could not be built on trial here. %s", target, error)
        return None
    except ReleaseRejectedError as error:
        raise ModelError(f"For {target}, the trial build failed. {error}") from error
    return built.builder + (f", but for {', '.join(built.untried)}" if built.untried else "")
