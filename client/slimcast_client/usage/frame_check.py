"""What the check on a device's own frames found. It holds no frame, box, file name or class."""

from __future__ import annotations

from typing import NamedTuple, Optional, Tuple

from msgspec import Struct
from msgspec.structs import replace

from slimcast_client.usage.figures import MAX_COUNT

PASSED, UNCHECKED = "passed", "unchecked"
STRAYS, FINDS_LESS, BROKEN = "strays", "finds less", "broken"  # the verdicts that refuse

# Why a check, or a half of it, was not made. Reports carry only the keys.
GAPS = {
    "no folder": "the folder is missing or cannot be read",
    "no frames": "the folder has no frame that can be used",
    "no PyAV": "videos need the `video` extra",
    "no preprocessing": "the package does not say how an image becomes the model's input",
    "no CPU": "ONNX Runtime cannot run the model here, so the runtime was not checked",
    "few answers": "the frames give too few answers to judge the runtime",
    "first install": "no release was serving, so none was compared",
    "may find less": "it is an earlier release, or was published as one that may find less",
    "no task": "only detectors, classifiers and segmenters are compared with the serving release",
    "other task": "the serving release has another task or other classes, or lacks this part",
    "later stage": "a bundle's classifier may be meant for crops, so it was not compared",
    "serving failed": "the serving release could not be run",
    "few objects": "the frames show too few distinct objects to compare the releases",
}


class Serving(NamedTuple):
    """The model that a new one is compared with."""

    place: str  # the folder of its package
    runtime: str
    beside_others: bool  # it is one of a bundle's several models


class FrameCheck(Struct, frozen=True, kw_only=True, omit_defaults=True):
    """A share is None unless it was measured. With its gap, it was too weak to refuse on."""

    release: str = ""  # the short id of the one that was checked, which may have been refused
    runtime: str
    verdict: str = UNCHECKED
    frames: int = 0
    agreement: Optional[float] = None  # of the runtime's answers with the CPU's, from 0 to 1
    kept: Optional[float] = None  # the share still found of what the serving release is sure of
    objects: int = 0  # the distinct ones that `kept` is a share of
    answers: int = 0
    serving_answers: Optional[int] = None
    gaps: Tuple[str, ...] = ()

    def __post_init__(self) -> None:
        counts = self.frames, self.objects, self.answers, self.serving_answers or 0
        if not all(0 <= count <= MAX_COUNT for count in counts):
            raise ValueError("a count is out of range")
        if not all(0 <= (share or 0) <= 1 for share in (self.agreement, self.kept)):
            raise ValueError("a share is out of range")

    @property
    def refused(self) -> bool:
        return self.verdict in (STRAYS, FINDS_LESS, BROKEN)

    def lacking(self, gap: str) -> FrameCheck:
        return replace(self, gaps=(*self.gaps, gap))

    def __str__(self) -> str:
        facts = []
        if self.agreement is not None:
            facts.append(f"{self.runtime} agrees with the CPU on {self.agreement:.1%} of answers")
        if self.kept is not None:
            facts.append(
                f"it finds {self.kept:.0%} of the serving release's {self.objects} confident "
                f"objects, and gives {self.answers} answers where that gives "
                f"{self.serving_answers}"
            )
        facts += (GAPS.get(gap, gap) for gap in self.gaps)
        heading = f"{self.verdict} on {self.frames} frames" if self.frames else self.verdict
        return f"{heading}: {'; '.join(facts)}" if facts else heading
