"""Drift against size, for each model."""

import matplotlib
from matplotlib.figure import Figure

TITLES = {"resnet18": "ResNet-18", "resnet50": "ResNet-50", "mobilenetv2": "MobileNetV2"}
STYLES = {
    "Slimcast": {"color": "#0a64c8", "marker": "o", "linewidth": 2.5},
    "NNCodec": {"color": "#d9730d", "marker": "s"},
    "ONNX Runtime int8": {"color": "#2b8a3e", "marker": "^"},
    "ZipNN": {"color": "#9c36b5", "marker": "D"},
    "zstd": {"color": "#555555", "marker": "x"},
}


def plot(results, path):
    figure = Figure((9.6, 3.1), layout="constrained")
    panels = figure.subplots(1, len(results), sharey=True, squeeze=False)[0]
    for panel, (name, entries) in zip(panels, results.items(), strict=True):
        for codec, style in STYLES.items():
            points = [(e["ratio"], e["drift"]) for e in entries if e["codec"] == codec]
            panel.plot(*zip(*_best(points), strict=True), label=codec, markersize=5, **style)
        panel.set(title=TITLES[name], xlabel="times smaller", xlim=(0, None))
        panel.spines[["top", "right"]].set_visible(False)
        panel.grid(alpha=0.25)
    panels[0].set_ylabel("drift, nats (lower is better)")
    labels = panels[0].get_legend_handles_labels()
    figure.legend(*labels, loc="outside upper center", ncols=len(STYLES), frameon=False)
    with matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": "peers"}):
        figure.savefig(path, metadata={"Date": None})


def _best(points):
    """The lossy ones, if there are any, that no other beats in both size and drift."""
    points = [point for point in points if point[1] > 0] or points
    return sorted(p for p in points if not any(r >= p[0] and d < p[1] for r, d in points))
