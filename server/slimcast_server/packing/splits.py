"""Dividing the samples by use, so that the reported drift is from scenes that steered nothing."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from itertools import accumulate, chain, cycle, islice

from slimcast_codec.packages.description import Scenes
from slimcast_server.fidelity import Original, Recording
from slimcast_server.samples import Feeds

MIN_SAMPLES = 64  # 16 to search on and 16 to check on: fewer say little about a mean
MIN_BATCHES = 8  # the same, for a model with a large fixed batch
SENSITIVITY_SAMPLES = 16  # an error of a third in a sensitivity costs only 0.005 bit a weight
CHECKING_QUARTERS = (0, 2, 3)  # in turn: each but the search's
SETTLING_BATCHES = 64  # that show the task
SCENE_SAMPLES = 4  # of a scene in a quarter: more would let a long clip outweigh the others
SEARCHED_FRAMES = 256  # in which a detector looks for objects, if the scenes are few

Entries = Sequence[int]  # samples, by their places in the spool


@dataclass(frozen=True)
class Quarters:
    feeds: Feeds  # one quarter after another
    edges: tuple[int, ...]  # the batch at which each begins, and the last ends

    @staticmethod
    def of(feeds: Feeds, quarters: Sequence[Entries]) -> Quarters:
        """Batch each quarter's samples. One with too few for a batch repeats them."""
        size, batched = len(feeds.batches[0]), []
        for entries in quarters:
            stream = cycle(entries)
            batched.append([(*islice(stream, size),) for _ in range(len(entries) // size or 1)])
        edges = (0, *accumulate(map(len, batched)))
        return Quarters(replace(feeds, batches=(*chain(*batched),)), edges)

    def __getitem__(self, quarter: int) -> Feeds:
        return self.feeds[self.edges[quarter] : self.edges[quarter + 1]]


@dataclass(frozen=True)
class SampleRoles:
    quarters: Quarters
    calibration: Feeds  # fits the grids
    search: Recording  # chooses the step
    check: Recording  # gives the figures that are reported
    turn: int = 0  # how many checks have refused a package, and now steer

    @property
    def sensitivity(self) -> Recording:
        """These do not calibrate, for on such samples a layer's rounding looks too good."""
        return self.search[: -(-SENSITIVITY_SAMPLES // self.search.batch)]


def samples_needed(feeds: Feeds) -> int:
    return max(MIN_SAMPLES, MIN_BATCHES * len(feeds.batches[0]))


def divide(
    original: Original, scenes: Scenes, tested: Collection[str]
) -> tuple[Original, Quarters]:
    """Return the original with the samples that are worth using, and those in quarters."""
    if scenes.same:
        original = original.with_objects(samples_needed(original.feeds))
        return original, _in_order(original.feeds)
    feeds, most = original.feeds, max(SEARCHED_FRAMES // scenes.count, 4 * SCENE_SAMPLES)
    if len(kept := [*chain(*(entries[:most] for entries in _scenes(feeds)))]) < feeds.samples:
        original = replace(original, feeds=Quarters.of(feeds, [kept]).feeds)
    original = original.with_objects(SCENE_SAMPLES * max(scenes.count // 2, 4))
    return original, _by_scene(original.feeds, tested)


def _scenes(feeds: Feeds) -> list[list[int]]:
    scenes = defaultdict(list)
    for entry in chain(*feeds.batches):
        scenes[feeds.origins[entry].scene].append(entry)
    return list(scenes.values())


def _in_order(feeds: Feeds) -> Quarters:
    """Divide the samples as they come, whatever their scenes."""
    if len(feeds) < 4:
        return Quarters.of(feeds, [[*chain(*feeds.batches)]] * 4)
    quarter = len(feeds) // 4
    return Quarters(feeds, (0, quarter, 2 * quarter, 3 * quarter, len(feeds)))


def _by_scene(feeds: Feeds, tested: Collection[str] = ()) -> Quarters:
    """Give each scene to one quarter. If a run was `tested` on some samples, they are the first.

    Under four scenes must be shared, so their quarters hold nothing out.
    """
    if len(scenes := _scenes(feeds)) < 4:
        shared = [*chain(*(entries[: 4 * SCENE_SAMPLES] for entries in scenes))]
        return Quarters.of(feeds, [shared[start::4] or shared for start in range(4)])
    first, others = list[int](), []
    for entries in scenes:
        if feeds.origins[entries[0]].name in tested:
            first += entries[:SCENE_SAMPLES]
        else:
            others.append(entries[:SCENE_SAMPLES])
    if len(others) < 3:
        return _by_scene(feeds)
    if not first and len(scenes) == feeds.samples:
        return _in_order(feeds)
    dealt: list[list[int]] = [[] for _ in range(3 if first else 4)]
    for entries in others:
        min(dealt, key=len).extend(entries)
    return Quarters.of(feeds, [first, *dealt] if first else dealt)


def split(original: Original, quarters: Quarters, searching: bool) -> tuple[SampleRoles, Recording]:
    """Check on the first quarter, and steer by the second. Unless `searching`, more calibrate.

    Also return the outputs that may show the task. Samples that only calibrate need none.
    """
    feeds, (_, first, second, *_) = quarters.feeds, quarters.edges
    recorded = original.record(feeds[: max(second if searching else 0, first + SETTLING_BATCHES)])
    check, unchecked = recorded[:first], recorded[first:]
    roles = SampleRoles(quarters, feeds[second:], unchecked[: second - first], check)
    if not searching:
        roles = replace(roles, calibration=feeds[first + len(roles.sensitivity) :])
    return roles, unchecked


def split_again(original: Original, refused: SampleRoles) -> SampleRoles:
    """Check on the next quarter, and steer by all before it.

    The quarter that refused holds what the search had missed, so it comes first, and is kept out of
    the calibration, where its errors would look too small.
    """
    quarters, (old, new) = refused.quarters, CHECKING_QUARTERS[refused.turn : refused.turn + 2]
    rest = chain(*(quarters[each].batches for each in range(4) if each not in (old, new)))
    search, check = refused.check + refused.search, original.record(quarters[new])
    calibration = replace(quarters.feeds, batches=(*rest,))
    return SampleRoles(quarters, calibration, search, check, refused.turn + 1)
