"""What three bases cost ResNet-20, from scratch and after conversion, and what they save.

    python benchmarks/bases_resnet20.py DATA -o FOLDER

DATA is a folder with train/ and test/. Run it again to resume.
"""

import logging
import math
import tempfile
from pathlib import Path

import click
import numpy as np

from slimcast_client import Device
from slimcast_client.system.terminal import echo_json, echo_table, json_option
from slimcast_server import packing, publishing, training
from slimcast_server.training import Bases, Images, Parts, Settings
from slimcast_server.training.run_folder import ONNX, WEIGHTS, read_card

NORMAL = Parts(None, Bases(3, "normal", seed=1), Bases(3, "normal", seed=2))
# Each halves the range of sizes in which the dense model's accuracy crosses the other's.
BISECTIONS = 4
RECOVERY_EPOCHS = 3


def trained(model: str | Path, data: Path, folder: Path, settings: Settings) -> dict:
    finished = read_card(folder).result if (folder / WEIGHTS).exists() else None
    result = finished or training.train(model, data, folder, settings)
    return {
        "run": folder.name,
        "epochs": result.epochs,
        "parameters": result.parameters,
        "top-1": round(100 * result.top1, 2),
    }


def on_a_device(run: Path, data: Path, test: Images, size: int | None = None) -> dict:
    """Pack with training images, publish, update a device, and score there on the test images."""
    with tempfile.TemporaryDirectory() as temporary:
        place = Path(temporary)
        packed = packing.pack(
            run / ONNX,
            place / "model.slim",
            data=data / "train",
            size=size,
            max_drift=math.inf if size else None,
        )
        publishing.keygen(place / "team")
        publishing.publish(packed.path, place / "store", "model", key=place / "team.key")
        device = Device(place / "device")
        device.update(place / "store", "model", trust=[place / "team.pub"])
        model = device.load("model")
        right = [model(x.numpy()).argmax(1) == y.numpy() for x, y in test.in_order(100)]
    return {
        "run": run.name,
        "goal": f"{size} bytes" if size else "default",
        "bytes": packed.bytes,
        "top-1": round(100 * float(np.concatenate(right).mean()), 2),
    }


def packages(runs: Path, data: Path) -> list[dict]:
    """Both models at the default drift, then the dense one at the other's accuracy."""
    how = read_card(runs / "dense").preprocessing
    splits = training.load_splits(data)
    test = Images(splits.test, how, splits.targets)
    with_bases, dense = (on_a_device(runs / name, data, test) for name in ("learned", "dense"))
    rows, too_small, enough = [with_bases, dense], with_bases["bytes"] // 2, dense["bytes"]
    for _ in range(BISECTIONS):
        size = (too_small + enough) // 2
        rows.append(on_a_device(runs / "dense", data, test, size))
        if rows[-1]["top-1"] >= with_bases["top-1"]:
            enough = size
        else:
            too_small = size
    return rows


@click.command(help=__doc__)
@click.argument("data", type=click.Path(exists=True, file_okay=False, path_type=Path))
@click.option("-o", "--output", required=True, type=click.Path(path_type=Path))
@click.option("--epochs", default=12, show_default=True)
@json_option
def main(data: Path, output: Path, epochs: int, as_json: bool) -> None:
    logging.basicConfig(level=logging.INFO, format="%(message)s")
    runs = [
        trained(model, data, output / name, Settings(bases=bases, epochs=length))
        for name, model, bases, length in (
            ("dense", "resnet20", None, epochs),
            ("learned", "resnet20", 3, epochs),
            ("recovered", output / "dense", 3, RECOVERY_EPOCHS),
            ("normal", "resnet20", NORMAL, epochs),
        )
    ]
    results = {"runs": runs, "packages": packages(output, data)}
    if as_json:
        echo_json(results)
        return
    for rows in results.values():
        echo_table([list(rows[0]), *(list(row.values()) for row in rows)])
        click.echo()


if __name__ == "__main__":
    main()
