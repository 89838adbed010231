import numpy as np
import pytest

from slimcast_codec.errors import SelfTestError
from slimcast_codec.packages import selftest
from slimcast_codec.packages.description import Probe, SelfTest, Sketch


def splitmix(stream, index):
    z = ((stream << 32) + index + 1) * 0x9E3779B97F4A7C15 % 2**64
    z = (z ^ z >> 30) * 0xBF58476D1CE4E5B9 % 2**64
    z = (z ^ z >> 27) * 0x94D049BB133111EB % 2**64
    return (z ^ z >> 31) >> 48


def recorded(output, ordered=True):
    values = tuple(selftest.summarise(output, 16, ordered))
    return SelfTest(0, (), (Sketch("y", ordered, values, 0.1),))


def test_inputs_follow_the_specification():
    assert splitmix(0, 0) == 0xE220  # SplitMix64's first output from seed 0 starts so
    (x,) = selftest.inputs(SelfTest(5, (Probe("x", "float32", (2, 40), -1, 3),), ())).values()
    for row, column in np.ndindex(2, 40):
        total = sum(
            splitmix(3 * 5 + octave + 1, row * -(-40 // side) + column // side)
            for octave, side in enumerate((1, 8, 32))
        )
        assert x[row, column] == np.float32(total / (3 * 65536) * 4 - 1)


def test_integers_stay_in_range_and_scalars_work():
    probes = (Probe("ids", "int64", (9, 30), 3, 5), Probe("flag", "bool", (), 1, 1))
    made = selftest.inputs(SelfTest(0, probes, ()))
    assert set(made["ids"].ravel()) == {3, 4, 5}
    assert made["flag"].shape == () and made["flag"]


def test_rounding_passes_and_one_wrong_value_fails():
    output = np.random.default_rng(0).normal(size=(1, 5000))
    selftest.check(recorded(output), {"y": output.astype(np.float16)})
    for wrong in (1.0, np.nan):
        changed = output.copy()
        changed[0, 1234] += wrong
        with pytest.raises(SelfTestError, match="output 'y' is off"):
            selftest.check(recorded(output), {"y": changed})
    with pytest.raises(SelfTestError, match="no output 'y'"):
        selftest.check(recorded(output), {})


def test_detections_may_come_in_another_order_and_number():
    found = np.linspace(0, 1, 200)
    selftest.check(recorded(found, ordered=False), {"y": found[:0:-1]})
    with pytest.raises(SelfTestError):
        selftest.check(recorded(found, ordered=False), {"y": found[:0]})
