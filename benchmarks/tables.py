"""Results as Markdown tables."""

from collections.abc import Iterable, Sequence
from operator import truediv
from statistics import median
from typing import Any

Result = dict[str, Any]


def table(head: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    lines = ["| " + " | ".join(map(str, row)) + " |" for row in (head, *rows)]
    return "\n".join([lines[0], "|---" * len(head) + "|", *lines[1:]])


def spread(values: Iterable[float], form: str = ".1f") -> str:
    listed = sorted(values)
    middle = format(median(listed), form)
    return middle if len(listed) == 1 else f"{middle} ({listed[0]:{form}} to {listed[-1]:{form}})"


def tables(results: Sequence[Result]) -> str:
    """For the comparison with TRL. Each figure is the median of the runs."""
    parts = [
        (["Whole step, times faster", "Target", "Ceiling", "Sampling", "Update", "Unpatched TRL"], _ratios),
        (["Sampling, s", "Update, s", "Whole step, s", "Share of TRL timed", "Unpatched update"], _seconds),
        (
            ["Tokens, a row per turn", "A row per episode", "Tree", "Turns skipped", "Gain from skipping"],
            _tokens,
        ),
        (
            [
                "Update, GFLOP/s",
                "Matmul, sustained",
                "Share",
                "Matmul, best call",
                "Share",
                "Gradient difference",
            ],
            _rates,
        ),
    ]
    made = [
        table(["Workload", "Layers", *head], ([r["workload"], r["layers"], *cells(r)] for r in results))
        for head, cells in parts
    ]
    return "\n\n".join([*made, f"Seconds are TRL / Etude. {results[0]['hardware']}"])


def _ratios(result: Result) -> list[object]:
    def ratios(part: str) -> list[float]:
        return [run["trl"]["seconds"][part] / run["etude"]["seconds"][part] for run in result["runs"]]

    ceiling = median(run["flops"]["trl"] / run["flops"]["etude"] for run in result["runs"])
    parts = (f"{median(ratios(part)):.1f}" for part in ("sample", "update"))
    extra = result["trl_stock_slowdown"] - 1
    unpatched = median(
        (run["trl"]["seconds"]["step"] + extra * run["trl"]["seconds"]["update"])
        / run["etude"]["seconds"]["step"]
        for run in result["runs"]
    )
    return [spread(ratios("step")), result["target"] or "-", f"{ceiling:.1f}", *parts, f"{unpatched:.1f}"]


def _seconds(result: Result) -> list[object]:
    runs = result["runs"]
    times = [
        " / ".join(f"{median(run[side]['seconds'][part] for run in runs):.1f}" for side in ("trl", "etude"))
        for part in ("sample", "update", "step")
    ]
    shares = (median(run["trl"]["timed_share"][part] for run in runs) for part in ("sample", "update"))
    return [
        *times,
        ", ".join(f"{share:.0%}" for share in shares),
        f"{result['trl_stock_slowdown']:.1f} times",
    ]


def _tokens(result: Result) -> list[object]:
    runs = result["runs"]
    counts = (f"{median(run['tokens'][way] for run in runs):,.0f}" for way in runs[0]["tokens"])
    skipped = median(1 - run["turns"]["trained"] / run["turns"]["played"] for run in runs)
    gain = median(1 + run["etude"]["skipped_seconds"] / run["etude"]["seconds"]["step"] for run in runs)
    return [*counts, f"{skipped:.0%}", f"{gain:.2f}"]


def _rates(result: Result) -> list[object]:
    runs = result["runs"]
    ours = [run["flops"]["update"] / run["etude"]["seconds"]["update"] for run in runs]
    cells: list[object] = [f"{median(ours) / 1e9:.0f}"]
    for kind in ("sustained", "best"):
        rates = [run["matmul_rate"][kind] for run in runs]
        cells += [f"{median(rates) / 1e9:.0f}", spread(map(truediv, ours, rates), ".0%")]
    return [*cells, f"{result['gradient_difference']:.0e}"]
