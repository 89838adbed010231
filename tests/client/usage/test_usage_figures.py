"""The arithmetic of a device's figures, and what a reader refuses."""

import msgspec
import numpy as np
import pytest

from slimcast_client.usage import ClassCount, Latency, Period, Tally, UpdateCost, Usage


@pytest.mark.parametrize("median", [0.05, 1, 33, 2500])
def test_quantiles_are_within_a_few_percent(median):
    times = median * np.random.default_rng(0).lognormal(0, 0.2, 2000)
    latency = Latency.of(times)
    for share in (0.05, 0.5, 0.99):
        assert latency.quantile_ms(share) == pytest.approx(np.quantile(times, share), rel=0.03)
    assert latency.mean_ms == pytest.approx(times.mean(), rel=0.01)
    assert Latency().quantile_ms(0.5) is Latency().mean_ms is None


def test_subtracting_undoes_adding_and_never_goes_below_nothing():
    one = Tally(3, 1, 2, 1, 4, 2.0, Latency.of([1, 9]), (ClassCount(7, 4, 2.0),))
    two = Tally(2, 0, 2, 0, 6, 3.0, Latency.of([4, 80]), (ClassCount(1, 6, 3.0),))
    assert [each.index for each in (one + two).classes] == [1, 7]
    assert one + two - one == two
    assert one - (one + two) == Tally()


def test_periods_are_chosen_by_their_middles():
    usage = Usage(Tally(7), (Period(0, 10, Tally(1)), Period(10, 100, Tally(6))))
    assert [usage.between(*ages).calls for ages in [(59,), (60,), (60, 6)]] == [1, 7, 6]


@pytest.mark.parametrize(
    "tally",
    [
        "[-1]",
        "[9007199254740992]",
        "[1,2]",
        "[1,0,2]",
        "[1,0,1,0,1,1e308]",
        "[1,0,0,0,0,0,[999999,[1]]]",
        "[1,0,0,0,0,0,[3,[2,-1]]]",
        "[1,0,1,0,1,1,[],[[-1,1,1]]]",
    ],
)
def test_absurd_counts_are_refused(tally):
    for text in (f'{{"total":{tally}}}', f'{{"periods":[[0,1,{tally}]]}}'):
        with pytest.raises(msgspec.ValidationError):
            msgspec.json.decode(text, type=Usage)


def test_an_absurd_cost_is_refused():
    with pytest.raises(ValueError, match="out of range"):
        UpdateCost(1, 1, {"download": 1e300})
