"""The `slimcast` command. Its modules import the API inside each command, to start quickly."""

from typing import Any

import click

from slimcast_client.system import Commands
from slimcast_server.cli import (
    bundles,
    demo,
    fleet,
    packing,
    pruning,
    publishing,
    releasing,
    reporting,
    training,
)
from slimcast_server.errors import UsageError

# The extra that brings each package that a plain install lacks.
EXTRAS = {
    **dict.fromkeys(("google", "jinja2", "onnx", "onnx_ir", "onnxruntime", "tqdm"), "server"),
    **dict.fromkeys(("networkx", "threadpoolctl"), "server"),
    **dict.fromkeys(("safetensors", "timm", "torch", "torchvision"), "train"),
    **dict.fromkeys(("huggingface_hub", "skimage"), "demo"),
}

# Each of these words has another meaning in `pack`.
_RUNS = {"--size": "--image-size", "--fp32": "--no-mixed-precision"}
RENAMED = {"train": _RUNS, "prune": _RUNS, "report": {"--measure": "--time-links"}}


class ServerCommands(Commands):
    def invoke(self, ctx: click.Context) -> Any:
        try:
            return super().invoke(ctx)
        except click.NoSuchOption as error:
            if new := RENAMED.get(ctx.invoked_subcommand or "", {}).get(error.option_name):
                raise click.UsageError(f"{error.option_name} is now {new}.", error.ctx) from None
            raise
        except click.ClickException as error:
            if isinstance(error.__cause__, UsageError):
                raise click.UsageError(error.message) from error
            raise
        except ModuleNotFoundError as error:
            package = (error.name or "").partition(".")[0]
            if package not in EXTRAS:
                raise
            raise click.ClickException(
                f"This command needs {package}; install Slimcast with its "
                f"[{EXTRAS[package]}] extra."
            ) from error


@click.group(
    cls=ServerCommands,
    commands=[
        *packing.COMMANDS,
        *bundles.COMMANDS,
        *publishing.COMMANDS,
        *releasing.COMMANDS,
        *fleet.COMMANDS,
        *training.COMMANDS,
        *pruning.COMMANDS,
        *reporting.COMMANDS,
        *demo.COMMANDS,
    ],
)
@click.version_option(package_name="slimcast")
def main() -> None:
    """Pack neural networks small, and publish them to devices."""
