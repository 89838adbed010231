"""A model's forward pass as a `torch.fx` graph, with every layer one node."""

from collections.abc import Callable
from typing import Any

from torch import fx, nn

from slimcast_server.errors import ModelError, gist
from slimcast_server.training.models.choices import Chooser
from slimcast_server.training.models.pieces import PIECES

# timm's and torchvision's modules that treat each channel alone, as the tracer could not tell.
CHANNELWISE = {"AvgPool2dSame", "DropPath", "MaxPool2dSame", "StochasticDepth"}
NORMS = {"BatchNormAct2d", "FrozenBatchNorm2d"}
_LAYERS = (
    nn.modules.conv._ConvNd,
    nn.modules.batchnorm._NormBase,
    nn.Linear,
    nn.GroupNorm,
    nn.LayerNorm,
    Chooser,
    *PIECES,
)


def library_name(module: nn.Module) -> str | None:
    """The name of the module's class, if that is timm's or torchvision's."""
    library = type(module).__module__.partition(".")[0]
    return type(module).__name__ if library in ("timm", "torchvision") else None


def holds_only_vectors(module: nn.Module) -> bool:
    """Say whether a module might be a hand-written norm: it has a few values for each channel."""
    tensors = [*module.parameters(), *module.buffers()]
    lengths = {tensor.numel() for tensor in tensors} - {1}
    flat = all(tensor.numel() == max(tensor.shape, default=1) for tensor in tensors)
    return flat and len(lengths) == 1 and next(module.children(), None) is None


def _timm_forbids_tracing(module: nn.Module) -> bool:
    if library_name(module) is None:
        return False
    from timm.layers import is_notrace_module  # seconds that other models need not wait for

    return bool(is_notrace_module(type(module)))


class _Tracer(fx.Tracer):
    def is_leaf_module(self, m: nn.Module, module_qualified_name: str) -> bool:
        return (
            isinstance(m, _LAYERS)
            or holds_only_vectors(m)
            or library_name(m) in CHANNELWISE | NORMS
            or _timm_forbids_tracing(m)
            or super().is_leaf_module(m, module_qualified_name)
        )

    def create_args_for_root(
        self, root_fn: Callable[..., Any], is_module: bool, concrete_args: Any = None
    ) -> tuple[Callable[..., Any], list[Any]]:
        """The model is called with one input, and its other arguments keep their defaults."""
        return root_fn, [self.root, self.create_proxy("placeholder", "images", (), {})]


def trace(model: nn.Module, *, training: bool = False) -> fx.Graph:
    modes = {layer: layer.training for layer in model.modules()}
    try:
        return _Tracer().trace(model.train(training))
    except Exception as error:  # the user's own code, run on symbols
        raise ModelError(
            f"The model cannot be traced {'in training mode ' * training}({gist(error)}); make "
            "its forward() take one tensor, and not branch or loop on any tensor's values or shape."
        ) from error
    finally:
        for layer, mode in modes.items():
            layer.training = mode


def depends_on_mode(model: nn.Module) -> bool:
    """Whether the model runs other code in training, such as an auxiliary head."""
    return str(trace(model)) != str(trace(model, training=True))
