"""What `explore` finds, and its table and notes in words, for its page and for a terminal."""

from __future__ import annotations

from dataclasses import dataclass

from slimcast_client.system import human_bytes, human_milliseconds
from slimcast_codec.packages.description import MEASURES, Change, Drift
from slimcast_server.fidelity import Estimate, Fidelity
from slimcast_server.reporting.wording import drift_text, points

SAME_SPEED = 1.1  # times that are closer than this swap places from one run to the next


@dataclass(frozen=True)
class Choice:
    name: str
    command: str  # that packs it, quoted for a POSIX shell
    precision: str  # "FP32", "FP16" or "INT8"
    for_gpu: bool  # so its time on this CPU says nothing of its speed in use
    bytes: int
    ratio: float
    fidelity: Fidelity  # on held-out samples
    cautions: tuple[str, ...]
    milliseconds: float = 0.0  # the median, on this CPU
    unbeaten: bool = False

    @property
    def loss(self) -> float:
        """Points of agreement or, where there is no such figure, the drift."""
        agreement = self.fidelity.agreement
        return 100 * (1 - agreement.value) if agreement else self.fidelity.drift.value

    def beats(self, other: Choice) -> bool:
        """Be better in some way and worse in none. An agreement from few samples may be luck, so
        the drift must bear it out.
        """
        if (self.for_gpu or other.for_gpu) and self.precision != other.precision:
            return False
        ours, theirs = ((c.bytes, c.loss, c.fidelity.drift.value) for c in (self, other))
        no_worse = all(one <= two for one, two in zip(ours, theirs, strict=True))
        slowness = self.milliseconds / other.milliseconds
        return no_worse and slowness < SAME_SPEED and (ours != theirs or slowness < 1 / SAME_SPEED)


@dataclass(frozen=True)
class Choices:
    model: str
    target: str | None
    machine: str
    original_bytes: int
    original_milliseconds: float
    drift: Drift  # of the first choice, which says what all the figures were measured on
    changes: tuple[Change, ...]  # what the model had lost before
    made: tuple[Choice, ...]
    not_made: dict[str, str]  # the cause, by the choice's name
    pruning: str  # whether it is worth a try
    prune_command: str | None

    def table(self) -> list[tuple[str, ...]]:
        """Return the headings, and then a row for each choice that was made."""
        rows = [self._cells(each) for each in self.made]
        return [tuple(rows[0]), *(tuple(row.get(name, "-") for name in rows[0]) for row in rows)]

    def notes(self) -> list[str]:
        was = f"{human_bytes(self.original_bytes)} and takes "
        was += f"{human_milliseconds(self.original_milliseconds)} ms on {self.machine}"
        notes = [
            "* No other choice beats it in size, accuracy and speed at once.",
            f"The original has {was}. Choices of one precision run equally fast.",
            f"The drift ({MEASURES[self.drift.measure]}) is {self._evidence()}",
            *(f"These figures leave out the cost of {c.step}: {c}." for c in self.changes),
        ]
        if any(each.for_gpu for each in self.made):
            subject = f"A choice for {self.target}" if self.target else "FP16"
            notes.append(
                f"{subject} is meant for a GPU, whose speed was not measured, so it is compared "
                "only with choices of its own precision. `slimcast-device bench` times it there."
            )
        notes += [f"{each.name}: {caution}" for each in self.made for caution in each.cautions]
        return notes + [f"{name} was not made. {cause}" for name, cause in self.not_made.items()]

    def _evidence(self) -> str:
        if self.made[0].fidelity.agreement:
            return (
                f"measured {self.drift.evidence}. So is the agreement, which is the task's score "
                "with the original's answers as the truth. Brackets hold 95% intervals."
            )
        if self.drift.scenes and self.drift.scenes.widened and not self.drift.scenes.same:
            return f"{self.drift.evidence}. Give more scenes to see the task's own figure."
        return f"measured {self.drift.evidence}. Brackets hold 95% intervals."

    def _cells(self, choice: Choice) -> dict[str, str]:
        cells = {"choice": choice.name, "runs in": choice.precision}
        cells |= {"size": human_bytes(choice.bytes), "times smaller": f"{choice.ratio:.1f}"}
        for name, found in choice.fidelity.each_figure():
            if found.agreement:
                cells[name] = _percent(found.agreement)
        if labelled := choice.fidelity.labelled:
            change, name = labelled.change, choice.fidelity.drop()[0]
            between = f"({points(change.low)} to {points(change.high)})"
            cells[f"change in {name}"] = f"{points(change.value)} {between}"
        drift = choice.fidelity.drift
        between = f" ({drift.low:.4f} to {drift.high:.4f})"
        cells["drift"] = drift_text(drift.value) + ("" if choice.fidelity.agreement else between)
        return cells | {"on this CPU": f"{human_milliseconds(choice.milliseconds)} ms"}


def _percent(share: Estimate) -> str:
    return f"{100 * share.value:.1f} ({100 * share.low:.1f} to {100 * share.high:.1f})"
