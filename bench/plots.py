"""Draws the suites' rows."""

from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import matplotlib as mpl
from matplotlib.axes import Axes
from matplotlib.figure import Figure

Rows = Sequence[Mapping[str, Any]]

OURS, PEER, OTHER_PEER, LIMIT = "#0072b2", "#d55e00", "#e69f00", "#999999"


def _panels(rows: Rows, title: str, draw: Callable[[Axes, Rows], None]) -> Figure:
    """One for each link."""
    links = list(dict.fromkeys(row["link"] for row in rows))
    across = min(len(links), 2)
    down = -(-len(links) // across)
    figure = Figure(figsize=(max(4.8 * across, 7), 2.5 * down + 0.7), layout="constrained")
    for place, link in enumerate(links, start=1):
        axes = figure.add_subplot(down, across, place)
        own = [row for row in rows if row["link"] == link]
        draw(axes, own)
        axes.set_title(f"{link} ({own[0]['note']})" if own[0]["note"] else link)
    figure.suptitle(title)
    figure.legend(*axes.get_legend_handles_labels(), loc="outside lower center", ncols=4, frameon=False)
    return figure


def _speed_bars(axes: Axes, rows: Rows, colours: Mapping[str, str], base: str) -> None:
    """Each model's speeds, over that of `base`. A contender's columns are `NAME ms`, and perhaps `NAME ±%`."""
    names = [name for name in colours if any(row[f"{name} ms"] for row in rows)]
    width = 0.8 / len(names)
    for place, name in enumerate(names):
        shown = {model: row for model, row in enumerate(rows) if row[f"{name} ms"]}
        speeds = [row[f"{base} ms"] / row[f"{name} ms"] for row in shown.values()]
        errors = [speed * row.get(f"{name} ±%", 0) / 100 for speed, row in zip(speeds, shown.values(), strict=True)]
        positions = [model - 0.4 + (place + 0.5) * width for model in shown]
        bars = axes.bar(positions, speeds, width, yerr=errors, color=colours[name], label=name, error_kw={"lw": 0.7})
        if colours[name] == OURS:
            axes.bar_label(bars, fmt="{:.1f}×", fontsize=8, color=OURS, fontweight="bold")
    axes.set_xticks(range(len(rows)), [row["model"] for row in rows])
    axes.set_ylabel(f"speed, {base} = 1")
    axes.margins(y=0.12)


def _steps(rows: Rows) -> Figure:
    colours = {"Horovod": OTHER_PEER, "DDP": PEER, "Poseidon": OURS, "no exchange": LIMIT}
    title = f"PyTorch steps a second on {rows[0]['workers']} workers (higher is better)"
    return _panels(rows, title, lambda axes, own: _speed_bars(axes, own, colours, "DDP"))


def _ablation(rows: Rows) -> Figure:
    colours = {"servers alone": PEER, "with overlap": OTHER_PEER, "with the hybrid": OURS, "no exchange": LIMIT}
    return _panels(rows, "What each idea adds", lambda axes, own: _speed_bars(axes, own, colours, "servers alone"))


def _exchanges(rows: Rows) -> Figure:
    def draw(axes: Axes, own: Rows) -> None:
        for name, colour in {"MPI_Allreduce": PEER, "ncclAllReduce": PEER, "Poseidon": OURS, "limit": LIMIT}.items():
            if own[0].get(f"{name} ms"):
                rates = [row["KiB"] * 1024 * 8 / row[f"{name} ms"] / 1e6 for row in own]
                style = "--" if name == "limit" else ".-"
                axes.plot([row["KiB"] for row in own], rates, style, color=colour, label=name)
        axes.set_xscale("log")
        axes.set_xticks([4, 64, 1024, 16 << 10, 256 << 10], ["4 KiB", "64 KiB", "1 MiB", "16 MiB", "256 MiB"])
        axes.minorticks_off()
        axes.set_ylim(bottom=0)
        axes.set_ylabel("Gbit/s of tensor")

    return _panels(rows, "One allreduce (higher is better)", draw)


def _loss(rows: Rows) -> Figure:
    def draw(axes: Axes, own: Rows) -> None:
        for row in own:
            style = "-" if row["contender"].startswith("Poseidon") else "--"
            axes.plot(*zip(*row["curve"], strict=True), style, linewidth=1, label=row["contender"])
        axes.set(xscale="log", xlabel="seconds", ylabel="training loss")
        axes.xaxis.set_major_formatter("{x:g}")

    figure = _panels(rows, "A small language model (lower and further left is better)", draw)
    figure.set_figheight(figure.get_figheight() + 1.5)
    return figure


def _prediction(rows: Rows) -> Figure:
    figure = Figure(figsize=(6, 3.6), layout="constrained")
    axes = figure.add_subplot(
        title="Predicted, not measured: VGG19-22K at 10 Gbit/s", xlabel="hosts", ylabel="speed-up"
    )
    hosts = [row["hosts"] for row in rows]
    axes.loglog(hosts, hosts, "--", color=LIMIT, label="linear", base=2)
    axes.plot(hosts, [row["predicted speed-up"] for row in rows], ".-", color=OURS, label="Poseidon")
    axes.plot(hosts, [row["by allreduce alone"] for row in rows], ".-", color=PEER, label="allreduce alone")
    for axis in (axes.xaxis, axes.yaxis):
        axis.set_major_formatter("{x:g}")
    axes.legend(frameon=False)
    return figure


PLOTS = {"steps": _steps, "ablation": _ablation, "exchanges": _exchanges, "prediction": _prediction, "loss": _loss}


def save(draw: Callable[[Rows], Figure], rows: Rows, path: Path) -> None:
    style = {"font.size": 9, "axes.spines.top": False, "axes.spines.right": False}
    with mpl.rc_context(style | {"svg.fonttype": "none", "svg.hashsalt": path.name}):
        draw(rows).savefig(path, metadata={"Date": None, "Creator": None})
