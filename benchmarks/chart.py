"""Draw the results that `make bench ARGS="--json FILE"` wrote."""

from __future__ import annotations

import argparse
import json
from pathlib import Path

import matplotlib.pyplot as plt
import numpy as np

SERIES = {  # For each bar, its colour and the engines whose best it shows.
    "Stridewise": ("#d1495b", ["stridewise"]),
    "OpenVINO": ("#00798c", ["openvino"]),
    "ONNX Runtime": ("#66a5ad", ["onnxruntime", "onnxruntime-fused"]),
    "Inductor": ("#8d96a3", ["inductor"]),
    "eager": ("#c9ced6", ["eager"]),
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("results", type=Path)
    parser.add_argument("picture", type=Path, help="an .svg or a .png")
    options = parser.parse_args()
    races = json.loads(options.results.read_text())["workloads"]

    def speeds(engines: list[str]) -> np.ndarray:
        counted = (
            [race[e] for e in engines if race.get(e, {}).get("counts")] for race in races.values()
        )
        return np.array(
            [max((1 / r["median_seconds"] for r in each), default=0) for each in counted]
        )

    ours, *peers = (speeds(engines) for _, engines in SERIES.values())
    best = np.max(peers, axis=0)
    plt.rcParams["svg.fonttype"] = "none"
    figure, axes = plt.subplots(figsize=(10, 3.6), layout="constrained")
    for i, ((name, (colour, _)), speed) in enumerate(zip(SERIES.items(), [ours, *peers])):
        bars = axes.bar(
            np.arange(len(races)) + (i - 2) * 0.17, speed / best, 0.17, label=name, color=colour
        )
        if speed is ours:
            axes.bar_label(bars, fmt="%.2f", fontsize=8)
    axes.axhline(1, color="black", linewidth=0.5)
    axes.set_xticks(range(len(races)), [name.replace("-", "\n") for name in races], fontsize=9)
    axes.set_ylabel("speed over the fastest peer's")
    axes.spines[["top", "right"]].set_visible(False)
    figure.legend(loc="outside upper center", ncols=len(SERIES), frameon=False)
    figure.savefig(options.picture, metadata={"Date": None, "Creator": None})


if __name__ == "__main__":
    main()
