"""`--plot`: the trials of `--fastest`, speed against loss."""

from __future__ import annotations

import importlib.util
import io
from collections.abc import Sequence
from pathlib import Path

from ..errors import OptionError
from ..search.contest import Standings
from ..storage import write_atomically

_FORMATS = ("svg", "png", "pdf")
_COLOURS = {"shipped": "#1f6fb2", "slower": "#8a919a", "too lossy": "#c8443c", "offered": "#d9a021"}


def check_plot(path: Path) -> None:
    if path.suffix.lower()[1:] not in _FORMATS:
        raise OptionError(f"--plot writes {', '.join(_FORMATS)}; end its name with one of them")
    if importlib.util.find_spec("matplotlib") is None:
        raise OptionError("--plot needs matplotlib; install optimize-model[plot]")


def write_plot(path: Path, searches: Sequence[tuple[str, Standings]]) -> None:
    """A panel for each export. Names come from files, so none is read as TeX."""
    from matplotlib import rc_context
    from matplotlib.figure import Figure

    with rc_context({"text.parse_math": False, "svg.hashsalt": "plot"}):
        figure = Figure(figsize=(7, 4.2 * len(searches)), layout="constrained")
        for axes, (title, standings) in zip(figure.subplots(len(searches), squeeze=False)[:, 0], searches):
            points = [(trial, trial.share, trial.speed) for trial in standings.trials]
            for trial, share, speed in points:
                if share is not None and speed is not None and trial.outcome != "offered":
                    axes.scatter(share, speed, color=_COLOURS[trial.outcome], label=trial.outcome, zorder=2)
                    axes.annotate(trial.name, (share, speed), (5, 4), textcoords="offset points", fontsize=8)
            axes.axvline(1, color="black", linewidth=0.6, linestyle="--", label="the bound")
            axes.set_xscale("symlog", linthresh=1)
            axes.xaxis.set_major_formatter("{x:g}")
            axes.margins(0.15)
            bound = f" ({standings.bounds[0]})" if standings.bounds else ""
            axes.set(
                title=title, xlabel=f"loss as a share of the bound{bound}", ylabel="speed relative to the original"
            )
            axes.set_xlim(left=-0.05)
            labelled = dict(zip(*axes.get_legend_handles_labels()[::-1]))
            axes.legend(labelled.values(), labelled.keys(), frameon=False)
        figure.savefig(picture := io.BytesIO(), format=path.suffix.lower()[1:])
    write_atomically(path, picture.getvalue())
