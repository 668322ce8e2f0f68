"""Claims of the papers, each as a difference between two entries."""

import math
import statistics
from dataclasses import dataclass
from operator import itemgetter

from benchmarks.league.records import Row
from benchmarks.league.standings import END, Estimate, League, Moment, Standing, difference, in_points

HELD, NOT_HELD, NOISE = "held", "not held", "within noise"
# Student's t at 97.5%, for three seeds.
_T = 4.303


def verdict(estimate: Estimate) -> str:
    _, low, high = estimate
    return HELD if low > 0 else NOT_HELD if high < 0 else NOISE


@dataclass(frozen=True)
class Claim:
    """That `ours` succeeds more than `theirs`, on the same tasks.

    Both are taken at `moment`, unless `against` names another for theirs.
    """

    paper: str
    measure: str
    ours: str
    theirs: str
    contest: str
    moment: Moment = END
    against: Moment | None = None

    def judge(self, league: League) -> tuple[str, str]:
        """The verdict, and the figures behind it."""
        ours, theirs = (league[self.contest][label] for label in (self.ours, self.theirs))
        if not (ours.complete and theirs.complete):
            return "not run", ""
        return self._weigh(ours, theirs)

    def _weigh(self, ours: Standing, theirs: Standing) -> tuple[str, str]:
        estimate = difference(ours, theirs, self.moment, self.against or self.moment)
        return verdict(estimate), f"**{in_points(estimate)}**"


class FewerCalls(Claim):
    """That `ours` calls fewer tools than `theirs`, and is no less often right."""

    def _weigh(self, ours: Standing, theirs: Standing) -> tuple[str, str]:
        own, other = ([run["end"].get("calls", 0) for run in side.runs] for side in (ours, theirs))
        saved = [b - a for a, b in zip(own, other, strict=True)]
        mean, half = statistics.fmean(saved), _T * statistics.stdev(saved) / math.sqrt(len(saved))
        success = difference(ours, theirs, END, END)
        figures = (
            f"{statistics.fmean(own):.2f} calls against {statistics.fmean(other):.2f}, which saves "
            f"**{mean:.2f} ({mean - half:.2f} to {mean + half:.2f})**. Success {in_points(success)}"
        )
        return NOT_HELD if success[2] < 0 else verdict((mean, mean - half, mean + half)), figures


def _after(episodes: int) -> Moment:
    return lambda run: next(point for point in run["curve"] if point["episodes"] >= episodes)


def _worst(run: Row) -> Row:
    """The first two marks are left out, since a run is still climbing there."""
    return min([*run["curve"][2:], run["end"]], key=itemgetter("success"))


CLAIMS = (
    Claim(
        "GiGPO beats GRPO, by over 12 points on ALFWorld",
        "`gigpo` less `grpo`",
        "gigpo",
        "grpo",
        "smollm2",
    ),
    Claim(
        "ArCHer needs fewer episodes than earlier methods",
        "`archer` less `ppo`, after a quarter of the budget",
        "archer",
        "ppo",
        "smollm2",
        _after(1024),
    ),
    Claim(
        "ETO beats imitation of the same expert",
        "`eto` less `sft` with as many demonstrations",
        "eto",
        "sft",
        "smollm2",
        against=_after(2048),
    ),
    Claim(
        "Agent-R beats training on good paths alone",
        "`agent_r` less itself without revisions",
        "agent_r",
        "agent_r, without revisions",
        "smollm2",
    ),
    Claim(
        "Agent-R recovers from a mistake better than training on good paths alone",
        "`agent_r` less itself without revisions, after two forced mistakes",
        "agent_r",
        "agent_r, without revisions",
        "history",
        itemgetter("probe"),
    ),
    Claim(
        "StarPO-S puts off the collapse of multi-turn RL",
        "`starpo_s` less `grpo`, at each run's worst evaluation after 400 episodes",
        "starpo_s",
        "grpo",
        "collapse",
        _worst,
    ),
    FewerCalls(
        "OTC makes up to 73% fewer tool calls than Search-R1, at about the same accuracy",
        "Searches in a held-out episode of `otc` and `search_r1`",
        "otc",
        "search_r1",
        "search_longer",
    ),
)
