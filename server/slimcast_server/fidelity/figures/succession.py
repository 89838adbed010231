"""Whether a release may follow the live one: the one rule of `release` and `report LIVE NEW`.

The two may be different models, so their agreement says little. These limits were set by the
figures in docs/explanation/release-checks.md.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np

from slimcast_client.vision import Boxes, Retention, renumbered
from slimcast_server.errors import some_of
from slimcast_server.fidelity.figures.fidelity import Fidelity
from slimcast_server.fidelity.figures.gate import Gate

MIN_KEPT = 75.0  # percent
# A class is lost if it had confident answers in so many samples, and under this share are still
# found; or if it had any in so many, and none is. A better model drops most false ones.
CLASS_SHARE, CONFIDENT_SAMPLES, ANY_SAMPLES = 0.2, 4, 10
MOST_GROWTH = 3  # times the live release's answers, and one more in each sample
# Masks, keypoints and angles may move as the boxes do, but their agreement must be this share of
# the boxes'. On labels, a class that keeps this share of its AP or IoU is not lost.
SHAPE_SHARE = LABELLED_SHARE = 0.5
CLASSES_NAMED = 5


@dataclass(frozen=True)
class Succession:
    """What became of the live release's answers."""

    samples: int
    live_answers: int
    new_answers: int
    confident: int  # of the live release's
    kept: float  # the share of those that the new release still gives
    lost_classes: tuple[str, ...]

    @staticmethod
    def of(
        live: Mapping[str, Boxes],
        new: Mapping[str, Boxes],
        names: Sequence[str],
        new_names: Sequence[str],
    ) -> Succession:
        """Compare answers by the samples' names, and classes by their names if both have them."""
        shared = [name for name in live if name in new]
        found = Retention.of((live[n], renumbered(new[n], new_names, names)) for n in shared)
        lost = tuple(names[i] if 0 <= i < len(names) else f"class {i}" for i in _lost(found))
        counts = len(shared), len(found.found), found.new_answers, int(found.confident.sum())
        return Succession(*counts, found.kept, lost)

    def __str__(self) -> str:
        return (
            f"it gives {self.kept:.1%} of the live release's {self.confident:,} confident answers, "
            f"and {self.new_answers:,} answers in all where that gives {self.live_answers:,}"
        )


def succession_gate(
    succession: Succession | None,
    fidelity: Fidelity | None,
    max_drop: float | None = None,
    min_kept: float | None = None,
) -> Gate:
    """Judge by the labels if most samples have them, and otherwise by the `succession`.

    A model of no known task has no succession, and two that cannot be lined up have no `fidelity`.
    A `min_kept` of 0 accepts whatever the labels do not refuse.
    """
    min_kept = MIN_KEPT if min_kept is None else min_kept
    faults = list(_faults(succession, fidelity)) if min_kept else []
    if fidelity and fidelity.labelled:
        on_labels = tuple(each for each in fidelity.shapes if each.score)
        gate = Gate.of(replace(fidelity, shapes=on_labels), max_drop)
    elif succession:
        drop = 100 * (1 - succession.kept)
        words = f"{succession}; it must give {min_kept:g}% of the confident ones"
        gate = Gate("confident answers", drop, 100 - min_kept, round(drop, 6) <= 100 - min_kept)
        gate = replace(gate, words=words)
    else:
        assert fidelity
        gate = Gate.of(fidelity, 100 - min_kept)
        gate = gate if min_kept else replace(gate, passed=True)
    return gate.failing(faults)


def _faults(succession: Succession | None, fidelity: Fidelity | None) -> Iterator[str]:
    if not succession:
        return
    lost, labelled = succession.lost_classes, fidelity and fidelity.labelled
    if fidelity and labelled:  # one class of many hardly shows in a mean over them all
        scores = fidelity.score.by_class if fidelity.score else ()
        fallen = {each.name for each in scores if each.rebuilt < LABELLED_SHARE * each.original}
        lost = tuple(name for name in lost if name in fallen)
    if lost:
        yield f"it has stopped finding {some_of((name[:100] for name in lost), CLASSES_NAMED)}"
    if fidelity and fidelity.agreement:
        for shape in fidelity.shapes:
            if not shape.score and shape.agreement.value < SHAPE_SHARE * fidelity.agreement.value:
                yield f"its {shape.kind} agreement is only {100 * shape.agreement.value:.1f}"
    if labelled:
        return
    before, after = succession.live_answers, succession.new_answers
    if after > MOST_GROWTH * before + succession.samples:
        yield f"it gives {after:,} answers where the live release gives {before:,}"
    if not before and not after:
        yield (
            "neither release finds anything in these samples, so they cannot show whether the "
            "new one works"
        )


def _lost(found: Retention) -> Iterator[int]:
    confident = found.confident
    for index in np.unique(found.classes).tolist():
        sure = (own := found.classes == index) & confident
        if len({*found.images[sure]}) >= CONFIDENT_SAMPLES:
            if found.found[sure].mean() < CLASS_SHARE:
                yield index
        elif len({*found.images[own]}) >= ANY_SAMPLES and not found.found[own].any():
            yield index
