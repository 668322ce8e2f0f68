"""Writes the league's tables into its page, each between `<!-- table NAME -->` and `<!-- end -->`."""

import re
import statistics
from collections.abc import Collection, Iterable, Mapping, Sequence
from pathlib import Path

from benchmarks.league.claims import CLAIMS
from benchmarks.league.controls import comparisons
from benchmarks.league.standings import START, League, Standing, in_points, ranked, standings_of, timed_on
from benchmarks.league.suite import SEEDS, Contest
from etude.utils.errors import UsageError

_BLOCK = re.compile(r"(<!-- table (\w+) -->\n).*?(<!-- end -->)", re.DOTALL)
_HEAD = (
    "Method",
    "Start",
    "End (range)",
    "Gain (95%)",
    "Greedy",
    "Own",
    "Teacher",
    "Asked",
    "Tokens",
    "Seconds",
)


def write_report(suite: Mapping[str, Contest], results: Path, page: Path) -> None:
    from benchmarks.league.plots import draw

    league = {name: standings_of(contest, results) for name, contest in suite.items()}
    page.write_text(with_tables(page.read_text(encoding="utf-8"), league), encoding="utf-8")
    draw(league, page.parent / "images")


def with_tables(text: str, league: League) -> str:
    places = [match[2] for match in _BLOCK.finditer(text)]
    if missing := [name for name in league if name not in places]:
        raise UsageError(f"The page has no place for {missing[0]}. Add <!-- table {missing[0]} --> to it.")

    def filled(match: re.Match[str]) -> str:
        across = {"claims": _claims, "controls": _controls}.get(match[2])
        table = across(league) if across else _contest(league[match[2]].values())
        return f"{match[1]}\n{table}\n\n{match[3]}"

    return _BLOCK.sub(filled, text)


def _claims(league: League) -> str:
    rows = []
    for claim in CLAIMS:
        verdict, figures = claim.judge(league)
        rows.append((claim.paper, f"**{verdict}**", f"`{claim.contest}`", claim.measure, figures))
    return _table(("The paper says", "Here", "Contest", "Measure", "In points (95%)"), rows)


def _controls(league: League) -> str:
    rows = []
    for each in sorted(comparisons(league), key=lambda each: each.ours.entry.label):
        entry, control = each.ours.entry, each.control
        other = "Itself" if control.settings else _name(control.entry) if control.entry else "The start"
        figures = ["not run", "", ""]
        if each.complete:
            _, low, high = each.difference
            stress = "" if low <= 0 <= high else "**"
            figures = [f"{share:.0%}" for share in each.successes]
            figures.append(f"{stress}{in_points(each.difference)}{stress}")
        name = _name(entry.label) + " ‡" * (each.ours.changed or each.theirs.changed)
        rows.append((name, f"`{entry.contest.name}`", control.without, other, *figures))
    return _table(("Method", "Contest", "Without", "Control", "End", "Control's", "Difference (95%)"), rows)


def _contest(standings: Collection[Standing]) -> str:
    first = next(iter(standings))
    contest = first.entry.contest
    caption = f"{contest.episodes:,} episodes" + (
        f", {contest.per_step} a step." if contest.per_step else "."
    )
    ranking = ranked(standings)
    machine = timed_on(ranking)
    if first.runs:
        caption += f" At temperature 0 the start succeeds in {first.mean('greedy'):.0%}. Timed on: {machine}."
    return f"{caption}\n\n{_table(_HEAD, [_cells(standing, machine) for standing in ranking])}"


def _cells(standing: Standing, machine: str) -> list[str]:
    name = _name(standing.entry.label) + " ‡" * standing.changed
    if standing.errors:
        name += f" ({len(standing.errors)} of {len(SEEDS)} failed: {standing.errors[0].partition(':')[0]})"
    elif not standing.complete:
        name += f" ({len(standing.runs)} of {len(SEEDS)} run)"
    if not standing.runs:
        return [name, *[""] * (len(_HEAD) - 1)]
    ends, seconds = standing.successes(), [run["seconds"] for run in standing.runs_on(machine)]
    return [
        name,
        f"{statistics.fmean(standing.successes(START)):.0%}",
        f"{statistics.fmean(ends):.0%} ({100 * min(ends):.0f} to {100 * max(ends):.0f})",
        in_points(standing.gain) + " †" * (not standing.improved),
        f"{standing.mean('greedy_end'):.0%}" if all("greedy_end" in run for run in standing.runs) else "",
        *(f"{standing.mean(key):,.0f}" for key in ("own", "teacher", "questions")),
        f"{standing.mean('tokens') / 1000:,.0f}k",
        f"{statistics.fmean(seconds):.0f}" if seconds else "",
    ]


def _name(label: str) -> str:
    method, comma, remark = label.partition(",")
    return f"`{method}`{comma}{remark}"


def _table(head: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    lines = [f"| {' | '.join(cells)} |" for cells in (head, *rows)]
    return "\n".join([lines[0], "|" + "---|" * len(head), *lines[1:]])
