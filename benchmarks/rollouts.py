"""How often `rollout --watch` errs, on simulated fleets whose reports go to its real verdicts.

    python -m benchmarks.rollouts [--seed 2000000] [--scale 1]

The limits were chosen on seeds under 2,000,000. It exits with 1 if a target is missed.
"""

import statistics
import sys
from collections import Counter

import click
import numpy as np

from slimcast_client.system.terminal import echo_table
from tests.support.drills.simulated_fleet import Change, simulate

# Devices, canaries, and trials of a good release. A bad one gets a quarter as many.
FLEETS = ((20, 0, 240), (50, 0, 100), (50, 5, 60), (200, 0, 32), (2000, 0, 4))
RELEASES = {
    "good": lambda rng: Change(answers=rng.uniform(0.7, 1.3), time=rng.uniform(0.8, 1.2)),
    "blind": lambda rng: Change(answers=0),
    "twice as slow": lambda rng: Change(time=2),
    "a fiftieth of the answers": lambda rng: Change(answers=0.02),
    "a tenth of the answers": lambda rng: Change(answers=0.1),
    "1 call in 10 fails": lambda rng: Change(errors=0.1),
}
MUST_CATCH = ("blind", "twice as slow")
HEADING = ("release", "devices", "trials", "withdrawn", "at first step", "complete", "waiting")


@click.command(help=__doc__)
@click.option("--seed", default=2_000_000)
@click.option("--scale", default=1.0, help="A factor on the number of trials.")
@click.option("--release", "kinds", multiple=True, type=click.Choice(list(RELEASES)))
@click.option("--most-devices", default=2000)
def main(seed, scale, kinds, most_devices):
    rows, missed = [(*HEADING, "had it", "hours: median", "90th percentile")], False
    for kind in kinds or RELEASES:
        everything = []
        for size, canaries, trials in (each for each in FLEETS if each[0] <= most_devices):
            endings = []
            for _ in range(max(1, round(scale * trials / (1 if kind == "good" else 4)))):
                seed += 1
                change = RELEASES[kind](np.random.default_rng([seed, 1]))
                endings.append(ending := simulate(seed, size, change, canaries=canaries))
                if not (ending.outcome == "complete" if kind == "good" else caught(ending)):
                    click.echo(f"{kind}, {size} devices, seed {seed}: {ending}", err=True)
            rows.append(row(kind, f"{size}, {canaries} canaries" if canaries else size, endings))
            everything += endings
        rows.append(row(kind, "all", everything))
        if kind == "good":
            missed |= np.mean([each.outcome == "withdrawn" for each in everything]) > 0.01
        elif kind in MUST_CATCH:
            missed |= np.mean([caught(each) for each in everything]) < 0.95
    echo_table(rows)
    sys.exit(bool(missed))


def caught(ending):
    """Whether it was withdrawn before it had passed any step, which may have grown meanwhile."""
    return ending.outcome == "withdrawn" and not ending.passed


def row(kind, fleet, endings):
    outcomes = Counter(each.outcome for each in endings)
    counts = outcomes["withdrawn"], sum(map(caught, endings)), outcomes["complete"]
    hours = np.quantile([each.hours for each in endings], (0.5, 0.9))
    had = statistics.median(each.devices for each in endings)
    times = (f"{each:.1f}" for each in hours)
    return kind, fleet, len(endings), *counts, outcomes["waiting"], f"{had:g}", *times


if __name__ == "__main__":
    main()
