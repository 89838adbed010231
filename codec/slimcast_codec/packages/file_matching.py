"""Finding what a new file has in common with an old one, with neither of them in memory.

An anchor is a place that the hash of its next few bytes picks out, so it moves with its content.
Two anchors with one hash align the files, and the bytes that then agree are copies.
"""

from __future__ import annotations

import os
from typing import BinaryIO, Iterator

import numpy as np
from numpy.typing import NDArray

SHORTEST_COPY = 8  # a shorter one costs about as much as its bytes
_ANCHOR_BYTES = 32
_ANCHORS = 1 << 22  # of both files, at 8 bytes each. The largest files get one in 128 bytes
_LEAST_SPACING = 16
_CHUNK_BYTES = 1 << 15  # the passes over its hashes stay in the processor's cache
_REACH_BACK = (1 << 8, 1 << 16)  # from an anchor; the second is read only if all the first agree
_PLACE_BITS = np.uint64(30)  # an entry holds the top of an anchor's hash above its place
_PLACE_MASK = np.uint64(2**30 - 1)
_ODD = np.uint64(0x9E3779B97F4A7C15)  # 2**64 over the golden ratio, which mixes well


class Joined:
    """The old file and then the new one, read as one."""

    def __init__(self, old: BinaryIO, new: BinaryIO) -> None:
        self._old, self._new = old.fileno(), new.fileno()
        self.old_size = os.fstat(self._old).st_size

    def read(self, start: int, size: int) -> bytes:
        """Return fewer bytes only where the new file ends."""
        if start >= self.old_size:
            return os.pread(self._new, size, start - self.old_size)
        data = os.pread(self._old, size, start)
        return data if len(data) == size else data + os.pread(self._new, size - len(data), 0)


class Matcher:
    """An index of both files' anchors. Its size is bounded, so larger files have sparser ones."""

    def __init__(self, files: Joined, size: int) -> None:
        self._files, self._spacing = files, max(size // _ANCHORS, _LEAST_SPACING)
        self._back = files.old_size  # from a new byte to its source, as they were last aligned
        self._most = 2 * _CHUNK_BYTES // self._spacing  # in a chunk, whatever it holds
        entries, count = np.empty(self._most * (size // _CHUNK_BYTES + 1), np.uint64), 0
        for found in self._anchors(0, size):
            entries[count : count + len(found)] = found
            count += len(found)
        self._entries = entries[:count]
        self._entries.sort()

    def copies(self, start: int, data: bytes) -> NDArray[np.int64]:
        """Match `data`, which lies at `start` of the joined files, with what lies before it.

        Return (copy, 3): its start in `data`, its length, and how far back its source is.
        """
        starts, backs = zip(*self._alignments(start, data))
        self._back = backs[-1]
        agrees = np.zeros(len(data), bool)
        for first, stop, back in zip(starts, (*starts[1:], len(data)), backs):
            old = self._files.read(start + first - back, max(min(stop, back) - first, 0))
            new = np.frombuffer(data, np.uint8, len(old), first)
            agrees[first : first + len(old)] = new == np.frombuffer(old, np.uint8)
        continues = np.r_[False, agrees[:-1] & agrees[1:], False]
        continues[list(starts)] = False
        firsts = np.flatnonzero(agrees & ~continues[:-1])
        lengths = np.flatnonzero(agrees & ~continues[1:]) + 1 - firsts
        firsts, lengths = firsts[lengths >= SHORTEST_COPY], lengths[lengths >= SHORTEST_COPY]
        alignments = np.searchsorted(starts, firsts, "right") - 1
        return np.stack([firsts, lengths, np.array(backs)[alignments]], axis=1)

    def _alignments(self, start: int, data: bytes) -> list[tuple[int, int]]:
        """Return where in `data` each alignment takes over, and how far back it looks."""
        read, found = self._files.read, [(0, self._back)]
        for at, source in self._candidates(start, len(data)):
            back, last = start + at - source, found[-1][1]
            anchor = data[at : at + _ANCHOR_BYTES]
            if back == last or (last > at and read(start + at - last, len(anchor)) == anchor):
                continue
            if read(source, len(anchor)) != anchor:
                continue
            for reach in _REACH_BACK:
                size = min(reach, at, source)
                same = _common_end(data[at - size : at], read(source - size, size))
                if same < reach:
                    break
            while found and found[-1][0] >= at - same:
                found.pop()
            if not found or found[-1][1] != back:
                found.append((at - same, back))
        return found

    def _candidates(self, start: int, size: int) -> Iterator[tuple[int, int]]:
        """Yield each anchor's offset from `start`, with its hash's first place before `start`."""
        for found in self._anchors(start, start + size):
            first = self._entries[np.searchsorted(self._entries[:-1], found & ~_PLACE_MASK)]
            places, sources = (np.stack([found, first]) & _PLACE_MASK).astype(np.int64)
            earlier = sources < start
            yield from zip((places[earlier] - start).tolist(), sources[earlier].tolist())

    def _anchors(self, start: int, stop: int) -> Iterator[NDArray[np.uint64]]:
        """Yield the entries of each chunk in the order of their places, one for each hash."""
        for at in range(start, stop, _CHUNK_BYTES):
            chunk = self._files.read(at, min(_CHUNK_BYTES + _ANCHOR_BYTES - 1, stop - at))
            if len(chunk) < _ANCHOR_BYTES:
                return
            hashes = np.ndarray(len(chunk) - 7, "<u8", chunk, strides=(1,)) * _ODD
            for width in (8, 16):  # each pass doubles the bytes that a hash covers
                mixed = (hashes ^ hashes >> np.uint64(32)) * _ODD
                hashes = mixed[:-width] + hashes[width:]
            places = np.flatnonzero(hashes > np.uint64(2**64 - 2**64 // self._spacing))
            # The test above has fixed the top bits, so they are mixed again.
            tops = hashes[places] * _ODD >> _PLACE_BITS
            kept = np.sort(np.unique(tops, return_index=True)[1])[: self._most]
            yield tops[kept] << _PLACE_BITS | (places[kept] + at).astype(np.uint64)


def _common_end(first: bytes, second: bytes) -> int:
    """How many bytes at the ends of these two, which are of one length, are the same."""
    difference = int.from_bytes(first, "little") ^ int.from_bytes(second, "little")
    return len(first) - (difference.bit_length() + 7) // 8
