"""NNCodec, the software of ISO/IEC 15938-17, on timm's own weights. The graph is not counted."""

import contextlib
import copy
import io
from functools import cached_property, partial

import numpy as np
import timm
import torch
from nncodec import nnc
from nncodec.nnc_core.nnr_model import ModelExecute
from torch.func import functional_call

from benchmarks.peers.codecs import Entry
from benchmarks.pretrained import MODELS, tensor

# `bnf` folds batch norm into a scale for each channel, `lsa` trains those scales and `fine_tune`
# the biases. With `folded`, the weights take the scales before NNCodec sees them, which keeps
# ResNet-50's dead channels from blowing up. These settings are NNCodec's best: with fewer of the
# tools, the same step gave about the same size and more drift.
TUNED = "bnf lsa fine_tune"
SETTINGS = {
    "resnet18": [(-28, TUNED), (-25, TUNED), (-22, TUNED)],
    "resnet50": [(-32, TUNED), (-37, f"folded {TUNED}"), (-33, f"folded {TUNED}")],
    "mobilenetv2": [(-40, TUNED), (-36, "bnf lsa"), (-32, TUNED)],
}
ALWAYS = {"use_dq": True, "opt_qp": True}  # a trellis, and its own rule for each tensor's step
FOLDED_QP = -52  # for scales and biases; unfolded variances need the default
BATCH, EPOCHS, RATE = 16, 2, 1e-3
SCALING = "_scaling"  # NNCodec finds a weight's scales by this suffix
BATCH_NORM = {"weight": "gamma", "bias": "beta", "running_mean": "mean", "running_var": "var"}
IDENTITY = {"bn.gamma": 1, "bn.mean": 0, "bn.var": 1 - 1e-5}


def nncodec(subject):
    def encode(qp, tools, path):
        path.write_bytes(network.compress(qp, tools.split()))

    def decode(path):
        return network.decompress(path.read_bytes())

    def answers(path):
        return network.answers(path.read_bytes(), subject.validation.files)

    network = Network(MODELS[subject.name], subject.samples())
    for qp, tools in SETTINGS[subject.name]:
        yield Entry("NNCodec", f"qp {qp} {tools}", partial(encode, qp, tools), decode, answers)


class Network(ModelExecute):
    """`samples` are what NNCodec's tools may train on."""

    def __init__(self, name, samples):
        self._module = timm.create_model(name, pretrained=True).eval().requires_grad_(False)
        self._state = {name: t for name, t in self._module.state_dict().items() if t.ndim}
        self._blocks, self._types = _blocks(self._module)
        self._samples = torch.from_numpy(samples)

    @cached_property
    def _teacher(self):
        return torch.cat([self._logs({}, batch) for batch in self._samples.split(BATCH)])

    def compress(self, qp, tools):
        state = self._folded() if "folded" in tools else self._state
        parameters = {name: np.array(values) for name, values in state.items()}
        for block in dict.fromkeys(self._blocks.values()):
            name = f"{block}.weight"
            parameters[name + SCALING] = np.ones(len(parameters[name]), np.float32)
        options = ALWAYS | {tool: True for tool in tools if tool != "folded"}
        options |= {"nonweight_qp": FOLDED_QP} if "bnf" in tools else {}
        with contextlib.redirect_stdout(io.StringIO()):
            return nnc.compress(
                parameters,
                None,
                qp,
                block_id_and_param_type=self._structure(),
                model_executer=self,
                return_bitstream=True,
                **options,
            )

    def decompress(self, stream):
        with contextlib.redirect_stdout(io.StringIO()):
            return nnc.decompress(bytearray(stream), self._structure(), reconstruct_lsa=True)

    def answers(self, stream, files):
        state = {name: torch.from_numpy(values) for name, values in self.decompress(stream).items()}
        for block in set(self._blocks.values()):
            if (bias := state.pop(f"{block}.weight.bias", None)) is not None:
                state |= self._adding(block, bias)
        batches = (files[start : start + BATCH] for start in range(0, len(files), BATCH))
        logs = [self._logs(state, torch.from_numpy(np.stack([*map(tensor, b)]))) for b in batches]
        return torch.cat(logs).double().numpy()

    def tune_model(self, parameters, param_types, lsa_flag, ft_flag, **_):
        """Distil the original into the scales and biases, which lowers the very drift judged."""
        state = {name: torch.tensor(parameters[name]) for name in self._state}
        kinds = {name: param_types[name] for name in state}
        scales = {n: torch.ones(len(state[n])) for n in state if lsa_flag and kinds[n] == "weight"}
        biases = {n: state[n] for n in state if ft_flag and kinds[n] in ("bias", "bn.beta")}
        trained = [each.requires_grad_() for each in (*scales.values(), *biases.values())]
        order = torch.Generator().manual_seed(0)
        epochs = [torch.randperm(len(self._samples), generator=order) for _ in range(EPOCHS)]
        batches, optimiser = torch.cat(epochs).split(BATCH), torch.optim.Adam(trained, RATE)
        schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimiser, len(batches))
        for batch in batches:
            scaled = {name: _scaled(state[name], scale) for name, scale in scales.items()}
            logs = self._logs(state | scaled, self._samples[batch])
            optimiser.zero_grad()
            (self._teacher[batch].exp() * -logs).sum(1).mean().backward()
            optimiser.step()
            schedule.step()
        return (
            {name + SCALING: scale.detach().numpy() for name, scale in scales.items()},
            {name: bias.detach().numpy() for name, bias in biases.items()},
        )

    def has_tune_lsa(self):
        return True

    def has_eval(self):
        return False

    has_tune_ft, has_test = has_tune_lsa, has_eval

    def _logs(self, state, samples):
        samples = samples.contiguous(memory_format=torch.channels_last)
        return functional_call(self._module, state, samples).log_softmax(1)

    def _structure(self):
        return copy.deepcopy({"block_identifier": self._blocks, "parameter_type": self._types})

    def _norm(self, block):
        """The names of its batch norm's tensors, by their types."""
        types = {self._types[name]: name for name in self._blocks if self._blocks[name] == block}
        return {kind: name for kind, name in types.items() if kind.startswith("bn.")}

    def _adding(self, block, bias):
        """A batch norm that only adds `bias`."""
        return {
            name: torch.full_like(bias, IDENTITY[kind]) if kind in IDENTITY else bias
            for kind, name in self._norm(block).items()
        }

    def _folded(self):
        state = dict(self._state)
        for block in set(self._blocks.values()):
            if norm := {kind: state[name] for kind, name in self._norm(block).items()}:
                scale = norm["bn.gamma"] / torch.sqrt(norm["bn.var"] + 1e-5)
                state[f"{block}.weight"] = _scaled(state[f"{block}.weight"], scale)
                state |= self._adding(block, norm["bn.beta"] - scale * norm["bn.mean"])
        return state


def _scaled(weights, scales):
    return weights * scales.reshape(-1, *[1] * (weights.ndim - 1))


def _blocks(network):
    """Each layer goes with the next batch norm, which is how these models list their modules."""
    blocks, types, block = {}, {}, None
    for prefix, module in network.named_modules():
        if isinstance(module, torch.nn.Conv2d | torch.nn.Linear):
            block, own = prefix, {name: name for name, _ in module.named_parameters()}
            own["weight" + SCALING] = "weight.ls"
        elif isinstance(module, torch.nn.BatchNorm2d):
            own = {name: f"bn.{kind}" for name, kind in BATCH_NORM.items()}
        else:
            continue
        for name, kind in own.items():
            blocks[f"{prefix}.{name}"], types[f"{prefix}.{name}"] = block, kind
    return blocks, types
