import copy
import json
import shutil
from unittest.mock import Mock

import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from slimcast_server.training import (
    PAPER,
    Distillation,
    Recipe,
    RunError,
    TrainingError,
    convert,
    fit,
    output_error,
    supervised,
)
from slimcast_server.training.hardware import fastest_precision
from tests.support.golden import GOLDEN

SQUARED_ERROR = supervised(nn.MSELoss())
BRIEF = Recipe(epochs=4, learning_rate=0.05)


class Detector(nn.Module):
    """Like torchvision's: it takes lists and dicts, and in training returns its losses."""

    def __init__(self):
        super().__init__()
        self.boxes = nn.Sequential(nn.Conv2d(1, 4, 3), nn.ReLU(), nn.Conv2d(4, 4, 3))

    def forward(self, images, targets):
        boxes = self.boxes(torch.stack(images)).mean((2, 3))
        return {"boxes": (boxes - torch.stack([t["box"] for t in targets])).square().mean()}


class Interrupted(Exception):
    pass


@pytest.fixture
def lines():
    x = torch.randn(32, 2)
    return DataLoader(TensorDataset(x, x @ torch.tensor([[1.0], [-2.0]])), 8, shuffle=True)


def test_a_detector_trains_with_its_own_batches_and_loss():
    pairs = [(torch.randn(1, 6, 6), {"box": torch.ones(4)}) for _ in range(16)]
    loader = DataLoader(pairs, 4, collate_fn=lambda pairs: tuple(zip(*pairs, strict=True)))
    convert(model := Detector(), 3, trained=False)
    history = fit(model, loader, BRIEF, loss=lambda model, batch: model(*batch)["boxes"])

    assert history.epochs[-1].loss < history.epochs[0].loss / 5


def test_the_model_ends_with_its_best_epochs_weights_and_the_log_has_every_epoch(lines, tmp_path):
    model, scores, seen = nn.Linear(2, 1), [0.1, 0.9, 0.9, 0.5], []

    def score(model):
        assert not model.training
        seen.append(model.weight.clone())
        return scores[len(seen) - 1]

    history = fit(model, lines, BRIEF, loss=SQUARED_ERROR, score=score, folder=tmp_path)

    assert history.best_epoch == 3
    assert torch.equal(model.weight, seen[2])
    log = (tmp_path / "metrics.jsonl").read_text().splitlines()
    assert [json.loads(line)["score"] for line in log] == scores


def test_a_change_made_after_each_epoch_is_kept(lines):
    model = nn.Linear(2, 1)
    fit(model, lines, BRIEF, loss=SQUARED_ERROR, after_epoch=lambda n: model.bias.data.fill_(n))

    assert model.bias.item() == 4


@pytest.mark.parametrize("optimiser", ["sgd", "nesterov", "adamw"])
def test_a_resumed_fit_equals_an_unbroken_one(lines, tmp_path, optimiser):
    def interrupt(epoch):
        if epoch == 3:
            raise Interrupted

    recipe = Recipe(4, optimiser, learning_rate=0.01)
    unbroken = nn.Sequential(nn.Dropout(0.2), nn.Linear(2, 1))
    broken, resumed = copy.deepcopy(unbroken), copy.deepcopy(unbroken)
    fit(unbroken, lines, recipe, loss=SQUARED_ERROR)
    with pytest.raises(Interrupted):
        fit(broken, lines, recipe, loss=SQUARED_ERROR, folder=tmp_path, after_epoch=interrupt)
    fit(resumed, lines, recipe, loss=SQUARED_ERROR, folder=tmp_path)

    assert torch.equal(resumed[1].weight, unbroken[1].weight)


def ones():
    model = nn.Linear(2, 1)
    model.load_state_dict({"weight": torch.ones(1, 2), "bias": torch.ones(1)})
    return model


def test_a_folder_never_hands_one_model_anothers_weights(lines, tmp_path):
    fit(ones(), lines, BRIEF, loss=SQUARED_ERROR, folder=tmp_path)
    with pytest.raises(RunError, match="other weights"):
        fit(nn.Linear(2, 1), lines, BRIEF, loss=SQUARED_ERROR, folder=tmp_path)


@pytest.mark.parametrize("axis", [1, 2])
def test_lost_scores_count_for_more_than_nudged_boxes(axis):
    def outputs(boxes, scores):
        return {"found": (torch.cat([boxes, scores], 1).movedim(1, axis),)}

    boxes, scores = 600 * torch.rand(2, 4, 50), torch.rand(2, 3, 50)
    lost = output_error(outputs(boxes, 0 * scores), outputs(boxes, scores))
    assert lost > 100 * output_error(outputs(1.01 * boxes, scores), outputs(boxes, scores)) > 0


def test_the_golden_checkpoint_resumes(lines, tmp_path):
    shutil.copy(GOLDEN / "checkpoint.safetensors", tmp_path)
    trained = []
    history = fit(
        ones(),
        lines,
        BRIEF,
        loss=SQUARED_ERROR,
        folder=tmp_path,
        after_epoch=trained.append,
    )

    assert trained == [4]
    assert history.epochs[3].loss < history.epochs[0].loss / 5


