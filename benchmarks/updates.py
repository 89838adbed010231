"""The drills whose results are in docs/benchmarks.md: real processes, and MinIO on loopback.

    python -m benchmarks.updates kills|faults|storm|cuts|agents|served

It needs `minio` on PATH, and `faults` needs `strace`. `storm` needs a small file system
of its own to fill, such as a tmpfs of 8 MB. It exits with 1 if a target is missed.
"""

import logging
import os
import re
import shutil
import subprocess
import sys
from collections import Counter
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory

import click
import onnx

from slimcast_client.system.terminal import echo_table, human_bytes
from slimcast_server import packing
from tests.support.drills import fault_drill, fleet_drills
from tests.support.drills.relay import relay_to
from tests.support.s3 import SAFE_AWS, s3_server
from tests.support.site import Site

RESNET_WIDTH = 1130  # makes a test model of ResNet-18's size
MAX_DISK_BYTES = 100_000_000
DISK_CALLS = "/^(write|fsync|rename.*|mkdir.*|symlink.*)$"


@contextmanager
def new_site():
    if not shutil.which("minio"):
        raise click.ClickException("Put minio on PATH; conda-forge has it as minio-server.")
    for name in [name for name in os.environ if name.startswith("AWS_")]:
        del os.environ[name]
    os.environ.update(SAFE_AWS)
    with TemporaryDirectory() as folder, s3_server(Path(folder)) as s3:
        os.environ["AWS_ENDPOINT_URL"] = s3.url
        yield Site(Path(folder), s3.new_store("benchmark")), s3


@click.group(help=__doc__)
def main():
    pass


@main.command()
@click.option("--count", default=500)
@click.option("--seed", default=0)
def kills(count, seed):
    """SIGKILL updates at random moments."""
    with new_site() as (site, s3):
        packages = [site.package(s, width=400, tweak=t) for s in (1, 2, 3) for t in (0, 1)]
        phases, broken = fleet_drills.kill_updates(
            site, s3, packages, count, seed, options=["--max-rate", "1000000"]
        )
    echo_table([*phases.most_common(), ("kills", phases.total()), ("no working model", broken)])
    sys.exit(broken > 0)


@main.command()
def faults():
    """Fail, and then kill, an update at each of its writes, syncs, renames and new folders."""
    with new_site() as (site, _):
        older, old = site.package(1), site.package(width=64)
        for package in (older, old):
            site.publish(package)
            site.update("before")
        injected, broken = Counter(), 0
        for new in (site.package(width=64, tweak=1), site.package(2, width=64)):
            release, hashes = site.publish(new), set(map(fleet_drills.model_hash, (old, new)))
            calls = Counter(re.findall(r"^(\w+)\(", traced_update(site), re.MULTILINE))
            for call, number in [(c, n + 1) for c, count in calls.items() for n in range(count)]:
                for fault in ("error=ENOSPC", "signal=KILL"):
                    trace = traced_update(site, "-e", f"inject={call}:{fault}:when={number}")
                    injected[call] += "(INJECTED)" in trace or "killed by SIGKILL" in trace
                    served = fleet_drills.works(site.device(), hashes)
                    broken += not (served and site.update().release == release)
    echo_table([*injected.items(), ("faults", injected.total()), ("not survived", broken)])
    sys.exit(broken > 0)


@main.command()
@click.option("--count", default=10_000)
@click.option("--seed", default=0)
@click.option("--disk", required=True, type=click.Path(exists=True, path_type=Path))
def storm(count, seed, disk):
    """Strike plain, bundled and encrypted updates with kills, full disks, cuts and bad bytes."""
    if any(disk.iterdir()) or shutil.disk_usage(disk).total > MAX_DISK_BYTES:
        raise click.ClickException("--disk is filled up, so give an empty one of under 100 MB.")
    logging.disable(logging.WARNING)
    faults, rows, problems = (*fault_drill.FAULTS, fault_drill.FULL_DISK), [], []
    for form in fault_drill.FORMS:
        with new_site() as (site, s3), relay_to(s3.port) as relay:
            drill = fault_drill.FaultDrill(site, relay, form, seed, disk)
            drill.run(count // len(fault_drill.FORMS), faults)
        rows.append((form, *(drill.landed[fault] for fault in faults), len(drill.problems)))
        problems += drill.problems
        click.echo("\n".join([f"{form}: done", *drill.problems]), err=True)
    echo_table([("release", *faults, "problems"), *rows])
    sys.exit(bool(problems))


def traced_update(site, *options):
    """Update a fresh copy of the device "before" under strace, and return the trace."""
    trace = site.folder / "trace"
    shutil.rmtree(site.folder / "device", ignore_errors=True)
    shutil.copytree(site.folder / "before", site.folder / "device", symlinks=True)
    subprocess.run(
        ["strace", "-o", trace, "-e", f"trace={DISK_CALLS}", *options, *site.update_command()],
        env={**os.environ, "PYTHONDONTWRITEBYTECODE": "1"},
        capture_output=True,
    )
    return trace.read_text()


@main.command()
@click.option("--package", type=click.Path(exists=True, path_type=Path), help="One of your own.")
def cuts(package):
    """Update over a link that is cut every 200 kB."""
    with new_site() as (site, s3):
        package = package or site.package(width=RESNET_WIDTH)
        relay = fleet_drills.update_over_a_cut_link(site, s3, package, every=200_000)
        size = package.stat().st_size
    extra = relay.sent / size - 1
    echo_table([("package", human_bytes(size)), ("cuts", relay.cuts), ("extra", f"{extra:.1%}")])
    sys.exit(extra > 0.1)


@main.command()
@click.option("--count", default=50)
def agents(count):
    """Take agents through a staged rollout, a rollback, and a good and a bad watched rollout."""
    with new_site() as (site, _):
        for stage, takers in fleet_drills.follow_a_rollout(site, count, [10, 50, 100], interval=10):
            click.echo(f"{stage}: all {count} where they should be, {takers} on the new release")


@main.command()
@click.argument("model", type=click.Path(exists=True))
@click.argument("photos", type=click.Path(exists=True, path_type=Path))
@click.option("--preprocess", help="As in `pack`.")
@click.option("--head", help="As in `pack`.")
@click.option("--count", default=50)
@click.option("--pause", default=3.0, help="Seconds between an application's calls, on average.")
def served(model, photos, count, pause, **described):
    """Watch a blind, a slow and a good release of a detector, while applications serve PHOTOS."""
    changes = {"first": {}, "blind": {"brightness": 0}, "slow": {"copies": 2}}
    changes["good"] = {"brightness": 0.95}
    with new_site() as (site, _):
        packages, outcomes = [], []
        for kind, change in changes.items():
            path, package = site.folder / f"{kind}.onnx", site.folder / f"{kind}.slim"
            onnx.save(fleet_drills.altered(onnx.load(model), **change), path)
            given = {"base": packages[0]} if packages else {"task": "detector", **described}
            packages.append(packing.pack(path, package, lossless=True, **given).path)
        pace = {"steps": [50, 100], "interval": 10, "pause": pause}
        results = fleet_drills.watch_served_releases(site, count, packages, photos, **pace)
        for kind, watched in zip(("blind", "slow", "good"), results, strict=True):
            outcomes.append(watched["outcome"])
            devices = watched["tally"]["healthy"] + watched["tally"]["soaking"]
            click.echo(f"{kind}: {outcomes[-1]}, judged on {devices}. {watched['cause'] or ''}")
    sys.exit(outcomes != ["withdrawn", "withdrawn", "complete"])


if __name__ == "__main__":
    main()
