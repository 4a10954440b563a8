"""The results as Markdown tables and as a chart."""

import statistics
from pathlib import Path

from matplotlib import rc_context
from matplotlib.figure import Figure

from benchmarks.peers.results import COMPARISONS, ENDSTOP, ENDSTOP_INT8, Cells, median_of, ratios
from benchmarks.peers.workloads import CONCURRENCIES

_COLUMNS = {
    "Tokens a reply": ("tokens_per_reply", ".0f"),
    "Output tokens/s": ("tokens_per_s", ".0f"),
    "Valid replies/s": ("valid_per_s", ".2f"),
    "First token p50, ms": ("first_token_p50_ms", ".0f"),
    "p99": ("first_token_p99_ms", ".0f"),
    "PSS, GiB": ("memory_gib", ".2f"),
}
_OUR_COLOURS = {ENDSTOP: "#1f6fd0", ENDSTOP_INT8: "#7fb2ee"}


def tables(cells: Cells) -> str:
    sections = ["## Ratios", _ratio_table(cells)]
    for model in _distinct(cells, 0):
        rows = []
        for (_, workload, concurrency, name), rounds in sorted(item for item in cells.items() if item[0][0] == model):
            medians = ((median_of(rounds, field), form) for field, form in _COLUMNS.values())
            figures = ["" if median is None else format(median, form) for median, form in medians]
            valid = f"{sum(each.num_valid for each in rounds)} of {sum(each.num_replies for each in rounds)}"
            rows.append([workload, str(concurrency), name, *figures, valid])
        sections += [f"## {model}", _table(["Workload", "Clients", "Contender", *_COLUMNS, "Valid"], rows)]
    return "\n\n".join(sections) + "\n"


def draw(cells: Cells, path: Path) -> None:
    """Valid replies a second, with a panel for each model and workload."""
    models, workloads = _distinct(cells, 0), _distinct(cells, 1)[::-1]
    names = sorted(_distinct(cells, 3))
    greys = {name: str(0.4 + 0.6 * index / len(names)) for index, name in enumerate(sorted({*names} - {*_OUR_COLOURS}))}
    figure, bars = Figure((11, 0.5 + 2.3 * len(models)), layout="constrained"), {}
    for model, row in zip(models, figure.subplots(len(models), len(workloads), squeeze=False), strict=True):
        row[0].set_ylabel(f"{model}\nvalid replies a second", fontsize=9)
        for workload, panel in zip(workloads, row, strict=True):
            for group, concurrency in enumerate(CONCURRENCIES):
                present = [name for name in names if (model, workload, concurrency, name) in cells]
                for index, name in enumerate(present):
                    width, height = (
                        0.8 / len(present),
                        median_of(cells[model, workload, concurrency, name], "valid_per_s"),
                    )
                    place = group - 0.4 + (index + 0.5) * width
                    bars[name] = panel.bar(place, height, 0.92 * width, color=(greys | _OUR_COLOURS)[name])
                    panel.bar_label(bars[name], fmt="%.2g", fontsize=8)
            panel.set(title=workload, yticks=[], xticks=[0, 1], xticklabels=["1 client", "16 clients"], ymargin=0.12)
            panel.spines[["top", "left", "right"]].set_visible(False)
    figure.legend([bars[name] for name in names], names, loc="outside upper center", ncols=4, frameon=False)
    with rc_context({"svg.fonttype": "none", "svg.hashsalt": "endstop"}):
        figure.savefig(path, metadata={"Date": None})


def _ratio_table(cells: Cells) -> str:
    columns = [(model, concurrency) for model in _distinct(cells, 0) for concurrency in CONCURRENCIES]
    rows = []
    for each in COMPARISONS:
        figures = [_ratio(ratios(cells, each, *column), each.targets.get(column[1], 0)) for column in columns]
        targets = ", ".join(f"{target:g}x" for target in each.targets.values())
        if any(figures):
            rows.append([each.workload, f"{each.ours} against {each.theirs}", targets, *figures])
    return _table(["Workload", "Ratio", "Targets", *(f"{model}, {count}" for model, count in columns)], rows)


def _ratio(rounds: list[float], target: float) -> str:
    if not rounds:
        return ""
    median = statistics.median(rounds)
    spread = f" ({min(rounds):.2f} to {max(rounds):.2f})" if len(rounds) > 1 else ""
    return f"{median:.2f}x{spread}" + " **missed**" * (median < target)


def _distinct(cells: Cells, position: int) -> list[str]:
    return list(dict.fromkeys(str(key[position]) for key in cells))


def _table(header: list[str], rows: list[list[str]]) -> str:
    lines = [f"| {' | '.join(row)} |" for row in (header, *rows)]
    return "\n".join([lines[0], "|---" * len(header) + "|", *lines[1:]])