def test_anothers_or_a_damaged_checkpoint_is_refused(lines, tmp_path):
    fit(nn.Linear(2, 1), lines, BRIEF, loss=SQUARED_ERROR, folder=tmp_path)
    with pytest.raises(RunError, match="another model, recipe or loader"):
        fit(nn.Linear(2, 1), lines, Recipe(epochs=5), loss=SQUARED_ERROR, folder=tmp_path)

    checkpoint = tmp_path / "checkpoint.safetensors"
    checkpoint.write_bytes(checkpoint.read_bytes()[:-4])
    with pytest.raises(RunError, match="cannot be resumed"):
        fit(nn.Linear(2, 1), lines, BRIEF, loss=SQUARED_ERROR, folder=tmp_path)


def test_divergence_stops_the_run(lines):
    with pytest.raises(TrainingError, match="lower learning rate"):
        fit(nn.Linear(2, 1), lines, Recipe(learning_rate=1e9), loss=SQUARED_ERROR)


@pytest.mark.parametrize("mixed", [True, False])
def test_steps_run_channels_last_at_the_chosen_precision(mixed):
    outputs = []

    def loss(model, batch):
        outputs.append(model(batch))
        return outputs[-1].float().mean()

    model = nn.Sequential(nn.Conv2d(3, 4, 3), nn.Conv2d(4, 4, 3))
    convert(model)
    fit(model, DataLoader(torch.randn(2, 3, 8, 8), 2), Recipe(1, mixed_precision=mixed), loss=loss)

    assert outputs[-1].dtype == (fastest_precision(outputs[-1].device) if mixed else torch.float32)
    assert outputs[-1].is_contiguous(memory_format=torch.channels_last)
    assert model[1].coefficients.dtype == torch.float32


def test_a_model_that_calls_view_trains_and_counts_each_batch_once():
    class Viewing(nn.Sequential):
        def forward(self, images):
            return super().forward(images).view(len(images), -1)

    model = Viewing(nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4))
    data = TensorDataset(torch.randn(8, 3, 4, 4), torch.randint(16, (8,)))
    history = fit(model, DataLoader(data, 4), BRIEF)

    assert history.epochs[-1].loss < history.epochs[0].loss
    assert model[1].num_batches_tracked == 8


def test_the_schedules():
    papers = [PAPER.rate(epoch, 350) for epoch in (0, 149, 150, 249, 250, 349)]
    ours = [Recipe().rate(step, 1000) for step in (0, 100, 200, 600, 999)]

    assert papers == pytest.approx([0.1, 0.1, 0.01, 0.01, 0.001, 0.001])
    assert ours == pytest.approx([0, 0.1, 0.2, 0.1, 0], abs=0.001)


def test_distillation_without_labels_brings_a_dense_map_back_and_leaves_the_teacher_alone():
    original = nn.Sequential(
        nn.Conv2d(1, 8, 3), nn.BatchNorm2d(8), nn.ReLU(True), nn.Conv2d(8, 8, 3), nn.Conv2d(8, 2, 3)
    ).eval()
    model, untouched = copy.deepcopy(original), copy.deepcopy(original.state_dict())
    images, unseen = torch.randn(64, 1, 10, 10), torch.randn(16, 1, 10, 10)
    convert(model, 5)
    before = output_error(model(unseen), original(unseen))
    loss = Distillation(original, output_error)
    fit(model, DataLoader(images, 16), Recipe(20, "adamw", learning_rate=0.02), loss=loss)

    assert output_error(model.cpu()(unseen), original.cpu()(unseen)) < before / 2
    torch.testing.assert_close(original.state_dict(), untouched, rtol=0, atol=0)


def test_a_model_that_is_wholly_frozen_is_thawed():
    model, batches = (
        nn.Linear(2, 2).requires_grad_(False),
        [(torch.ones(2, 2), torch.tensor([0, 0]))],
    )
    before = model.weight.clone()
    fit(model, DataLoader(batches, None), Recipe(epochs=1))
    assert not torch.equal(model.weight, before)


def test_a_deadline_ends_each_epoch_with_the_rate_run_down(monkeypatch):
    clock, rates = iter(range(10**6)), []
    monkeypatch.setattr(
        "slimcast_server.training.loop.fitting.time", Mock(monotonic=clock.__next__)
    )
    usual = Recipe.rate
    monkeypatch.setattr(Recipe, "rate", lambda *args: rates.append(usual(*args)) or rates[-1])
    batches = [(torch.ones(2, 2), torch.tensor([0, 1]))] * 1000
    history = fit(nn.Linear(2, 2), DataLoader(batches, None), Recipe(epochs=2), deadline=60)
    assert len(history.epochs) == 2 and 50 < len(rates) < 60 and next(clock) < 64
    assert rates[-2] < 0.1 * max(rates)
