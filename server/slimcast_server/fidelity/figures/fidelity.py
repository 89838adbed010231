"""How far a model is from the original, in the terms that its user knows."""

from dataclasses import dataclass, replace

from slimcast_codec.packages.description import MeasureName
from slimcast_server.fidelity.figures.intervals import Estimate
from slimcast_server.samples import ShapeKind


@dataclass(frozen=True)
class Accuracy:
    top: int
    samples: int
    original: Estimate
    rebuilt: Estimate
    change: Estimate


@dataclass(frozen=True)
class ClassScore:
    name: str
    count: int  # of its true boxes or pixels
    original: float
    rebuilt: float


@dataclass(frozen=True)
class Score:
    """A detector's mAP50-95 or a segmenter's mIoU, against labels. All are from 0 to 1."""

    name: str
    samples: int
    original: Estimate
    rebuilt: Estimate
    change: Estimate
    by_class: tuple[ClassScore, ...]


@dataclass(frozen=True)
class BoxCounts:
    """What became of the original's boxes, and how many others the rebuilt model finds."""

    kept: int
    lost: int
    added: int


@dataclass(frozen=True)
class ShapeFigures:
    """A detector's mAP50-95 by its masks, its keypoints or its rotated boxes."""

    kind: ShapeKind
    agreement: Estimate
    score: Score | None  # if the labels have such shapes


@dataclass(frozen=True)
class Changed:
    name: str  # of the sample; for a model with a fixed batch, of all in the batch
    drift: float
    before: str | None  # the two models' answers in words, where the task has any
    after: str | None


@dataclass(frozen=True)
class Fidelity:
    measure: MeasureName
    samples: int
    drift: Estimate
    most_changed: tuple[Changed, ...]
    # With the original's answers as the truth: top-1, mAP50-95 or mIoU.
    agreement: Estimate | None = None
    accuracy: tuple[Accuracy, ...] = ()  # a classifier's, with labels
    score: Score | None = None  # a detector's or a segmenter's, with labels
    boxes: BoxCounts | None = None
    same_pixels: Estimate | None = None
    shapes: tuple[ShapeFigures, ...] = ()  # beside a detector's figures above, which are of boxes
    scenes: int | None = None  # that the samples are of, if some share one

    def each_figure(self) -> list[tuple[str, "Fidelity"]]:
        """Return the task's own figures and then each shape's, with the name of their agreement."""
        return [("agreement", self)] + [
            (f"{each.kind} agreement", replace(self, agreement=each.agreement, score=each.score))
            for each in self.shapes
        ]

    @property
    def labelled(self) -> Score | Accuracy | None:
        """The figure on labels, if at least half of the samples have one."""
        found = self.score or next(iter(self.accuracy), None)
        return found if found and 2 * found.samples >= self.samples else None

    def drop(self, agreement: str = "agreement") -> tuple[str, float]:
        """Name the task's figure, and say how many points it fell: on labels, if most have one."""
        if self.labelled:
            name = self.score.name if self.score else "top-1"
            return name, 0 - 100 * self.labelled.change.value  # which is never a negative zero
        if self.agreement:
            return agreement, 100 * (1 - self.agreement.value)
        return "fidelity", 100 * self.drift.value

    def drops(self) -> list[tuple[str, float]]:
        """Return the `drop` of each figure, the task's own first."""
        return [each.drop(name) for name, each in self.each_figure()]
