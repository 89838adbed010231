"""What a served model's figures cost: in a call, on the disk, and to whoever reads the reports.

    python benchmarks/field_figures.py

Counted and uncounted calls take turns on one session. The runtime's own time varies by far more
than counting costs, so only the CPU time outside it is compared.
"""

import random
import sys
import time
from collections.abc import Callable
from copy import copy
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
from PIL import Image

from slimcast_client.agent import DeviceReport
from slimcast_client.serving.model import Model
from slimcast_client.usage import ClassCount, Figures, Latency, Period, Tally, Usage, history
from slimcast_client.usage.ledgers import UsageFolder, uptime
from slimcast_client.usage.meter import meter_for
from slimcast_codec.releases.documents import decode

sys.path.insert(0, str(Path(__file__).parent.parent))
from tests.support.releases import release_of

TURNS, CALLS_A_TURN = 300, 10


class TimedSession:
    def __init__(self, session: Any) -> None:
        self.session, self.close, self.seconds = session, session.close, 0.0

    def run(self, feed: Any) -> Any:
        began = time.thread_time()
        outputs = self.session.run(feed)
        self.seconds += time.thread_time() - began
        return outputs


def overhead(name: str, counted: Model, call: Callable[[Model], object]) -> None:
    counted = copy(counted)
    counted._session = session = TimedSession(counted._session)
    plain = copy(counted)
    plain._counter = None
    outside = {plain: 0.0, counted: 0.0}
    for _ in range(TURNS):
        for model in random.sample(list(outside), 2):
            began = time.thread_time() - session.seconds
            for _ in range(CALLS_A_TURN):
                call(model)
            outside[model] += time.thread_time() - session.seconds - began
    whole, added = outside[plain] + session.seconds / 2, outside[counted] - outside[plain]
    each = 1e6 / TURNS / CALLS_A_TURN
    print(f"{name}: {whole * each:.0f} us, and {added * each:.1f} more ({added / whole:.2%})")


def after_three_days() -> Usage:
    times = Latency.of(np.random.default_rng(0).lognormal(3, 0.2, 9000))
    classes = tuple(ClassCount(index, 27, 18.123) for index in range(1000))
    usage, tally = Usage(), Tally(9000, 0, 9000, 120, 27_000, 18_123.0, times)
    for _ in range(3 * 288):
        usage = history.extended(history.aged(usage, 300), Period(0, 300, tally))
    return history.extended(usage, Period(0, 1, tally + Tally(classes=classes)))


def main(folder: Path, width: int) -> None:
    usage_folder = UsageFolder(folder / "usage")
    release = release_of(folder / "release", width=width, classes=1000)
    meter = meter_for(usage_folder, "a", "")
    with Model(release, runtime="cpu", cache=folder, meter=meter) as model:
        image = Image.effect_noise((16, 16), 50).convert("RGB")
        array = model.prepare(image)
        overhead("model(array)", model, lambda each: each(array))
        overhead("classify", model, lambda each: each.classify(image))

    usage = after_three_days()
    for period in (*usage.periods, Period(0, 1, usage.total)):
        usage_folder.add("b", "", period, uptime())
    (ledger,), began = usage_folder.path.glob("b.*"), time.process_time()
    usage_folder.add("b", "", Period(0, 1, usage.total), uptime())
    took = 1000 * (time.process_time() - began)
    print(f"a write with 1,000 classes: {ledger.stat().st_size} bytes, {took:.1f} ms")

    figures = Figures("0" * 64, "1.4.2", "cpu", parts={"": usage})
    report = DeviceReport(client="1", standing="current", figures=figures, previous_figures=figures)
    text, began = report.encoded(), time.process_time()
    reports = [decode(text, DeviceReport, "The report") for _ in range(10_000)]
    print(f"{len(reports)} reports of {len(text)} bytes: {time.process_time() - began:.2f} s")


if __name__ == "__main__":
    with TemporaryDirectory() as temporary:
        main(Path(temporary), int(sys.argv[1]) if sys.argv[1:] else 660)
