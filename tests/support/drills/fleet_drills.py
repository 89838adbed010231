"""Real processes against a real S3 server. The tests run these small, the benchmarks in full."""

import copy
import itertools
import json
import os
import random
import signal
import subprocess
import sys
import time
from collections import Counter
from contextlib import ExitStack

import numpy as np
import onnx

from slimcast_client import Device, cli
from slimcast_codec.files import file_sha256
from slimcast_codec.packages.package import Package
from slimcast_server import publishing
from slimcast_server.publishing.channels.channel import read_record
from slimcast_server.publishing.store.writable import open_writable
from tests.support.drills.relay import relay_to
from tests.support.forks import forks_with
from tests.support.s3 import wait_for
from tests.support.site import DEVICE_COMMAND, NAME

# An update that is to be killed starts from a process that has done its imports already.
FORKS = forks_with(__name__, "slimcast_client.install.updater", "slimcast_client.serving.live")


def through(relay):
    return {**os.environ, "AWS_ENDPOINT_URL": relay.url}


def model_hash(path):
    with Package(path) as package:
        return package.model_sha256


def works(device, hashes):
    """Whether the active file, before any mending, is a published model, and then loads."""
    path = device.status(NAME, verify=False).path
    if not (path and path.exists() and file_sha256(path) in hashes):
        return False
    device.load(NAME).close()  # loading runs the self-test
    return True


def kill_updates(site, s3, packages, kills, seed, options=()):
    """Kill updates at random moments after their first request, as `packages` go round.

    Each update goes on from what the last one left. Returns the kills by the phase they hit, and
    how many left no working model.
    """
    rng, device, hashes = random.Random(seed), site.device(), set(map(model_hash, packages))
    upcoming, phases, broken = itertools.cycle(packages), Counter(), 0

    def update(kill_after=None):
        relay.contacted.clear()
        arguments = site.update_command("device", *options)[len(DEVICE_COMMAND) :]
        process = FORKS.Process(target=_run_device_command, args=(arguments, through(relay)))
        process.start()
        wait_for(lambda: relay.contacted.wait(1), "the first request")
        began = time.monotonic()
        process.join(kill_after)
        process.kill()
        process.join()
        assert process.exitcode in (0, -signal.SIGKILL)
        return time.monotonic() - began, process.exitcode != 0

    with relay_to(s3.port) as relay:
        site.publish(next(upcoming))
        span, _ = update()
        wanted = site.publish(next(upcoming))
        while phases.total() < kills:
            if update(rng.uniform(0, span))[1]:
                phases[_phase(device, wanted)] += 1
            broken += not works(device, hashes)
            if device.status(NAME, verify=False).release == wanted:
                wanted = site.publish(next(upcoming))
        update()
    assert device.status(NAME).release == wanted
    files = {path.name for path in device.directory.rglob("*") if path.is_file()}
    assert not [name for name in files if name.endswith((".tmp", ".part"))]
    assert len(list(device.directory.rglob("model.onnx"))) == 2
    return phases, broken


def _run_device_command(arguments, environment):
    os.environ.update(environment)
    os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
    cli.main(list(map(str, arguments)))


def _phase(device, wanted):
    place = device.folder(NAME).release(wanted)
    if device.status(NAME, verify=False).release == wanted:
        return "after the switch"
    if (place / "model.onnx").exists():
        return "self-test"
    if (place / "package.slim").exists() or list(place.glob(".*.tmp")):
        return "patch or rebuild"
    return "download" if list(place.glob("*.part")) else "before the download"


def update_over_a_cut_link(site, s3, package, every):
    """Returns the relay, which has counted the cuts and every byte that was sent to the device."""
    site.publish(package)
    with relay_to(s3.port, cut_every=every) as relay:
        subprocess.run(
            site.update_command(), env=through(relay), stdout=subprocess.DEVNULL, check=True
        )
    assert works(site.device(), {model_hash(package)})
    return relay


def follow_a_rollout(site, agents, steps, interval):
    """Take agents through a first release, a rollout in `steps`, and a rollback.

    Then `rollout --watch` gets a good release, and is killed once on the way, and then a bad one.

    Yields each stage, with how many devices run the new release, once every device's report and
    its folder both show the release that it should have.
    """
    ids = [f"unit-{number:02}" for number in range(agents)]
    bad = site.package(width=100, tweak=2, failing_self_test=True)
    old, new = site.package(width=100), site.package(width=100, tweak=1)

    def settle(channel):
        rollout = channel.candidate
        expected = {
            each: rollout.release if rollout and rollout.includes(each) else channel.stable
            for each in ids
        }

        def reported():
            assert all(process.poll() is None for process in processes)
            time.sleep(interval / 4)
            return {
                s.device: (s.report.release, s.report.sequence, s.report.standing)
                for s in publishing.fleet(site.store, NAME).devices
            }

        due = {each: (r.id, channel.sequence, "current") for each, r in expected.items()}
        wait_for(lambda: reported() == due, "the agents", seconds=900)
        assert all(works(site.device(each), {r.model.sha256}) for each, r in expected.items())
        return sum(release.id == file_sha256(new) for release in expected.values())

    def publish(package, **options):
        return publishing.publish(package, site.store, NAME, key=site.pair.private, **options)

    def channel_now():
        return read_record(open_writable(site.store), NAME, "stable")[1]

    def start_rollout(package):
        """Start at the first step, or as little above it as includes an agent."""
        percent = steps[0]
        while not any(map(publish(package, rollout=percent).candidate.includes, ids)):
            percent = (percent + 100) / 2

    with ExitStack() as stack:
        first = publish(old)
        processes = [_start_agent(stack, site, each, interval) for each in ids]
        yield "first release", settle(first)
        yield f"rollout to {steps[0]}%", settle(publish(new, rollout=steps[0]))
        for percent in steps[1:]:
            yield f"rollout to {percent}%", settle(site.do(publishing.rollout, percent))
        yield "rollback", settle(site.do(publishing.rollback))

        watch = _watch_command(site, steps, interval)
        start_rollout(new)
        with subprocess.Popen(watch, stderr=subprocess.PIPE, text=True) as killed:
            moment = "Widened" if len(steps) > 2 else "%"
            assert any(moment in line for line in killed.stderr)
            killed.kill()
        subprocess.run(watch, check=True, capture_output=True)
        yield "watched rollout of a good release", settle(channel_now())
        start_rollout(bad)
        ended = subprocess.run(watch, capture_output=True, text=True)
        assert ended.returncode == 1 and "self-test" in ended.stdout, ended
        assert site.roles()[file_sha256(bad)] == "withdrawn"
        yield "watched rollout of a bad release", settle(channel_now())
    assert [process.returncode for process in processes] == [0] * agents


