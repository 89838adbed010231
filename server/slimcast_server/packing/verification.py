"""From a chosen rounding to a complete package, with its drift measured and its self-test."""

from __future__ import annotations

import logging
from collections.abc import Sequence
from dataclasses import dataclass

import onnx
from msgspec.structs import replace

from slimcast_codec.packages.description import Description, Drift, Scenes, SelfTest
from slimcast_server.errors import TargetError, UnloadableError
from slimcast_server.fidelity import Evaluator, Fidelity
from slimcast_server.graphs import computes_in_half, guard_for, has_custom_operators, opset_of
from slimcast_server.packing.assembly import Rounding, Shipped
from slimcast_server.packing.lossless import exact_package
from slimcast_server.packing.self_test.probes import candidate_probes, shape_ranges
from slimcast_server.packing.self_test.recording import record_self_test
from slimcast_server.progress import Progress
from slimcast_server.samples import Feeds

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Verified:
    pieces: Sequence[bytes]  # of the package
    description: Description
    fidelity: Fidelity | None  # None when it is lossless
    shipped: Shipped
    rounding: Rounding
    weak_self_test: bool  # the model's outputs on it hardly depend on its weights

    @property
    def model(self) -> onnx.ModelProto:
        return self.shipped.assemble(self.rounding).model

    @property
    def size(self) -> int:
        return sum(map(len, self.pieces))

    @property
    def drift(self) -> float:
        return self.fidelity.drift.value if self.fidelity else 0.0


@dataclass
class Verifier:
    shipped: Shipped
    described: Description
    checking: Evaluator
    examples: Feeds  # they give the self-test its shapes and ranges
    progress: Progress
    scenes: Scenes | None = None
    stand_in: SelfTest | None = None  # saves recording one, in a package that is never written
    _last: Verified | None = None  # a search for a size ends on the one it chose

    def __post_init__(self) -> None:
        graph = self.shipped.graph
        self.described = replace(
            self.described,
            precision="fp16" if computes_in_half(graph) else "fp32",
            int8=self.shipped.int8,
            int8_layers=self.shipped.int8_layers,
            opset=opset_of(graph),
            ir_version=graph.ir_version,
        )

    def size_of(self, rounding: Rounding, complete: bool) -> int:
        if complete:
            return self.verify(rounding).size
        return sum(map(len, self.shipped.assemble(rounding).package(self.described)))

    def verify(self, rounding: Rounding) -> Verified:
        """Measure the very model that a device will rebuild, and write that into its package."""
        if self._last and self._last.rounding is rounding:
            return self._last
        assembled = self.shipped.assemble(rounding)
        fidelity = self.checking.fidelity(assembled.model, self.progress)
        if fidelity.drift.value == float("inf"):
            raise TargetError("The packed model gives NaN or infinity; ask for a larger package.")
        probes = candidate_probes(self.described, self.examples)
        self.progress.at("Recording the self-test", 0)
        if self_test := self.stand_in:
            weak = False
        else:
            self_test, weak = record_self_test(assembled.model, self.described, probes)
        guard = guard_for(assembled.model)
        described = replace(
            self.described,
            int8_layers=self.described.int8_layers or guard.weights,
            int8_guard=guard.kind,
            self_test=self_test,
            drift=Drift(fidelity.drift.value, fidelity.measure, fidelity.samples, self.scenes),
        )
        pieces = assembled.package(described)
        self._last = Verified(pieces, described, fidelity, self.shipped, rounding, weak)
        return self._last


def lossless_package(
    model: onnx.ModelProto, described: Description, feeds: Feeds | None
) -> Verified:
    described = replace(described, shape_ranges=shape_ranges(feeds) if feeds else ())
    try:
        self_test, weak = record_self_test(model, described, candidate_probes(described, feeds))
    except UnloadableError as error:
        # Such as a model with a TensorRT plugin. A device still checks that it runs there.
        if not has_custom_operators(model):
            raise
        log.warning("%s The self-test will check only that it runs on the device.", error)
        self_test, weak = SelfTest(0, next(candidate_probes(described, feeds)), ()), False
    guard = guard_for(model)
    if guard.kind == "refuse":
        log.warning(
            "This model's int8 weights overflow on an x86 processor without VNNI, so such a device "
            "will refuse it. Without --lossless it has the same outputs, and runs on every device."
        )
    described = replace(
        described,
        self_test=self_test,
        int8_guard=guard.kind,
        int8_layers=guard.weights,
        opset=opset_of(model),
        ir_version=model.ir_version,
    )
    pieces = exact_package(model, described)
    return Verified(pieces, described, None, Shipped(model, {}), {}, weak)
