"""Loss against size, for each model."""

import json

import matplotlib
from matplotlib.figure import Figure

# Each panel's title, and the figure that it shows.
PANELS = {
    "yolov8n-320": ("YOLOv8n, a detector", "agreement"),
    "resnet18": ("ResNet-18", "drift"),
    "mobilenetv2": ("MobileNetV2", "drift"),
}
AXES = {"agreement": "points of agreement lost", "drift": "drift, nats"}
STYLES = {
    "Slimcast": {"color": "#0a64c8", "marker": "o", "linewidth": 2.5},
    "NNCodec": {"color": "#d9730d", "marker": "s"},
    "int8": {"color": "#2b8a3e", "marker": "^"},
    "ZipNN": {"color": "#9c36b5", "marker": "D"},
    "zstd": {"color": "#555555", "marker": "x"},
}


def add_to_plot(name, entries, work):
    """Keep one model's results beside the others', and draw all that have a panel."""
    kept = work / "peers.json"
    results = {**(json.loads(kept.read_text()) if kept.exists() else {}), name: entries}
    kept.write_text(json.dumps(results, indent=1))
    if name in PANELS:
        plot({each: results[each] for each in PANELS if each in results}, work / "peers.svg")
        print(f"\nThe plot is {work / 'peers.svg'}.")


def plot(results, path):
    figure, lines = Figure((9.6, 3.1), layout="constrained"), {}
    panels = figure.subplots(1, len(results), squeeze=False)[0]
    for panel, (name, entries) in zip(panels, results.items(), strict=True):
        title, shown = PANELS[name]
        for codec, style in STYLES.items():
            if points := [(e["ratio"], _loss(e, shown)) for e in entries if e["codec"] == codec]:
                (lines[codec],) = panel.plot(*zip(*_best(points), strict=True), ms=5, **style)
        panel.set(title=title, xlabel="times smaller", ylabel=AXES[shown], xlim=(0, None))
        panel.spines[["top", "right"]].set_visible(False)
        panel.grid(alpha=0.25)
    options = {"loc": "outside upper center", "ncols": len(lines), "frameon": False}
    figure.legend(lines.values(), lines, title="Lower and further right is better", **options)
    with matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": "peers"}):
        figure.savefig(path, metadata={"Date": None})


def _loss(entry, shown):
    return 100 * (1 - entry[shown]) if shown == "agreement" else entry[shown]


def _best(points):
    """The lossy ones, if there are any, that no other beats in both size and loss."""
    points = [point for point in points if point[1] > 0] or points
    return sorted({p for p in points if not any(r >= p[0] and d < p[1] for r, d in points)})
