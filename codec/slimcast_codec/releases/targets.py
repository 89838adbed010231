"""Targets: the kinds of device that a release's variants are made for, and which suits which."""

from __future__ import annotations

from typing import Dict, Iterable, List, Optional, Sequence, Tuple

from msgspec import Struct, structs

from slimcast_codec.errors import SlimcastError

PRECISIONS = ("fp32", "fp16", "int8")


class TargetNameError(SlimcastError):
    """A text names no target."""


class Target(Struct, frozen=True):
    """A runtime, its oldest version that a variant runs on, and the variant's precision.

    The fields are plain text, so that a device passes over a variant that it does not understand.
    """

    name: str
    runtime: str  # "cpu" or "cuda", which are ONNX Runtime's providers, or "tensorrt"
    oldest: Tuple[int, ...]
    precision: str  # empty for a device that prefers none

    def __str__(self) -> str:
        usual = TARGETS.get(self.name)
        is_usual = not self.precision or (usual and usual.precision == self.precision)
        return self.name if is_usual else f"{self.name}:{self.precision}"

    def suits(self, device: Target) -> bool:
        return self.runtime == device.runtime and self.oldest <= device.oldest


TARGETS: Dict[str, Target] = {
    target.name: target
    for target in (
        Target("cpu", "cpu", (1, 15), "fp32"),
        Target("cuda", "cuda", (1, 15), "fp16"),
        Target("jetpack5", "tensorrt", (8, 5), "fp16"),
        Target("jetpack6", "tensorrt", (8, 6), "fp16"),
        Target("jetpack7", "tensorrt", (10, 13), "fp16"),
    )
}


def parse_targets(given: str | Iterable[str]) -> Tuple[Target, ...]:
    """Read a list such as "cpu,jetpack5,jetpack7:int8"."""
    text = given if isinstance(given, str) else ",".join(given)
    targets = tuple(_parse(each) for each in text.lower().replace(",", " ").split())
    if not targets:
        raise TargetNameError(f"No target is named; choose from {', '.join(TARGETS)}.")
    if twice := [target for target in targets if targets.count(target) > 1]:
        raise TargetNameError(f"The target {twice[0]} is named twice; leave one out.")
    return targets


def _parse(text: str) -> Target:
    name, colon, precision = text.partition(":")
    if name not in TARGETS or (colon and precision not in PRECISIONS):
        raise TargetNameError(
            f"{text[:80]!r} is not a target; choose from {', '.join(TARGETS)}, with :int8, :fp16 "
            "or :fp32 after it if you wish."
        )
    return structs.replace(TARGETS[name], precision=precision) if colon else TARGETS[name]


def target_of(runtime: str, version: Tuple[int, ...]) -> Target:
    """Describe a device with this runtime, under the name of the newest target that suits it."""
    device = Target(runtime, runtime, version, "")
    known = suiting(list(TARGETS.values()), device)
    return structs.replace(device, name=known[0].name) if known else device


def suiting(offered: Sequence[Target], device: Target) -> List[Target]:
    """List the variants that a device can run: its very own, by newest runtime, then as packed."""
    suitable = (target for target in offered if target.suits(device))
    return sorted(suitable, key=lambda target: (target == device, target.oldest), reverse=True)


def listed(targets: Iterable[Optional[Target]]) -> str:
    """Name each of these targets once, as `parse_targets` reads them."""
    return ",".join(dict.fromkeys(str(target) for target in targets if target))
