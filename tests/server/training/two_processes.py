"""What each of two processes does. They fail unless, together, they train as one."""

import copy
import time

import pytest
import torch
from torch import distributed, nn
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

from slimcast_server.training import BasisConv2d, Recipe, TrainingError, fit

RECIPE = Recipe(epochs=3, mixed_precision=False)


def interrupt(epoch):
    if epoch == 2:
        raise InterruptedError


def model_and_data(samples):
    torch.manual_seed(0)
    data = TensorDataset(torch.randn(samples, 2, 3, 3), torch.randint(4, (samples,)))
    return nn.Sequential(BasisConv2d(2, 4, 3), nn.Flatten()), data


def interrupted_and_resumed(folder):
    alone, data = model_and_data(8)
    broken, together = copy.deepcopy(alone), copy.deepcopy(alone)
    with pytest.MonkeyPatch.context() as environment:
        environment.delenv("WORLD_SIZE")
        fit(alone, DataLoader(data, 8), RECIPE)

    distributed.init_process_group("gloo")
    with pytest.raises(TrainingError, match="DistributedSampler"):
        fit(together, DataLoader(data, 4), RECIPE)

    halves = DataLoader(data, 4, sampler=DistributedSampler(data))
    own_disk = folder / str(distributed.get_rank())
    with pytest.raises(InterruptedError):
        fit(broken, halves, RECIPE, folder=own_disk, after_epoch=interrupt)
    fit(together, halves, RECIPE, folder=own_disk)

    torch.testing.assert_close(together.state_dict(), alone.state_dict())
    assert own_disk.exists() == (distributed.get_rank() == 0)
    distributed.destroy_process_group()


def with_clocks_that_differ(seconds):
    model, data = model_and_data(100_000)
    distributed.init_process_group("gloo")

    def compare(_):
        both = [None, None]
        distributed.all_gather_object(both, model.state_dict())
        torch.testing.assert_close(*both, rtol=0, atol=0)

    halves = DataLoader(data, 4, sampler=DistributedSampler(data))
    deadline = time.monotonic() + seconds[distributed.get_rank()]
    recipe = Recipe(epochs=1, mixed_precision=False)
    fit(model, halves, recipe, deadline=deadline, after_epoch=compare)
    distributed.destroy_process_group()
