"""Train the detectors that benchmarks.patches packs, with Ultralytics' own trainer.

    python -m benchmarks.retraining_yolo yolov8n.onnx COCO OUT

COCO holds names.txt, and calibration/ and validation/ with images/ and labels/. v1 is YOLOv8n
fine-tuned for three classes on calibration/. v2 trains v1 further with half of validation/ added,
and v3 trains v2 further with a fourth class. The other half is left in OUT/test, for measuring.
It needs `pip install ultralytics`, which is AGPL and no dependency of Slimcast.
"""

import argparse
import json
import shutil
from pathlib import Path

import numpy as np
import onnx
import torch
from PIL import Image
from ultralytics import YOLO
from ultralytics.nn.modules import Conv
from ultralytics.nn.tasks import DetectionModel

CLASSES = ("person", "car", "chair", "bottle")
SIDE, BATCH, EPOCHS = 256, 8, 3
RATE = 2e-4  # the trainer's own choice, 0.0014, ruins the detector in so few steps
HEAD_WIDTH = 64  # that Ultralytics gives the class branch for up to 64 classes


def narrowed(tensors, classes):
    """Keep these classes' outputs, and the strongest of the channels that lead to them."""
    for scale in range(3):
        kept = torch.tensor(classes)
        for layer in ("2", "1.conv", "0.conv"):
            weight, bias = (f"model.22.cv3.{scale}.{layer}.{each}" for each in ("weight", "bias"))
            tensors[weight], tensors[bias] = tensors[weight][kept], tensors[bias][kept]
            if layer != "0.conv":
                kept = tensors[weight].square().sum((0, 2, 3)).topk(HEAD_WIDTH).indices
                tensors[weight] = tensors[weight][:, kept]
    return tensors


def from_onnx(path, photos, names, classes):
    """Load an export into the network. Batch norm was folded, so it gets the photos' statistics."""
    arrays = {t.name: onnx.numpy_helper.to_array(t) for t in onnx.load(path).graph.initializer}
    tensors = {name: torch.tensor(array) for name, array in arrays.items()}
    tensors = narrowed(tensors, [names.index(each) for each in classes])
    model = YOLO("yolov8n.yaml")
    model.model = DetectionModel("yolov8n.yaml", nc=len(classes))
    model.model.names = dict(enumerate(classes))
    model.model.load_state_dict(tensors, strict=False)

    def unfold(block, bias):
        def hook(_, inputs):
            conv, norm = block.conv, block.bn
            kernels = conv.weight.flatten(1)
            scale = (kernels.norm(dim=1) * 3**0.5).clamp(1e-6)  # to a new layer's size
            conv.weight /= scale[:, None, None, None]
            norm.running_var[:], norm.running_mean[:] = torch.var_mean(conv(*inputs), (0, 2, 3))
            norm.weight[:] = scale * (norm.running_var + norm.eps).sqrt()
            norm.bias[:] = scale * norm.running_mean + bias

        return block.register_forward_pre_hook(hook)

    blocks = [(name, each) for name, each in model.model.named_modules() if isinstance(each, Conv)]
    hooks = [unfold(block, tensors[f"{name}.conv.bias"]) for name, block in blocks]
    pixels = np.stack([Image.open(each).convert("RGB").resize((SIDE, SIDE)) for each in photos])
    with torch.no_grad():
        model.model.eval()(torch.tensor(pixels).permute(0, 3, 1, 2) / 255)
    for hook in hooks:
        hook.remove()
    return model


def data_set(folder, photos, names, classes):
    """Copy the photos, with only these classes' boxes. Return the data set's YAML file."""
    numbers = {str(names.index(name)): str(number) for number, name in enumerate(classes)}
    for part in ("images", "labels"):
        (folder / part).mkdir(parents=True, exist_ok=True)
    for photo in photos:
        shutil.copyfile(photo, folder / "images" / photo.name)
        labels = photo.parents[1] / "labels" / f"{photo.stem}.txt"
        boxes = map(str.split, labels.read_text().splitlines() if labels.exists() else ())
        kept = [" ".join([numbers[kind], *box]) for kind, *box in boxes if kind in numbers]
        (folder / "labels" / labels.name).write_text("\n".join(kept))
    settings = {"train": "images", "val": "../test/images", "names": list(classes)}
    (folder / "data.yaml").write_text(json.dumps({"path": str(folder), **settings}))
    return folder / "data.yaml"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    for name in ("model", "coco", "out"):
        parser.add_argument(name, type=lambda text: Path(text).resolve())
    args = parser.parse_args()
    names = (args.coco / "names.txt").read_text().splitlines()
    first, rest = (
        sorted(args.coco.glob(f"{part}/images/*")) for part in ("calibration", "validation")
    )
    weights = args.out / "pretrained.pt"
    args.out.mkdir(parents=True, exist_ok=True)
    from_onnx(args.model, first[:32], names, CLASSES[:3]).save(weights)
    for release, photos, classes in (
        ("v1", first, CLASSES[:3]),
        ("v2", first + rest[::2], CLASSES[:3]),
        ("v3", first + rest[::2], CLASSES),
    ):
        data_set(args.out / "test", rest[1::2], names, classes)
        model = YOLO(weights)
        # So few photos make few steps, so each batch is a step and there is no warm-up.
        model.train(
            data=data_set(args.out / f"{release}-data", photos, names, classes),
            project=args.out,
            name=release,
            epochs=EPOCHS,
            optimizer="AdamW",
            lr0=RATE,
            imgsz=SIDE,
            batch=BATCH,
            nbs=BATCH,
            warmup_epochs=0,
            device="cpu",
            val=False,
            plots=False,
            exist_ok=True,
        )
        weights = args.out / release / "weights" / "last.pt"
        exported = YOLO(weights).export(format="onnx", imgsz=SIDE, simplify=False)
        shutil.move(exported, args.out / f"{release}.onnx")
    shutil.rmtree(args.out / "test" / "labels")  # which have a class that v1 and v2 lack


if __name__ == "__main__":
    main()
