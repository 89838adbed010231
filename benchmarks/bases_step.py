"""The time of a training step with three bases, over that of a dense step.

    python benchmarks/bases_step.py [MODEL]...

The steps alternate, and the median of each pair's ratio is reported. On a CPU the clock is the
process's CPU time, so other work on the machine counts for little.
"""

import statistics
import time

import click
import torch

from slimcast_client.system.terminal import echo_json, echo_table, json_option
from slimcast_server import training
from slimcast_server.training.hardware import World, joined_world
from slimcast_server.training.loop.losses import classification
from slimcast_server.training.loop.step import Step

WARM_UP_PAIRS = 2


def seconds(step: Step, batch: tuple) -> float:
    on_gpu = step.world.device.type == "cuda"
    clock = time.perf_counter if on_gpu else time.process_time
    started = clock()
    step(batch, 0.01).item()  # reading the loss waits for a GPU
    return clock() - started


def measure(name: str, batch_size: int, pairs: int, world: World) -> dict:
    models = training.BUILT_IN[name](10), training.BUILT_IN[name](10)
    training.convert(models[1], 3, trained=False)
    batch = torch.randn(batch_size, 3, 32, 32), torch.randint(10, (batch_size,))
    steps = [Step(model, classification, training.Recipe(), world, batch) for model in models]
    times = [[seconds(step, batch) for step in steps] for _ in range(WARM_UP_PAIRS + pairs)]
    times = times[WARM_UP_PAIRS:]
    return {
        "model": name,
        "dense ms": round(1000 * statistics.median(dense for dense, _ in times)),
        "bases ms": round(1000 * statistics.median(bases for _, bases in times)),
        "ratio": round(statistics.median(bases / dense for dense, bases in times), 3),
    }


@click.command(help=__doc__)
@click.argument("models", nargs=-1, type=click.Choice(list(training.BUILT_IN)))
@click.option("--batch-size", default=128, show_default=True)
@click.option("--pairs", default=15, show_default=True)
@json_option
def main(models: tuple[str, ...], batch_size: int, pairs: int, as_json: bool) -> None:
    with joined_world() as world:
        rows = [measure(name, batch_size, pairs, world) for name in models or ("resnet20", "vgg16")]
    if as_json:
        echo_json(rows)
    else:
        echo_table([list(rows[0]), *(list(row.values()) for row in rows)])


if __name__ == "__main__":
    main()
