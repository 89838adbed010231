"""What MODEL names: a source with its weights, or an earlier run."""

import logging
from dataclasses import replace
from pathlib import Path

from torch import nn

from slimcast_client.system import local_path
from slimcast_codec.packages.description import Port
from slimcast_server.errors import ModelError, OptionError
from slimcast_server.samples import ImageOptions, settle_preprocessing
from slimcast_server.training import run_folder
from slimcast_server.training.bases import convert
from slimcast_server.training.errors import RunError
from slimcast_server.training.models import apply_weights, as_pruned, read_weights
from slimcast_server.training.settings import Settings
from slimcast_server.training.sources.torch.architectures import BUILT_IN
from slimcast_server.training.sources.torch.heads import (
    check_classifier,
    class_count,
    head_name,
    replace_head,
)
from slimcast_server.training.sources.torch.networks import Network, build, is_factory

log = logging.getLogger(__name__)

ANY_IMAGES = Port("images", "float32", (None,) * 4)


def load_run(folder: Path | str) -> Network:
    """Load the torch model of a finished run, in evaluation mode.

    The model is built again from the source that `run.json` names, which may be a factory function.
    """
    folder = local_path(folder)
    card = run_folder.finished(folder)
    if card.source == run_folder.FROM_ONNX:
        raise RunError(f"{folder} began from an ONNX file, so its only model is {run_folder.ONNX}.")
    code = Path(*card.source.partition(":")[0].split(".")).absolute()
    if is_factory(card.source) and code.parent.resolve().is_relative_to(folder.resolve()):
        raise RunError(
            f"{folder} would run {card.source} from inside itself; "
            "work from another folder, with code that you trust."
        )
    module = build(card.source, len(card.classes), pretrained=False).module
    if class_count(module, card.preprocessing) != len(card.classes):
        replace_head(module, card.preprocessing, len(card.classes))
    if card.bases:
        convert(module, card.bases)
    path = folder / run_folder.WEIGHTS
    weights = read_weights(path)
    network = Network(
        module, card.source, card.preprocessing, card.classes, trained=True, changes=card.changes
    )
    if pruning := card.pruning:
        network = replace(
            network,
            module=as_pruned(module, pruning, weights),
            widths_before=pruning.widths_before,
            padded_sums=pruning.padded_sums,
        )
    apply_weights(network.module.eval(), weights, path)
    return network


def load_network(model: Path | str, classes: int, settings: Settings) -> Network:
    """A built-in network gets `classes` outputs, unless its weights have another number."""
    weights, from_scratch = settings.weights, settings.from_scratch
    if isinstance(model, nn.Module):
        raise ModelError(
            "A run must be able to build its model again, so give a name, such as "
            "module:factory; `fit`, `curl`, `weak_layer` and `adjust` take a module."
        )
    if weights and from_scratch:
        raise ModelError(
            "Weights would be thrown away in training from scratch; give either --weights or "
            "--from-scratch."
        )
    if _names_a_run(model):
        if weights or from_scratch:
            raise ModelError(
                f"{model} is a run, with its own weights; leave out --weights and --from-scratch, "
                "or name the model that the run started from."
            )
        network = load_run(model)
    else:
        network = build(str(model), max(classes, 2), pretrained=not (weights or from_scratch))
    images = ImageOptions.of(settings.preprocess)
    if images.layout == "nhwc":
        raise OptionError("A torch model takes its channels first; leave out --layout.")
    how = settle_preprocessing(images, [ANY_IMAGES], network.preprocessing)
    network = replace(network, preprocessing=how)
    network = _with_weights(network, local_path(weights)) if weights else network
    check_classifier(network.module, how)
    if not network.trained and is_factory(network.source):
        log.warning("%s counts as untrained; if it is trained, give its --weights.", model)
    return network


def _names_a_run(model: Path | str) -> bool:
    if model not in BUILT_IN:
        return local_path(model).is_dir()
    if (Path(model) / run_folder.ONNX).exists():
        raise ModelError(
            f"{model} is both a built-in model and a run here; write ./{model} for the run, "
            "or rename its folder."
        )
    return False


def _with_weights(network: Network, path: Path) -> Network:
    module, how, weights = network.module, network.preprocessing, read_weights(path)
    head = weights.get(f"{head_name(module, how)}.weight")
    if head is not None and len(head) != class_count(module, how):
        replace_head(module, how, len(head))
    apply_weights(module, weights, path)
    return replace(network, trained=True)
