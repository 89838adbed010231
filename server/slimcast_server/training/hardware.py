"""Where training runs: the device, its precision, and the other processes of `torchrun`."""

import gc
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import timedelta
from typing import Any, TypeVar, cast

import torch
from torch import Tensor, distributed

from slimcast_codec.errors import SlimcastError

T = TypeVar("T")

# The others wait while the leader downloads, validates or exports.
PATIENCE = timedelta(hours=2)


@dataclass(frozen=True)
class World:
    """This process among those that train together. Only the leader reads and writes the run."""

    device: torch.device
    rank: int = 0
    size: int = 1

    @property
    def leads(self) -> bool:
        return self.rank == 0

    def from_leader(self, work: Callable[[], T]) -> T:
        """Do `work` in the leader alone. Every process gets its result or its expected failure."""
        if self.size == 1:
            return work()
        outcome: list[Any] = [None]
        if self.leads:
            try:
                outcome = [work()]
            except (SlimcastError, OSError) as error:
                outcome = [error]
        distributed.broadcast_object_list(outcome)
        if isinstance(outcome[0], Exception):
            raise outcome[0]
        return cast(T, outcome[0])

    def leader_first(self, work: Callable[[], T]) -> T:
        """Do `work` everywhere, but in the leader first, so that a download happens once."""
        done: list[T] = []
        self.from_leader(lambda: done.append(work()))
        return done[0] if done else work()

    def sum(self, values: Tensor) -> Tensor:
        """Over all processes, in place."""
        if self.size > 1:
            distributed.all_reduce(values)
        return values


@contextmanager
def joined_world() -> Iterator[World]:
    """Use CUDA when present, and join the process group if `torchrun` started this process."""
    device = torch.device("cpu")
    if torch.cuda.is_available():
        device = torch.device("cuda", int(os.environ.get("LOCAL_RANK", 0)))
        torch.cuda.set_device(device)
    joins = int(os.environ.get("WORLD_SIZE", 1)) > 1 and not distributed.is_initialized()
    if joins:
        distributed.init_process_group("gloo" if device.type == "cpu" else "nccl", timeout=PATIENCE)
    try:
        if distributed.is_initialized():
            yield World(device, distributed.get_rank(), distributed.get_world_size())
        else:
            yield World(device)
        if joins:
            distributed.barrier()
    finally:
        if joins:
            # A gloo thread that still holds a tensor aborts the process as Python exits. The
            # barrier holds none, and with DDP's cycles collected, the group can join its threads.
            gc.collect()
            distributed.destroy_process_group()


def fastest_precision(device: torch.device) -> torch.dtype:
    """Sixteen bits pay only with units for them: a GPU's tensor cores, a CPU's AVX-512 BF16."""
    if device.type == "cuda":
        generation, _ = torch.cuda.get_device_capability(device)
        if generation >= 7:
            return torch.bfloat16 if generation >= 8 else torch.float16
    elif torch.cpu._is_avx512_bf16_supported():
        return torch.bfloat16
    return torch.float32
