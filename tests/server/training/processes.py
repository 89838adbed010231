"""The commands in this process, in processes that can be killed, and under torchrun."""

import os
import signal
import subprocess
import sys
import tempfile
from multiprocessing.connection import wait
from pathlib import Path

from click.testing import CliRunner

from slimcast_server.cli import main
from slimcast_server.training.loop import fitting
from tests.support.forks import forks_with
from tests.support.s3 import reserved_port

ROOT = Path(__file__).parents[3]
SLIMCAST = str(Path(sys.executable).with_name("slimcast"))
ON_LOOPBACK_CPUS = {"GLOO_SOCKET_IFNAME": "lo", "CUDA_VISIBLE_DEVICES": ""}
PATIENCE = 300  # seconds

# Importing takes a new process longer than its work does, so all are forked from one that has.
FORKS = forks_with("slimcast_server.pruning", "slimcast_server.cli", "torch._dynamo")


def invoke(arguments):
    return CliRunner().invoke(main, arguments, catch_exceptions=False)


def slimcast(arguments):
    """Unlike a click command, a function can be handed to `forked`."""
    main(arguments)


def die_in_second_epoch(arguments):
    """Run a command whose model, as an ONNX file, can hold no fatal hook of its own."""
    usual = fitting._train_epoch
    fitting._train_epoch = lambda number, *rest: (
        os.kill(os.getpid(), signal.SIGKILL) if number == 2 else usual(number, *rest)
    )
    main(arguments)


def torchrun(*arguments):
    where = ["--nproc-per-node=2", "--master-addr=127.0.0.1", f"--master-port={reserved_port()}"]
    command = [sys.executable, "-m", "torch.distributed.run", *where, "--no-python", SLIMCAST]
    environment = os.environ | ON_LOOPBACK_CPUS
    return subprocess.run(
        [*command, *arguments], cwd=ROOT, env=environment, capture_output=True, text=True
    )


def forked(work, argument, processes=1, **environment):
    """Call `work(argument)` in new processes, which are told of each other as torchrun's are."""
    environment |= ON_LOOPBACK_CPUS | {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": reserved_port()}
    places = [{"RANK": n, "LOCAL_RANK": n, "WORLD_SIZE": processes} for n in range(processes)]
    with tempfile.TemporaryDirectory() as folder:
        streams = Path(folder, "stdout"), Path(folder, "stderr")
        children = [
            FORKS.Process(target=_child, args=(work, argument, environment | place, streams))
            for place in places
        ]
        for child in children:
            child.start()
        code = _first_failure(children)
        return subprocess.CompletedProcess(argument, code, *map(Path.read_text, streams))


def _child(work, argument, environment, streams):
    os.environ.update({name: str(value) for name, value in environment.items()})
    for descriptor, path in enumerate(streams, 1):
        os.dup2(os.open(path, os.O_WRONLY | os.O_CREAT | os.O_APPEND), descriptor)
    work(argument)


def _first_failure(children):
    """Return its exit code, or 0. The others would wait for it for ever, so they are killed."""
    running, code = {child.sentinel: child for child in children}, 0
    try:
        while running and not code:
            ended = wait(running, PATIENCE)
            assert ended, "The processes hang."
            (child := running.pop(ended[0])).join()
            code = child.exitcode
        return code
    finally:
        for child in running.values():
            child.kill()
            child.join()
