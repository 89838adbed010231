from dataclasses import replace

import numpy as np
import pytest

from slimcast_server.fidelity import Fidelity, Gate
from slimcast_server.fidelity.figures.fidelity import BoxCounts, Score
from slimcast_server.fidelity.figures.intervals import Estimate
from slimcast_server.fidelity.tasks.classifier import Classifier, kl
from slimcast_server.samples import Origin


def classified(samples, right, lost, gained=0, other=0, labelled=True):
    """The original gets `right` samples right. Of its wrong answers, `other` change to others."""
    before = np.where(np.arange(samples) < right, 0, 1)
    after = before.copy()
    after[:lost], after[right : right + gained], after[samples - other :] = 1, 0, 2
    origins = [Origin(str(index)) for index in range(samples)]
    truth = {each.name: 0 for each in origins} if labelled else {}
    task = Classifier(kl("y", "logits"), kl("y", "logits"), "y", (), truth)
    compared = task.compare({"y": np.eye(3)[before]}, {"y": np.eye(3)[after]}, origins)
    return task.summarise(Fidelity("kl", samples, near(10), ()), compared)


def near(points):
    return Estimate(points / 100, points / 100 - 0.01, points / 100 + 0.01)


def detected(agreement, was=None, now=None):
    score = was and Score("mAP50-95", 128, near(was), near(now), near(now - was), ())
    found = Fidelity("detection", 128, near(50), (), near(agreement), score=score)
    return replace(found, boxes=BoxCounts(9, 1, 1))


def segmented(agreement):
    return Fidelity("segmentation", 128, near(90), (), near(agreement), same_pixels=near(93))


@pytest.mark.parametrize("labelled", [True, False])
@pytest.mark.parametrize(
    "counts, passed",
    [
        ((650, 528, 152, 16, 53), False),  # MobileNetV2, pruned from 81% to 60%
        ((64, 52, 15, 2, 5), False),  # the same, on the tenth of 640 photos that a run holds out
        ((10_000, 8517, 740, 250, 260), True),  # ResNet-20, 30 times smaller
        ((16, 13, 3, 0, 1), True),  # which chance can make look like this
    ],
)
def test_a_classifier_fails_only_if_it_is_surely_ruined(counts, passed, labelled):
    gate = Gate.of(classified(*counts, labelled=labelled))
    assert (gate.figure, gate.passed) == ("top-1" if labelled else "agreement", passed)


def test_other_answers_pass_if_the_labels_show_them_to_be_as_good():
    assert Gate.of(classified(1000, 600, 200, 200)).passed


@pytest.mark.parametrize(
    "fidelity, passed",
    [
        (detected(76.5, 33.8, 31.8), True),
        (detected(64.0, 40.0, 33.3), True),
        (detected(64.0), True),
        (detected(47.3, 33.5, 22.5), False),
        (detected(47.3), False),
        (detected(70.0, 12.0, 6.0), False),
        (segmented(52), True),
        (segmented(30), False),
        (Fidelity("relative", 16, near(8), ()), True),
        (Fidelity("relative", 16, near(40), ()), False),
        (Fidelity("kl", 16, near(np.inf), ()), False),
    ],
)
def test_each_task_has_its_limit(fidelity, passed):
    assert Gate.of(fidelity).passed == passed


def test_a_limit_that_is_given_replaces_the_default_and_is_exact():
    assert Gate.of(classified(650, 528, 152, 16, 53), 25).passed
    gate = Gate.of(classified(16, 13, 2), 12)
    assert not gate.passed and str(gate) == "top-1 fell by 12.5 points, and may fall by 12"


def test_labels_on_which_both_models_score_nothing_leave_it_to_the_agreement():
    assert not Gate.of(classified(200, 0, 0, other=150)).passed
    assert Gate.of(classified(200, 0, 0, other=5)).passed