def altered(model, *, brightness=1.0, copies=1):
    """Return `model` with its input scaled, and with further copies that add only time."""
    (given,), whole = model.graph.input, copy.deepcopy(model)
    graph, first = whole.graph, model.graph.output[0].name
    del graph.node[:], graph.initializer[:], graph.value_info[:]

    def times(tensor, factor, out):
        graph.initializer.append(onnx.numpy_helper.from_array(np.float32(factor), f"{out} by"))
        graph.node.append(onnx.helper.make_node("Mul", [tensor, f"{out} by"], [out]))
        return out

    for number in range(copies):
        part = onnx.compose.add_prefix_graph(model.graph, f"{number}/")
        times(given.name, brightness * 0.99**number, part.input[0].name)
        graph.node.extend(part.node)
        graph.initializer.extend(part.initializer)
    idle = [times(f"{number}/{first}", 0, f"idle {number}") for number in range(1, copies)]
    for name in (each.name for each in graph.output):
        terms = [f"0/{name}", *(idle if name == first else ())]
        graph.node.append(onnx.helper.make_node("Sum", terms, [name]))
    return whole


def watch_served_releases(site, agents, packages, photos, *, steps, interval, pause):
    """Give each agent an application that detects in `photos`, and watch a rollout of each package.

    The first package is the stable release. Yields each later one's JSON from `rollout --watch`,
    once every device is on the release that the channel was left with. Up to five are canaries.
    """
    ids, (first, *later) = [f"unit-{number:02}" for number in range(agents)], packages

    def settle(calls=0):
        def is_settled():
            assert all(each.poll() is None for each in processes)
            assert all(each.is_alive() for each in applications)
            time.sleep(interval / 2)
            reports = [each.report for each in publishing.fleet(site.store, NAME).devices]
            return agents == sum(r.release == stable.id and _calls(r) >= calls for r in reports)

        stable = read_record(open_writable(site.store), NAME, "stable")[1].stable
        wait_for(is_settled, "the agents", seconds=900)

    with ExitStack() as stack:
        site.publish(first)
        site.do(publishing.set_canaries, ids[:5])
        processes = [_start_agent(stack, site, each, interval) for each in ids]
        applications = []
        settle()
        for each in ids:
            arguments = site.folder / each, photos, pause
            applications.append(FORKS.Process(target=_serve, args=arguments))
            applications[-1].start()
            stack.callback(applications[-1].join)
            stack.callback(applications[-1].kill)
        settle(calls=publishing.Policy.min_calls)
        for package in later:
            site.publish(package)
            watch = [*_watch_command(site, steps, interval), "--json"]
            watched = json.loads(subprocess.run(watch, stdout=subprocess.PIPE).stdout)
            settle()
            yield watched


def _calls(report):
    return sum(each.total.calls for each in report.figures.parts.values()) if report.figures else 0


def _serve(directory, photos, pause):
    """Each device has a scene of its own: a few of the photos."""
    rng = random.Random(directory.name)
    scene = rng.sample(sorted(photos.iterdir()), 8)
    model = Device(directory).load(NAME)
    while True:
        model.refresh()
        model.detect(rng.choice(scene))
        time.sleep(pause * rng.uniform(0.5, 1.5))


def _watch_command(site, steps, interval):
    options = {"key": site.pair.private, "steps": ",".join(map(str, steps)), "soak": interval}
    options.update(interval=interval / 4, timeout=900)
    program = [sys.executable, "-c", "from slimcast_server.cli import main; main()"]
    return [
        *program,
        "rollout",
        site.store,
        NAME,
        "--watch",
        *(f"--{k}={v}" for k, v in options.items()),
    ]


def _start_agent(stack, site, device, interval):
    settings = {
        "store": site.store,
        "dir": device,
        "trust": [str(site.pair.public)],
        "device_id": device,
        "interval": interval,
        "report": True,
        "report_interval": 3 * interval,
    }
    config = site.folder / f"{device}.toml"
    lines = [f"{key} = {json.dumps(value)}" for key, value in settings.items()]
    config.write_text("\n".join([*lines, "[[models]]", f'name = "{NAME}"']))
    log = stack.enter_context((site.folder / f"{device}.log").open("w"))
    command = [*DEVICE_COMMAND, "agent", "--config", config]
    process = stack.enter_context(subprocess.Popen(command, stderr=log))
    stack.callback(process.terminate)
    return process
