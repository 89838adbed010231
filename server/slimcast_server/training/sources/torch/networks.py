"""Building a network from its name: built in, `timm:NAME`, `torchvision:NAME`, `module:factory`."""

import logging
import pkgutil
import sys
from contextlib import redirect_stdout
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from torch import nn

from slimcast_codec.packages.description import Change, Preprocessing
from slimcast_server.errors import ModelError, gist
from slimcast_server.training.sources.torch.architectures import BUILT_IN

log = logging.getLogger(__name__)

SMALL_IMAGES = Preprocessing(32, 32, mean=(0.5,), std=(0.25,))
IMAGENET = Preprocessing(
    224, 224, crop_fraction=0.875, mean=(0.485, 0.456, 0.406), std=(0.229, 0.224, 0.225)
)


@dataclass(frozen=True)
class Network:
    """A module, and what it takes to build it again, feed it and read its answers."""

    module: nn.Module
    source: str
    preprocessing: Preprocessing
    classes: tuple[str, ...] = ()  # empty when their names are unknown
    trained: bool = False
    widths_before: dict[str, int] = field(default_factory=dict)  # empty unless it was pruned
    padded_sums: bool = False
    changes: tuple[Change, ...] = ()  # what earlier runs cost it


def is_factory(source: str) -> bool:
    return source not in BUILT_IN and not source.startswith(("timm:", "torchvision:"))


def build(source: str, classes: int, *, pretrained: bool) -> Network:
    """Only a built-in network is made with `classes` outputs; the others keep their own head."""
    if source in BUILT_IN:
        return Network(BUILT_IN[source](classes), source, SMALL_IMAGES)
    library, colon, name = source.partition(":")
    if not (library and colon and name):
        raise ModelError(
            f"{source} is neither a run folder nor a model; use one of {', '.join(BUILT_IN)}, "
            "FILE.onnx, timm:NAME, torchvision:NAME or module:factory."
        )
    if library == "timm":
        return _from_timm(name, pretrained)
    if library == "torchvision":
        return _from_torchvision(name, pretrained)
    return Network(_from_factory(source), source, IMAGENET)


def _from_timm(name: str, pretrained: bool) -> Network:
    import timm.data  # seconds that other sources need not wait for

    # Only the registry's names, since timm's "local-dir:" would read a pickle.
    if ":" in name or not timm.is_model(name):
        raise ModelError(f"timm has no model {name}; take a name from timm.list_models().")
    module = _fetch(f"timm:{name}", timm.create_model, name, pretrained=pretrained)
    config = timm.data.resolve_model_data_config(module)
    channels, height, width = config["input_size"]
    how = Preprocessing(
        height,
        width,
        resize="stretch" if config["crop_mode"] == "squash" else "crop",
        crop_fraction=min(config["crop_pct"], 1.0),
        interpolation="bicubic" if config["interpolation"] == "bicubic" else "bilinear",
        mean=tuple(config["mean"]),
        std=tuple(config["std"]),
        channels="grey" if channels == 1 else "rgb",
    )
    classes: tuple[str, ...] = ()
    if pretrained and (subset := timm.data.infer_imagenet_subset(module)):
        descriptions = timm.data.ImageNetInfo(subset).label_descriptions()
        classes = tuple(text.partition(",")[0] for text in descriptions)
    return Network(module, f"timm:{name}", how, classes, pretrained)


def _from_torchvision(name: str, pretrained: bool) -> Network:
    from torchvision import models

    if name not in models.list_models(models):
        raise ModelError(
            f"torchvision has no classifier {name}; take a name from torchvision.models."
        )
    weights = models.get_model_weights(name).DEFAULT
    # Built bare and then given its weights, so that it is the same network when a run is reloaded.
    options = {"aux_logits": False, "transform_input": True, "init_weights": not pretrained}
    module = models.get_model(name, **(options if name in ("googlenet", "inception_v3") else {}))
    if pretrained:
        state = _fetch(f"torchvision:{name}", weights.get_state_dict, check_hash=True)
        module.load_state_dict({k: v for k, v in state.items() if not k.lower().startswith("aux")})
    preset = weights.transforms()
    how = Preprocessing(
        preset.crop_size[0],
        preset.crop_size[0],
        crop_fraction=min(preset.crop_size[0] / preset.resize_size[0], 1.0),
        interpolation=preset.interpolation.value,
        mean=tuple(preset.mean),
        std=tuple(preset.std),
    )
    classes = tuple(weights.meta["categories"]) if pretrained else ()
    return Network(module, f"torchvision:{name}", how, classes, pretrained)


def _fetch(source: str, download: Any, *args: Any, **kwargs: Any) -> Any:
    try:
        with redirect_stdout(sys.stderr):  # torch.hub prints its progress
            return download(*args, **kwargs)
    except Exception as error:  # the hubs' clients share no narrower class
        raise ModelError(
            f"{source} could not be loaded ({gist(error)}); check the name and the network, "
            "or give weights, or train from scratch."
        ) from error


def _from_factory(source: str) -> nn.Module:
    """The module may be in the working folder, as with `python -m`."""
    if str(Path.cwd()) not in sys.path:
        sys.path.append(str(Path.cwd()))
    log.info("Calling %s to build the model.", source)
    try:
        module = pkgutil.resolve_name(source)()
    except Exception as error:  # the user's own code
        raise ModelError(
            f"{source} failed ({type(error).__name__}: {gist(error)}); name a function with no "
            "arguments, in a module that is installed or in the working folder."
        ) from error
    if not isinstance(module, nn.Module):
        raise ModelError(f"{source} returned a {type(module).__name__}; return a torch.nn.Module.")
    return module
