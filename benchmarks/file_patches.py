"""Patches of a bundle's plain files, beside those of `zstd --patch-from --long`.

    python -m benchmarks.file_patches MEGABYTES [CASE...]

It needs the `zstd` command. The files are synthetic.
"""

import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

from slimcast_codec.files import file_sha256
from slimcast_codec.packages.file_patch import expand_file, make_delta
from slimcast_codec.releases.records import Blob

rng = np.random.default_rng(0)


def table(size):
    rows = rng.integers(0, 10**6, (size // 56, 2)).tolist()
    return [b'{"id": %d, "name": "item %d", "price": %d}\n' % (n, *r) for n, r in enumerate(rows)]


def one_byte(size):
    old = rng.bytes(size)
    return old, old[:5000] + b"!" + old[5001:]


def insertions(size):
    old, step = rng.bytes(size), size // 1000
    return old, b"".join(old[at : at + step] + rng.bytes(20) for at in range(0, size, step))


def moved(size, step):
    old = rng.bytes(size)
    return old, b"".join(old[at : at + step] for at in rng.permutation(range(0, size, step)))


def repeated(size):
    old, added = rng.bytes(size // 2), rng.bytes(size // 4)
    return old, added + old + added


def scattered(size):
    new = np.frombuffer(old := rng.bytes(size), np.uint8).copy()
    new[rng.integers(0, size, size // 200)] += 1
    return old, new.tobytes()


def edited_rows(size, share):
    rows = table(size)
    edits = zip(rows, rng.random(len(rows)) < share, strict=True)
    return b"".join(rows), b"".join(row[:-5] + b"9}\n" if edit else row for row, edit in edits)


CASES = {
    "one byte": one_byte,
    "1,000 insertions": insertions,
    "blocks of 100 kB shuffled": lambda size: moved(size, 100_000),
    "records of 512 bytes shuffled": lambda size: moved(size, 512),
    "a new block, added twice": repeated,
    "a byte in 200 changed": scattered,
    "JSON, 1% of rows edited": lambda size: edited_rows(size, 0.01),
    "JSON, every row edited": lambda size: edited_rows(size, 1),
}


def main(megabytes, *names):
    print("| change | Slimcast, bytes | zstd, bytes | to make, CPU s | to apply, CPU s |")
    with tempfile.TemporaryDirectory() as work:
        old, new, patch, back = (Path(work, name) for name in ("old", "new", "patch", "back"))
        for name in names or CASES:
            for path, data in zip((old, new), CASES[name](int(megabytes) * 10**6), strict=True):
                path.write_bytes(data)
            wanted, started = Blob(file_sha256(new), new.stat().st_size), time.process_time()
            with patch.open("wb") as out:
                make_delta(new, out, old)
            made = time.process_time()
            with back.open("wb") as out:
                expand_file(patch, wanted, out, old)
            seconds = f"{made - started:.1f} | {time.process_time() - made:.1f}"
            command = ["zstd", "-qc", "--long=30", f"--patch-from={old}", new]
            plain = len(subprocess.run(command, check=True, capture_output=True).stdout)
            print(f"| {name} | {patch.stat().st_size:,} | {plain:,} | {seconds} |", flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
