"""Patch sizes after retraining ResNet-18, and drift over successive updates.

Run `make bench` first, for the first release. The retraining uses the validation images' labels,
on one half of them; drift is measured on the other half.
"""

import numpy as np
import timm
import torch
from pretrained import MODELS, Validation, drift, parser, rebuilt, tensor

from slimcast_server.packing import inspect, pack
from slimcast_server.training.sources.torch.export import export_onnx

STEPS, BATCH = 20, 8


def retrain(network, parameters, rate, data, seed):
    """Batch norm's statistics stay frozen, as is usual with small batches."""
    rng = np.random.default_rng(seed)
    network.eval().requires_grad_(False)
    optimiser = torch.optim.SGD([p.requires_grad_() for p in parameters], rate, momentum=0.9)
    for _ in range(STEPS):
        chosen = rng.choice(len(data.files), BATCH, replace=False)
        images = torch.from_numpy(np.stack([tensor(data.files[index]) for index in chosen]))
        labels = torch.from_numpy(data.labels[chosen])
        optimiser.zero_grad()
        torch.nn.functional.cross_entropy(network(images), labels).backward()
        optimiser.step()


def main():
    arguments = parser(__doc__)
    arguments.add_argument("--updates", type=int, default=10)
    args = arguments.parse_args()
    training, held_out = (Validation(args.data / "validation") for _ in range(2))
    for half, part in enumerate((training, held_out)):
        part.files, part.labels = part.files[half::2], part.labels[half::2]
    first = args.work / "resnet18.slim"
    head = next(layer for layer in inspect(first).layers if layer.name.startswith("fc."))

    def release(label, network, base, before):
        model, package = args.work / "retrained.onnx", args.work / f"{label.replace(' ', '-')}.slim"
        export_onnx(network, torch.randn(2, 3, 224, 224), model, force=True)
        packed = pack(model, package, data=args.data / "calibration", base=base)
        logs = held_out.log_probabilities(model.read_bytes())
        print(
            f"| {label} | {drift(before, logs):.3f} | {packed.bytes / 1e6:.2f} MB "
            f"| {packed.patch_bytes / 1e3:.0f} kB | {packed.patch_bytes / packed.bytes:.1%} "
            f"| {drift(logs, held_out.log_probabilities(rebuilt(package))):.4f} |",
            flush=True,
        )
        return package, logs

    original = held_out.log_probabilities((args.work / "resnet18.onnx").read_bytes())
    start = drift(original, held_out.log_probabilities(rebuilt(first)))
    print(f"The first release drifts by {start:.4f}; its last layer is {head.share:.1%} of it.")
    print("| update | KL from the model before | package | patch | share | drift |")
    print("|---" * 6 + "|")
    network = timm.create_model(MODELS["resnet18"], pretrained=True)
    retrain(network, network.fc.parameters(), 0.5, training, 0)
    release("last layer", network, first, original)

    network, base, before = timm.create_model(MODELS["resnet18"], pretrained=True), first, original
    for update in range(1, args.updates + 1):
        retrain(network, network.parameters(), 1e-3, training, update)
        base, before = release(f"all layers {update}", network, base, before)


if __name__ == "__main__":
    main()
