"""A comparison as a table: for the terminal, or in Markdown, LaTeX or CSV, where a label stays text."""

import csv
import io
import re
from collections.abc import Callable, Sequence

from etude.report.comparison import Row
from etude.report.measures import is_share
from etude.report.progress import duration
from etude.utils.text import one_line

WIDTH = 41
_LATEX = {
    **{mark: f"\\{mark}" for mark in "&%$#_{}"},
    **{mark: f"{{{mark}}}" for mark in "[]*"},
    "\\": r"\textbackslash{}",
    "~": r"\textasciitilde{}",
    "^": r"\textasciicircum{}",
    "<": r"\textless{}",
    ">": r"\textgreater{}",
    "|": r"\textbar{}",
    "±": r"$\pm$",
}


def _cells(rows: Sequence[Row]) -> list[list[str]]:
    metric = one_line(rows[0].metric)
    share = is_share(metric)

    def amount(value: float, sign: str = "") -> str:
        return f"{100 * value:{sign}.1f}" if share else f"{value:{sign}.4g}"

    unit, title = "%" if share else "", "Success" if metric == "success" else metric
    cells = [["Run", "Seeds", title, "Range", "Episodes", "Time", "Against the first", "Verdict"]]
    for row in rows:
        mean, spread, against = amount(row.mean) + unit, "-", "-"
        if row.deviation is not None:
            mean += f" ± {amount(row.deviation)}"
            spread = f"{amount(min(row.values))}{unit} to {amount(max(row.values))}{unit}"
        if row.difference is not None:
            against = amount(row.difference, "+")
        if row.difference_interval:
            against += " ({} to {})".format(*(amount(bound, "+") for bound in row.difference_interval))
        numbers = [str(len(row.runs)), mean, spread, f"{row.episodes:,.0f}", duration(row.seconds), against]
        cells.append([one_line(row.label), *numbers, row.verdict])
    return cells


def describe_comparison(rows: Sequence[Row]) -> str:
    cells = _cells(rows)
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    lines = ["  ".join(map(str.ljust, line, widths)).rstrip() for line in cells]
    if rows[0].metric == "success":
        lines += ["", f"{'':{widths[0]}}  {'0%':<{WIDTH // 2}}{'50%':<{WIDTH // 2 - 3}}100%"]
        lines += [f"{line[0]:{widths[0]}}  {_bar(row)}" for line, row in zip(cells[1:], rows, strict=True)]
    lines += [
        "",
        "Each run's last figure. An interval is of the difference on the same held-out tasks, at 95%.",
    ]
    if any(len(row.runs) > 1 for row in rows):
        lines.append("After ± stands the standard deviation over seeds.")
    if any(len(row.runs) == 1 for row in rows):
        lines.append("With one seed, an interval covers the choice of tasks and not the luck of training.")
    return "\n".join(lines)


def _bar(row: Row) -> str:
    low, high, mean = (round(share * (WIDTH - 1)) for share in (*row.success_interval, row.success))
    return "".join("o" if n == mean else "=" if low <= n <= high else "." for n in range(WIDTH))


def _markdown(rows: Sequence[Row]) -> str:
    head, *body = (
        [re.sub(r"[\\`*_\[\]<>|&~$!:@#]", r"\\\g<0>", cell) for cell in line] for line in _cells(rows)
    )
    return "\n".join(f"| {' | '.join(line)} |" for line in (head, ["---"] * len(head), *body))


def _latex(rows: Sequence[Row]) -> str:
    escaped = ([cell.translate(str.maketrans(_LATEX)) for cell in line] for line in _cells(rows))
    head, *body = (" & ".join(line) + r" \\" for line in escaped)
    return "\n".join(
        [r"\begin{tabular}{lrrrrrrl}", r"\hline", head, r"\hline", *body, r"\hline", r"\end{tabular}"]
    )


def _csv(rows: Sequence[Row]) -> str:
    """Its numbers are unrounded."""

    def text(cell: str) -> str:
        """A spreadsheet would take some beginnings for a formula's."""
        return re.sub(r"^[=+\-@]", r"'\g<0>", one_line(cell))

    out = io.StringIO()
    writer = csv.writer(out, lineterminator="\n", quoting=csv.QUOTE_NONNUMERIC)
    numbers = ("mean", "deviation", "episodes", "seconds", "difference")
    writer.writerow(["run", "metric", "seeds", *numbers, "difference_low", "difference_high", "verdict"])
    for row in rows:
        figures = [*(getattr(row, name) for name in numbers), *(row.difference_interval or (None, None))]
        writer.writerow([text(row.label), text(row.metric), len(row.runs), *figures, row.verdict])
    return out.getvalue().rstrip("\n")


FORMATS: dict[str, Callable[[Sequence[Row]], str]] = {
    "text": describe_comparison,
    "markdown": _markdown,
    "latex": _latex,
    "csv": _csv,
}
