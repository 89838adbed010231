"""Whether a model has lost too much: the one rule of `pack`, `prune`, `train` and `report`."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace

from slimcast_server.fidelity.figures.fidelity import Fidelity

# The default limits, in points. They catch a ruined model, and pass a hard but useful trade.
# Top-1, mAP or mIoU on labels may lose the smaller of these points and this share of itself.
LABELLED_POINTS, LABELLED_SHARE = 10.0, 0.25
# A classifier that changed 12 answers in 100 lost 5 points of top-1, and one that changed 34, 21.
CLASSIFIER_AGREEMENT = 15.0
# A detector that lost 36 points of agreement kept five sixths of its mAP; one that lost 53, 2/3.
DETECTOR_AGREEMENT = 40.0
# A few pixels of a rare class count as much as the background, so even a default package loses 13.
SEGMENTER_AGREEMENT = 50.0
RELATIVE_ERROR = 25.0  # an embedding's cosine to the original's is then 0.97


@dataclass(frozen=True)
class Gate:
    """The verdict on the first figure that fails or, if none does, on the task's own."""

    figure: str
    drop: float  # these two are in points
    max_drop: float
    passed: bool
    others: tuple[Gate, ...] = ()  # on the rest, where a detector has masks, keypoints or angles
    words: str | None = None  # the verdict, where a drop does not tell it

    @staticmethod
    def of(fidelity: Fidelity, max_drop: float | None = None) -> Gate:
        """Hold each of the task's figures to `max_drop`, or else to the default limit.

        A limit that was asked for is exact. The default fails only a loss that is not the chance
        of a few samples, so it may pass a drop that is over it.
        """
        gates = [_gate(each, name, max_drop) for name, each in fidelity.each_figure()]
        first, *others = sorted(gates, key=lambda gate: gate.passed)
        return replace(first, others=tuple(others))

    def failing(self, faults: Sequence[str]) -> Gate:
        """Fail for these reasons too, if there are any."""
        if not faults:
            return self
        reasons = faults if self.passed else [self._in_words(), *faults]
        return replace(self, passed=False, words="; ".join(reasons))

    @property
    def largest_drop(self) -> float:
        """The least `max_drop` with which every figure passes."""
        return max(each.drop for each in (self, *self.others))

    def __str__(self) -> str:
        """Name every figure that failed or, if none did, all of them."""
        alike = (each for each in (self, *self.others) if each.passed == self.passed)
        return "; ".join(each._in_words() for each in alike)

    def _in_words(self) -> str:
        if self.words:
            return self.words
        if self.figure == "fidelity":
            return f"the drift is {self.drop / 100:.3g}, and the limit is {self.max_drop / 100:.3g}"
        digits = 1  # and more, where one would hide that the drop is over the limit
        while not self.passed and round(self.drop, digits) <= self.max_drop < self.drop:
            digits += 1
        shown = round(self.drop, digits)
        change = f"{'rose' if shown < 0 else 'fell'} by {abs(shown):.{digits}f} points"
        return f"{self.figure} {change}, and may fall by {self.max_drop:.3g}"


def _gate(fidelity: Fidelity, agreement: str, max_drop: float | None) -> Gate:
    figure, drop = fidelity.drop(agreement)
    if max_drop is not None:
        return Gate(figure, drop, max_drop, round(drop, 6) <= max_drop)
    limit, least_drop = _unlabelled(fidelity)
    # Frames that share scenes have intervals too wide to excuse anything.
    sure = least_drop > limit or fidelity.scenes is not None
    if labelled := fidelity.labelled:
        if not (labelled.original.value or labelled.rebuilt.value):  # so no loss could show
            return _gate(replace(fidelity, accuracy=(), score=None), agreement, None)
        limit = min(LABELLED_POINTS, 100 * LABELLED_SHARE * labelled.original.value)
        # Agreement is the less noisy figure, so it can confirm a drop that few labels cannot.
        sure = sure or -100 * labelled.change.high > limit
    return Gate(figure, drop, limit, not (sure and round(drop, 6) > limit))


def _unlabelled(fidelity: Fidelity) -> tuple[float, float]:
    """Return the limit that needs no labels, and the low end of the drop's 95% interval."""
    if not fidelity.agreement:
        return RELATIVE_ERROR, 100 * fidelity.drift.low
    least_drop = 100 * (1 - fidelity.agreement.high)
    if fidelity.boxes:
        return DETECTOR_AGREEMENT, least_drop
    return (SEGMENTER_AGREEMENT if fidelity.same_pixels else CLASSIFIER_AGREEMENT), least_drop
