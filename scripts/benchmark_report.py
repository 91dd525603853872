"""The benchmark's results, as a Markdown table and as a chart."""

from dataclasses import dataclass
from pathlib import Path

from contenders import OURS, TUNED


@dataclass
class Outcome:
    speedup: float | None = None  # the original's time over this one's, median of the rounds
    quartiles: tuple[float, float] | None = None
    milliseconds: float | None = None
    difference: float | None = None
    loss: str = ""  # in the task's terms
    fault: str = ""
    cause: str = ""


@dataclass
class Row:
    workload: str
    original_milliseconds: float
    outcomes: dict[str, Outcome]


def contender_names(rows: list[Row]) -> list[str]:
    return list(dict.fromkeys(name for row in rows for name in row.outcomes))


def markdown_table(rows: list[Row]) -> str:
    def cell(outcome: Outcome | None) -> str:
        if outcome is None:
            return ""
        return outcome.fault or ", ".join(filter(None, [f"{outcome.speedup:.2f}x", outcome.loss]))

    names = contender_names(rows)
    lines = [["Workload", "Original", *names], ["---", *["---:"] * (1 + len(names))]]
    for row in rows:
        lines.append([row.workload, f"{row.original_milliseconds:.1f} ms", *(cell(row.outcomes.get(n)) for n in names)])
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def draw_chart(rows: list[Row], path: Path) -> None:
    """Ours beside the fastest peer whose output is right."""
    from matplotlib import rc_context
    from matplotlib.figure import Figure

    ours = [row.outcomes[OURS].speedup or 0 for row in rows]
    peers = [name for name in contender_names(rows) if name not in (OURS, TUNED)]
    best = [max((o.speedup or 0 for name, o in row.outcomes.items() if name in peers), default=0) for row in rows]
    series = [(OURS, ours, "#1f6fb2", -0.2)]
    if peers:
        series.append((peers[0] if len(peers) == 1 else " or ".join(peers), best, "#b4b9c0", 0.2))
    figure = Figure(figsize=(9, 1.2 + 0.42 * len(rows)), layout="constrained")
    axes = figure.subplots()
    for label, speedups, color, offset in series:
        bars = axes.barh([i + offset for i in range(len(rows))], speedups, 0.38, label=label, color=color)
        axes.bar_label(bars, [f"{s:.2f}x" if s else "" for s in speedups], padding=3, fontsize=8)
    axes.axvline(1, color="black", linewidth=0.6, zorder=0)
    axes.set_yticks(range(len(rows)), [row.workload.replace(" --", "\n--", 1) for row in rows], fontsize=9)
    axes.set(xlabel="speed relative to the original (higher is faster)", ylim=(len(rows) - 0.4, -0.6))
    axes.margins(x=0.08)
    axes.spines[["top", "right"]].set_visible(False)
    figure.legend(loc="outside upper center", ncols=2, frameon=False)
    with rc_context({"svg.fonttype": "none", "svg.hashsalt": "benchmark"}):
        figure.savefig(path, metadata={"Date": None})
