"""What a channel should offer and a device should serve, by the rules in the docs alone.

Nothing here comes from Slimcast. A release is a number.
"""

from __future__ import annotations

from dataclasses import dataclass, field, replace


@dataclass(frozen=True)
class Offer:
    """What a channel's record means for the one device."""

    channel: str
    sequence: int
    release: int
    stable: int
    withdrawn: frozenset
    secret: int | None


@dataclass
class Channel:
    line: list = field(default_factory=list)  # oldest first, and the last is the stable release
    candidate: int | None = None
    includes_the_device: bool = False
    withdrawn: set = field(default_factory=set)

    @property
    def offered(self):
        return self.line[-1:] + ([] if self.candidate is None else [self.candidate])

    def offer(self, release, percent):
        self.withdraw_the_candidate()
        self.withdrawn.discard(release)
        self.line = [each for each in self.line if each != release]
        if percent == 100:
            self.line.append(release)
        else:
            self.candidate, self.includes_the_device = release, percent > 50

    def withdraw_the_candidate(self):
        if self.candidate is not None:
            self.withdrawn.add(self.candidate)
        self.candidate, self.includes_the_device = None, False

    def roll_back(self, to=None):
        if to is None:
            to = self.line[-2 if self.candidate is None else -1]
        self.withdraw_the_candidate()
        while self.line[-1] != to:
            self.withdrawn.add(self.line.pop())


@dataclass(frozen=True)
class Device:
    passed: tuple = ()  # the last two releases that were kept, newest first
    trial: int | None = None  # serves, and has yet to pass its health check
    cut_short: int = 0
    reloaded: bool = True  # the on-switch command has succeeded since the last switch
    wanted: int | None = None
    held: int | None = None
    withdrawn: frozenset = frozenset()
    unhealthy: frozenset = frozenset()
    seen: frozenset = frozenset()  # of (channel, sequence)

    @property
    def serving(self):
        return self.trial if self.trial is not None else next(iter(self.passed), None)

    @property
    def fallbacks(self):
        return [r for r in self.passed if r != self.serving and r not in self.withdrawn]

    @property
    def way_back(self):
        return next((release for release in self.fallbacks if release != self.held), None)


class Run:
    """One command on a device. A kill may leave it in any of the states in `trail`.

    `world` says what works during the command: see `Circumstances` in the walk.
    """

    def __init__(self, device, world):
        self.trail, self.world, self.judged = [device], world, False

    @property
    def now(self):
        return self.trail[-1]

    def update(self, offer):
        """`offer` is None when the store cannot be reached."""
        if offer and not any(c == offer.channel and s > offer.sequence for c, s in self.now.seen):
            self._hear(offer)
            if self.now.serving not in self.now.withdrawn:
                self._settle()
            if self._takes(offer):
                self._install(offer.release)
        self._settle()
        return self

    def roll_back(self):
        now = self.now
        if now.way_back is not None:
            left = (now.serving,) if now.trial is None else ()
            self._switch(passed=(now.way_back, *left), held=now.serving)
            self._reload()
        return self

    def _hear(self, offer):
        now, release = self.now, offer.release
        self._step(
            seen=now.seen | {(offer.channel, offer.sequence)},
            withdrawn=now.withdrawn | offer.withdrawn,
        )
        now = self.now
        sent_back = now.serving == now.wanted and now.fallbacks[:1] == [release] != [now.held]
        withdrawn = now.withdrawn | ({now.serving} if sent_back else set())
        now = replace(now, wanted=release, withdrawn=withdrawn - {release, offer.stable})
        cornered = now.serving in now.withdrawn and now.way_back is None
        if now.held == release and (cornered or self.world.retry):
            now = replace(now, held=None)
        if self.world.retry:
            now = replace(now, unhealthy=now.unhealthy - {release})
        self.trail.append(now)

    def _takes(self, offer):
        now, world, release = self.now, self.world, offer.release
        return (
            release not in (now.serving, now.held, *now.unhealthy)
            and world.passes_self_test(release)
            and (world.in_window or now.serving in now.withdrawn)
            and (release in now.passed or offer.secret in (None, *world.secrets))
        )

    def _install(self, release):
        passed = self.now.passed
        if passed[:1] == (release,):  # it returns from a trial, and has nothing to prove
            self._switch()
        elif self.world.checks_health:
            self._switch(trial=release)
        else:
            self._switch(passed=(release, *passed[:1]), held=None)

    def _settle(self):
        now = self.now
        if now.serving in now.withdrawn and now.way_back is not None:
            self._go_back(keeping=now.passed if now.trial is None else self._older())
        if self.now.trial is not None and not self.judged:
            self._judge()
        self._reload()

    def _judge(self):
        now, self.judged = self.now, True
        if now.cut_short < 3:
            self._step(cut_short=now.cut_short + 1)
            self._reload()
            if not self.now.reloaded:
                if now.way_back is None:
                    return self._step(cut_short=0)
                if self.now.cut_short < 3:
                    return None
            elif self.world.is_healthy(now.trial):
                kept = (now.trial, *now.passed[:1])
                return self._step(passed=kept, trial=None, cut_short=0, held=None)
        if now.passed and now.way_back is None:
            return self._step(cut_short=0)
        others = [release for release in self._older() if release != now.trial]
        return self._go_back(keeping=others, unhealthy=now.unhealthy | {now.trial})

    def _older(self):
        """The kept releases from the way back on."""
        now = self.now
        return now.passed[now.passed.index(now.way_back) :] if now.passed else ()

    def _go_back(self, keeping, **changes):
        first = self.now.way_back
        self._switch(passed=tuple(sorted(keeping, key=lambda each: each != first)), **changes)

    def _switch(self, **changes):
        self.judged = False
        self._step(**{"trial": None, "cut_short": 0, "reloaded": False, **changes})

    def _reload(self):
        if self.world.reload_works:
            self._step(reloaded=True)

    def _step(self, **changes):
        self.trail.append(replace(self.now, **changes))
