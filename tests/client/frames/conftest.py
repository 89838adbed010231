import json
from importlib import import_module
from types import SimpleNamespace

import pytest

from slimcast_client.frames import checking, running
from slimcast_client.runtimes import RuntimeUnavailableError, choice, loading, onnx_runtime
from tests.client.frames.spots import write_frames
from tests.support.repository import Repository


@pytest.fixture
def repo(tmp_path):
    return Repository(tmp_path)


@pytest.fixture(scope="session")
def frames(tmp_path_factory):
    return write_frames(tmp_path_factory.mktemp("frames"))


@pytest.fixture
def machine(monkeypatch):
    """Run the children's jobs in this process, for speed.

    Each of its `runtimes` is ONNX Runtime, with a function that alters the outputs for a frame.
    It dies once at each stage in `deaths`.
    """
    machine = SimpleNamespace(runtimes={"cpu": None}, deaths=[])

    def in_this_process(job, reply, **arguments):
        module, function = job.split(":")
        for each in getattr(import_module(module), function)(**json.loads(json.dumps(arguments))):
            yield each
            if (stage := getattr(each, "stage", None)) in machine.deaths:
                machine.deaths.remove(stage)
                raise choice.ResourcesError("The runtime was killed.")

    def open_session(runtime, source, may_build):
        if runtime not in machine.runtimes:
            raise RuntimeUnavailableError(f"There is no {runtime}.")
        session, calls = onnx_runtime.open_session("cpu", source), []

        def run(feeds):
            calls.append(outputs := session.run(feeds))
            alter = machine.runtimes[runtime] if len(calls) > 1 else None  # after the self-test
            return {name: alter(each) for name, each in outputs.items()} if alter else outputs

        return SimpleNamespace(run=run, close=session.close)

    for module in (checking, choice):
        monkeypatch.setattr(module, "in_child", in_this_process)
    monkeypatch.setattr(loading, "open_session", open_session)
    monkeypatch.setattr(running, "NICENESS", 0)
    monkeypatch.setattr(running, "signal", SimpleNamespace(alarm=lambda seconds: None))
    return machine
