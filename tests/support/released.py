"""A released commit, installed beside this one, and run in one process that keeps its imports.

That process runs this very file, so nothing here imports Slimcast at the top.
"""

import importlib
import inspect
import json
import os
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path

import click
from click.testing import CliRunner

PROGRAMS = {"slimcast": "slimcast_server.cli", "slimcast-device": "slimcast_client.cli"}
ROOMS = ("packing", "publishing", "reporting", "training", "pruning")
MODULES = ("slimcast_client", *(f"slimcast_server.{room}" for room in ROOMS))


def command(folder, line):
    """Run a command line in `folder`, and return its exit code, its JSON and its log."""
    program, *words = line.split()
    main, before = importlib.import_module(PROGRAMS[program]).main, Path.cwd()
    os.chdir(folder)
    try:
        done = CliRunner().invoke(main, [*words, "--json"], catch_exceptions=False)
    finally:
        os.chdir(before)
    return done.exit_code, json.loads(done.stdout or "null"), done.stderr


def poll(config):
    """Let the agent poll once, since only the agent reports."""
    from slimcast_client.agent.config import load_config
    from slimcast_client.agent.loop import Agent

    Agent(load_config(config)).poll()


def interrupted(folder, line):
    """Run a training, and press Ctrl-C as it is about to replace its first checkpoint."""
    armed = [True]

    def press(event, arguments):
        if armed and event == "os.rename":
            target = Path(arguments[1])
            if target.name == "checkpoint.safetensors" and target.exists():
                armed.clear()
                raise KeyboardInterrupt

    sys.addaudithook(press)
    return command(folder, line)


def interface():
    """Return all that a program can name, each thing as the words that lead to it."""
    found = []
    for program, module in PROGRAMS.items():
        for name, each in importlib.import_module(module).main.commands.items():
            found += ([program, name, *words] for words in _options(each))
    for module in map(importlib.import_module, MODULES):
        for name in module.__all__:
            found += ([module.__name__, name, *words] for words in _members(getattr(module, name)))
    return found


def _options(command):
    yield []
    for option in command.params:
        if isinstance(option, click.Option):
            for spelling in (*option.opts, *option.secondary_opts):
                yield [spelling]
                yield from ([spelling, choice] for choice in getattr(option.type, "choices", ()))


def _members(thing):
    yield []
    if inspect.isfunction(thing):
        for place, (name, each) in enumerate(inspect.signature(thing).parameters.items()):
            if each.kind != each.VAR_KEYWORD:
                yield [f"{name}="]
            if each.kind == each.POSITIONAL_OR_KEYWORD:
                yield [f"{name}=", f"at {place}"]
    elif inspect.isclass(thing):
        ours = [base for base in thing.__mro__ if base.__module__.startswith("slimcast")]
        for name in {n for base in ours for n in (*vars(base), *inspect.get_annotations(base))}:
            if not name.startswith("_"):
                yield from ([name, *words] for words in _members(getattr(thing, name, None)))


def install(commit, folder):
    """Leave the commit's files in `folder/source`, and its installation in `folder/site`."""
    archive = subprocess.check_output(["git", "archive", commit], cwd=Path(__file__).parents[2])
    (source := folder / "source").mkdir()
    subprocess.run(["tar", "-x", "-C", source], input=archive, check=True)
    offline = ["--no-deps", "--no-index", "--no-build-isolation", "--no-compile", "--quiet"]
    pip = [sys.executable, "-m", "pip", "install", *offline]
    subprocess.run([*pip, "--target", folder / "site", source], check=True)


@contextmanager
def running(site):
    """Yield `call(function, *arguments)`, which runs one of the above with that installation."""
    environment = {**os.environ, "PYTHONPATH": str(site)}
    serve = [sys.executable, "-c", "import runpy, sys; runpy.run_path(sys.argv[1])['serve']()"]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen([*serve, __file__], cwd=site, env=environment, **pipes) as process:

        def call(function, *arguments):
            print(json.dumps([function.__name__, *map(str, arguments)]), file=process.stdin)
            process.stdin.flush()
            return json.loads(process.stdout.readline())

        assert Path(call(home)).is_relative_to(site)
        yield call
        process.kill()  # an exit that unloads torch takes seconds


def home():
    return importlib.import_module("slimcast_codec").__file__


def serve():
    replies = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)
    for line in sys.stdin:
        name, *arguments = json.loads(line)
        print(json.dumps(globals()[name](*arguments)), file=replies, flush=True)
