"""The machine and its user: paths, output files, the disk, the hardware and the terminal."""

from typing import TYPE_CHECKING

from slimcast_client.system.disk import locked, make_folder
from slimcast_client.system.folders import list_files, plain
from slimcast_client.system.hardware import memory_figure, saturates_int8, this_machine
from slimcast_client.system.lazy_names import on_first_use
from slimcast_client.system.output_files import (
    OutputError,
    check_destination,
    opening,
    refuse_inputs,
)
from slimcast_client.system.paths import local_path

if TYPE_CHECKING:
    from slimcast_client.system.exposition import Exposition
    from slimcast_client.system.keyfiles import (
        FROM_ENVIRONMENT,
        KeyFiles,
        read_pem,
        read_public_keys,
        read_secrets,
    )
    from slimcast_client.system.precisions import layer_precision, precision_name
    from slimcast_client.system.terminal import (
        Commands,
        echo_json,
        echo_table,
        force_option,
        human_bytes,
        human_milliseconds,
        human_seconds,
        json_option,
        printable,
        prometheus_option,
        secrets_option,
    )

__all__ = [
    "FROM_ENVIRONMENT",
    "Commands",
    "Exposition",
    "KeyFiles",
    "OutputError",
    "check_destination",
    "echo_json",
    "echo_table",
    "force_option",
    "human_bytes",
    "human_milliseconds",
    "human_seconds",
    "json_option",
    "layer_precision",
    "list_files",
    "local_path",
    "locked",
    "make_folder",
    "memory_figure",
    "on_first_use",
    "opening",
    "plain",
    "precision_name",
    "printable",
    "prometheus_option",
    "read_pem",
    "read_public_keys",
    "read_secrets",
    "refuse_inputs",
    "saturates_int8",
    "secrets_option",
    "this_machine",
]

# These import libraries that take longer than most commands need to start.
__getattr__ = on_first_use(
    __name__, __all__, ".terminal", ".exposition", ".precisions", ".keyfiles"
)
