"""The stages of a pipeline, each on a thread of its own."""

from __future__ import annotations

import atexit
import threading
from collections import deque
from contextlib import closing
from typing import Any, Callable, Deque, Generator, Iterator, Optional, TypeVar

T = TypeVar("T")


class Stages:
    """Runs generators ahead of their readers, until its block ends."""

    def __init__(self) -> None:
        self.stopped = threading.Event()
        self._stages: list[_Stage[Any]] = []

    def add(
        self,
        items: Generator[T, None, None],
        *,
        room: int = 2,
        supersedes: Callable[[T], bool] = lambda _: False,
        patience: Optional[float] = None,
    ) -> Iterator[T]:
        """Start a thread on `items`, and return them, to be followed by any error of theirs.

        The thread pauses while `room` items wait, but an item that `supersedes` drops all that
        wait. The block's end waits for the thread, for at most `patience` seconds if that is given.
        """
        self._stages.append(stage := _Stage(items, room, supersedes, patience))
        return stage

    def __enter__(self) -> Stages:
        atexit.register(self.__exit__)  # a thread that is inside a runtime would abort the exit
        return self

    def __exit__(self, *_: object) -> None:
        atexit.unregister(self.__exit__)
        self.stopped.set()
        for stage in self._stages:
            stage.stop()
        for stage in self._stages:
            stage.join()


class _Stage(Iterator[T]):
    def __init__(
        self,
        items: Generator[T, None, None],
        room: int,
        supersedes: Callable[[T], bool],
        patience: Optional[float],
    ) -> None:
        self._room, self._supersedes, self._patience = room, supersedes, patience
        self._waiting: Deque[T] = deque()
        self._changed, self._ended = threading.Condition(), False
        self._error: Optional[BaseException] = None
        self._thread = threading.Thread(
            target=self._fill, args=(items,), name="slimcast-stream", daemon=True
        )
        self._thread.start()

    def __next__(self) -> T:
        with self._changed:
            self._changed.wait_for(lambda: self._waiting or self._ended)
            if not self._waiting:
                raise self._error or StopIteration
            self._changed.notify_all()
            return self._waiting.popleft()

    def stop(self) -> None:
        with self._changed:
            self._waiting.clear()
            self._end()

    def join(self) -> None:
        if self._thread is not threading.current_thread():  # the collector runs on any thread
            self._thread.join(self._patience)

    def _fill(self, items: Generator[T, None, None]) -> None:
        try:
            with closing(items):
                for item in items:
                    with self._changed:
                        if self._supersedes(item):
                            self._waiting.clear()
                        self._changed.wait_for(lambda: len(self._waiting) < self._room)
                        if self._ended:
                            return
                        self._waiting.append(item)
                        self._changed.notify_all()
        except BaseException as error:
            self._error = error
        finally:
            self._end()

    def _end(self) -> None:
        with self._changed:
            self._ended = True
            self._changed.notify_all()
