import io
import logging
from types import SimpleNamespace

import pytest

from slimcast_server.cli.progress import progress_bar
from slimcast_server.progress import Progress


@pytest.fixture
def clock(monkeypatch):
    clock = SimpleNamespace(now=0.0)
    for module in ("progress", "cli.progress"):
        monkeypatch.setattr(f"slimcast_server.{module}.monotonic", lambda: clock.now)
    return clock


@pytest.fixture
def ends(clock):
    """Every time at which `ends.progress` has said that the work would end."""
    said = []

    def show(status):
        if status.seconds_left is not None:
            said.append(clock.now + status.seconds_left)

    return SimpleNamespace(said=said, progress=Progress(show))


def work(progress, clock, stage, seconds):
    for _ in progress(range(10), stage):
        clock.now += seconds / 10


def test_the_time_left_is_that_of_the_whole_work(ends, clock):
    ends.progress.plan(("Reading", 1), ("Rounding", 2), ("Rounding", 2), ("Checking", 5))
    for stage, seconds in [("Reading", 10), ("Rounding", 20), ("Rounding", 20), ("Checking", 50)]:
        work(ends.progress, clock, stage, seconds)
    assert ends.said == pytest.approx([100] * 43)


def test_a_stage_may_be_left_out_or_run_again(ends, clock):
    ends.progress.plan(("Reading", 1), ("Weighing", 9), ("Rounding", 1), ("Checking", 1))
    work(ends.progress, clock, "Reading", 10)
    for end in (30, 40):
        ends.said.clear()
        work(ends.progress, clock, "Rounding", 10)
        assert ends.said == pytest.approx([end] * 11)


def test_a_long_stage_goes_by_its_own_pace(ends, clock):
    ends.progress.plan(("Reading", 1), ("Training", 1))
    work(ends.progress, clock, "Reading", 10)
    ends.said.clear()
    work(ends.progress, clock, "Training", 1000)
    assert ends.said[1:] == pytest.approx([1010] * 10)


def test_resumed_training_counts_only_the_steps_that_it_takes(ends, clock):
    for step in range(80, 101):
        ends.progress.at("Training", step / 100)
        clock.now += 5
    assert ends.said == pytest.approx([100] * 20)


def test_work_ends_by_its_deadline(ends, clock):
    ends.progress.plan(("Training", 1), ("Checking", 50), deadline=60)
    work(ends.progress, clock, "Training", 50)
    assert set(ends.said) == {60}


def test_nested_work_is_one_stage(clock):
    seen = []
    (progress := Progress(seen.append)).plan(("Packing", 1), ("Training", 3))
    (part := progress.part("Packing")).plan(("Calibrating", 3), ("Rounding", 1))
    work(part, clock, "Calibrating", 30)
    assert {each.stage for each in seen} == {"Packing"}
    assert (seen[-1].share, seen[-1].seconds_left) == pytest.approx((30 / 160, 130))


def test_a_log_gets_a_few_lines(clock, capsys):
    with progress_bar() as progress:
        progress.plan(("Reading", 1), *[("Rounding", 1)] * 4)
        for stage in ("Reading", *["Rounding"] * 4):
            work(progress, clock, stage, 20)
    assert capsys.readouterr().err.splitlines() == [
        "Reading...",
        "Rounding... about 01:20 left",
        "50% done, about 00:50 left",
        "80% done, about 00:20 left",
    ]


def test_a_terminal_gets_one_bar_that_makes_way_for_messages(clock, monkeypatch):
    class Terminal(io.StringIO):
        def isatty(self):
            return True

    monkeypatch.setattr("sys.stderr", terminal := Terminal())
    monkeypatch.setattr(logging.getLogger("slimcast_server"), "handlers", [logging.StreamHandler()])
    with progress_bar() as progress:
        progress.plan(("Reading", 1), ("Rounding", 1))
        work(progress, clock, "Reading", 20)
        logging.getLogger("slimcast_server.packing").warning("A message.")
        work(progress, clock, "Rounding", 20)
    above, last = terminal.getvalue().split("\n")
    assert above.endswith(" \rA message.") and "Rounding" in last
