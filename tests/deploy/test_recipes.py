"""deploy/triton.sh and deploy/deepstream.sh, against stand-ins for those two programs.

Each stand-in keeps the rules that the real program's source has. An engine is a line of text here.
"""

import configparser
import os
import subprocess
import threading
import time
from contextlib import ExitStack
from http.server import BaseHTTPRequestHandler
from pathlib import Path

import pytest

from tests.support.web import web_server

DEPLOY = Path(__file__).parents[2] / "deploy"
UNLOADABLE = "an engine of another TensorRT"
# `slimcast-device path NAME --engine`
DEVICE = '#!/bin/sh\ntest "$1 $3" = "path --engine" && echo "$PWD/engines/$2/engine"\n'


def loaded(engine):
    return engine.read_text() if engine.exists() and engine.read_text() != UNLOADABLE else None


class Triton(BaseHTTPRequestHandler):
    """After model_repository_manager.cc: a load does nothing unless a time has increased."""

    def do_POST(self):
        *_, model, action = self.path.split("/")
        app, status = self.server.root, 200
        if not app.running:
            return
        if model != app.folder.name:
            status = 400
        elif action == "unload":
            app.serving, app.loaded_at = None, 0
        elif not app.load():
            status = 400
        self.send_response(status)
        self.end_headers()
        self.wfile.write(b'{"error":"load failed"}' if status != 200 else b"")

    def log_message(self, *_):
        pass


class TritonApp:
    script, target = "triton.sh", "repository"

    def __init__(self, stack):
        self.folder, self.running, self.serving = Path("repository/net"), False, None
        self.variables = {"TRITON_URL": stack.enter_context(web_server(self, handler=Triton)).url}

    def start(self):
        self.running, self.serving, self.loaded_at = True, None, 0
        if self.folder.exists():
            self.load()

    def stop(self):
        self.running, self.serving = False, None

    def load(self):
        stats = [path.stat() for path in (self.folder, *self.folder.rglob("*"))]
        latest = max(max(each.st_mtime_ns, each.st_ctime_ns) for each in stats)
        if latest > self.loaded_at:
            if not (engine := loaded(self.folder / "1/model.plan")):
                return False
            self.serving, self.loaded_at = engine, latest
        return True


class DeepStreamApp:
    """After test5's `ota_handler_thread`, and `parse_gie` in deepstream_config_file_parser.c."""

    script, target = "deepstream.sh", "deepstream/update.txt"

    def __init__(self, stack):
        self.variables = {"DEEPSTREAM_LOG": "test5.log", "DEEPSTREAM_WAIT": "60"}
        self.override, self.serving, self.thread = Path(self.target), None, None
        stack.callback(self.stop)

    def start(self):
        """It quits without the override file, and takes the main configuration's engine."""
        self.stop()
        self.serving = (self.override.exists() and loaded(Path(f"{self.override}.engine"))) or None
        if self.serving:
            Path("test5.log").touch()
            self.variables["DEEPSTREAM_WAIT"], self.stopped = "60", threading.Event()
            self.thread = threading.Thread(target=self.watch, args=[self.override.stat()])
            self.thread.start()

    def stop(self):
        if self.thread:
            self.stopped.set()
            self.thread.join()
        self.variables["DEEPSTREAM_WAIT"], self.serving, self.thread = "1", None, None

    def watch(self, before):
        """It sees a write to the file, and no other file that is renamed over it."""
        while not self.stopped.wait(0.005):
            now = self.override.stat()
            if now.st_size and now.st_mtime_ns != before.st_mtime_ns:
                if now.st_ino == before.st_ino:
                    self.update()
                before = now

    def update(self):
        (settings := configparser.ConfigParser()).read(self.override)
        group = settings["primary-gie"]
        if group.getint("enable") and "config-file" in group:
            engine = loaded(Path(path := group["model-engine-file"]))
            self.serving, result = engine or self.serving, "ok" if engine else "failed"
            with Path("test5.log").open("a") as log:
                status = f"Updated model : {path}, OTATime = 1.0 ms, result: {result}"
                log.write(f"**PERF: 30.0\n\nModel Update Status: {status} \n\n")


@pytest.fixture
def app(request, tmp_path, monkeypatch):
    """A running program that serves the engine "first"."""
    (folder := tmp_path / "a folder").mkdir()
    monkeypatch.chdir(folder)
    Path("device").write_text(DEVICE)
    Path("device").chmod(0o755)
    with ExitStack() as stack:
        app = request.param(stack)
        assert switch(app, "first").returncode == 1  # as nothing runs yet
        app.start()
        assert app.serving == "first"
        yield app


def switch(app, engine, *part):
    (folder := Path("engines/net", *part)).mkdir(parents=True, exist_ok=True)
    (folder / "engine").write_text(engine)
    variables = {"SLIMCAST_DEVICE": "./device", "SLIMCAST_NAME": "net", "SLIMCAST_RELEASE": engine}
    return subprocess.run(
        [DEPLOY / app.script, app.target, *part],
        env={**os.environ, **variables, **app.variables},
        capture_output=True,
        text=True,
    )


def serves_after(app, engine, *part):
    done = switch(app, engine, *part)
    assert done.returncode == 0, done.stderr
    return app.serving == engine


both = pytest.mark.parametrize("app", [TritonApp, DeepStreamApp], indirect=True)
triton = pytest.mark.parametrize("app", [TritonApp], indirect=True)


@both
def test_updates_and_rollbacks_are_served_at_once_and_after_a_restart(app):
    for engine in ("first", "second", "first"):
        assert serves_after(app, engine)
        Path("engines/net/engine").unlink()  # as a later update removes the release
        app.start()
        assert app.serving == engine


@both
def test_a_refused_engine_is_a_failure_that_a_restart_survives(app):
    assert serves_after(app, "second")
    for _ in range(2):
        refused = switch(app, UNLOADABLE)
        assert refused.returncode == 1 and "refused the engine" in refused.stderr
        assert app.serving == "second"
    app.start()
    assert app.serving == "second" and serves_after(app, "third")


@both
def test_a_switch_while_it_is_down_stays_due_and_is_served_at_its_start(app):
    assert serves_after(app, "second")
    app.stop()
    assert switch(app, "third").returncode == 1
    app.start()
    assert app.serving == "third" and serves_after(app, "third")


@both
def test_a_release_that_leaves_none_does_not_return_at_a_restart(app):
    assert switch(app, "").returncode == 0
    assert app.serving is None or isinstance(app, DeepStreamApp)  # which cannot unload
    app.start()
    assert app.serving is None


@triton
@pytest.mark.parametrize("newest", ["1/model.plan", "1", ".", "config.pbtxt"])
def test_triton_reloads_after_the_clock_has_gone_back(app, newest):
    (app.folder / "config.pbtxt").touch()
    os.utime(app.folder / newest, (tomorrow := time.time() + 86400, tomorrow))
    app.start()
    assert serves_after(app, "second")
    assert switch(app, UNLOADABLE).returncode == 1
    assert serves_after(app, "third") and serves_after(app, "second")


@both
def test_a_part_of_a_bundle(app):
    app.folder = Path("repository/net-det")
    app.start()
    assert serves_after(app, "the part", "det")
