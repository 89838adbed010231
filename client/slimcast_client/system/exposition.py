"""Metrics in Prometheus's text format."""

from __future__ import annotations

from typing import Dict, Iterable, Mapping, Optional, Tuple

from slimcast_client.system.terminal import printable


class Exposition:
    """Collects samples in any order. A name that ends in `_total` is a counter's."""

    def __init__(self, prefix: str, help_texts: Mapping[str, str]) -> None:
        self._prefix, self._help = prefix, help_texts
        self._kinds = {
            name: "counter" if name.endswith("_total") else "gauge" for name in help_texts
        }
        self._samples: Dict[str, Dict[str, float]] = {name: {} for name in help_texts}

    def add(self, name: str, value: Optional[float], /, **labels: Optional[str]) -> None:
        """A value or a label that is not known is left out."""
        if value is not None:
            self._put(name, "", value, labels)

    def add_histogram(
        self,
        name: str,
        at_most: Iterable[Tuple[float, int]],
        count: int,
        total: float,
        **labels: str,
    ) -> None:
        """`at_most` is each bucket's upper bound, with the number of values up to it."""
        self._kinds[name] = "histogram"
        for bound, counted in at_most:
            self._put(name, "_bucket", counted, {**labels, "le": f"{bound:.3g}"})
        self._put(name, "_bucket", count, {**labels, "le": "+Inf"})
        self._put(name, "_sum", total, labels)
        self._put(name, "_count", count, labels)

    def _put(self, name: str, end: str, value: float, labels: Mapping[str, Optional[str]]) -> None:
        """A scrape fails on a repeated series, so where two texts print alike the first stays."""
        pairs = ",".join(f'{key}="{_escaped(text)}"' for key, text in labels.items() if text)
        self._samples[name].setdefault(f"{self._prefix}_{name}{end}{{{pairs}}}", value)

    def __str__(self) -> str:
        lines = []
        for name, samples in self._samples.items():
            if samples:
                lines.append(f"# HELP {self._prefix}_{name} {self._help[name]}")
                lines.append(f"# TYPE {self._prefix}_{name} {self._kinds[name]}")
                lines += (f"{series} {value:.16g}" for series, value in samples.items())
        return "".join(f"{line}\n" for line in lines)


def _escaped(text: str) -> str:
    return printable(text).replace("\\", "\\\\").replace('"', '\\"')
