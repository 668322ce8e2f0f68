"""Episodes that did not succeed, grouped by how they ended."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

from etude.core.env import Step
from etude.core.episode import Episode
from etude.report.metrics import succeeded
from etude.utils.credentials import masked
from etude.utils.text import one_line

# An episode loops if at least this many of its steps, and this share of them, repeat an earlier one.
LEAST_REPEATS, LOOP_SHARE = 2, 1 / 3
_QUOTED_CHARACTERS = 160
# By kind, a title and something to try.
KINDS = {
    "fault": ("Faults", "Mend the error. For a timeout, raise env.timeout."),
    "refused": (
        "Calls or actions were refused",
        "Constrain the reply with choices or tools, say more in the tool's description or its error, or "
        "imitate some valid calls first (stages=sft).",
    ),
    "repeat": (
        "Looped on one action",
        "Let the observation say that nothing changed, show the agent its earlier turns (agent=history), or "
        "raise eval.temperature.",
    ),
    "circles": (
        "Went in circles",
        "Show it its earlier actions (agent=history or agent.notes), or imitate an orderly expert.",
    ),
    "cut": ("A reply was cut off", "Raise agent.max_tokens."),
    "context": ("Filled the context", "Try agent=window, or shorter observations."),
    "turns": ("Ran out of turns", "If it was making progress, raise env.max_turns."),
    "stopped": ("The agent stopped before the end", "See why its code returned, or called without acting."),
    "wrong": (
        "Wrong answers",
        "Read some. If a kind of task never succeeds, RL has nothing to prefer there: add examples of it to "
        "data, or reward partial progress.",
    ),
}


@dataclass(frozen=True)
class FailureGroup:
    """`rows` are its episodes' places in their file. `example` tells of the first, which is of `task`."""

    kind: str
    title: str
    count: int
    rows: list[int]
    task: str
    example: str
    advice: str


def failure_groups(episodes: Sequence[Episode]) -> list[FailureGroup]:
    """The largest first. An episode is in the first of `KINDS` that fits it."""
    rows: dict[str, list[int]] = {}
    examples: dict[str, str] = {}
    for row, episode in enumerate(episodes):
        if not succeeded(episode):
            kind, example = _cause(episode)
            rows.setdefault(kind, []).append(row)
            examples.setdefault(kind, example)
    groups = []
    for kind, own in rows.items():
        title, advice = KINDS[kind]
        task = episodes[own[0]].task.id
        groups.append(FailureGroup(kind, title, len(own), own, task, examples[kind], advice))
    return sorted(groups, key=lambda group: -group.count)


def _cause(episode: Episode) -> tuple[str, str]:
    if episode.failed:
        return "fault", masked(episode.error or episode.ending)
    steps = episode.last_attempt
    refused = [(action, step) for action, step in steps if _was_refused(step)]
    if refused and 2 * len(refused) >= len(steps):
        action, step = refused[0]
        return "refused", f"{_quoted(action)} got {_quoted(step.observation.text)}"
    if repeated := _repeated_actions(episode):
        told = ", ".join(f"{_quoted(action)} {count} times" for action, count in repeated.most_common(3))
        return "repeat" if len(repeated) == 1 else "circles", told
    replies = [turn.reply for turn in episode.turns]
    last = " and then ".join(_quoted(reply.written) for reply in replies[-2:]) or "no reply"
    if episode.ending == "context":
        return "context", f"{len(replies)} turns, ending with {last}"
    if replies and replies[-1].stop in ("length", "context"):
        return "cut", _quoted(replies[-1].written)
    if episode.cut_off:
        return "turns", f"{len(replies)} turns, ending with {last}"
    return "wrong" if episode.ending == "done" else "stopped", last


def _was_refused(step: Step) -> bool:
    return bool(step.stats.get("invalid")) or step.observation.text.startswith("Error")


def _repeated_actions(episode: Episode) -> Counter[str]:
    """How often it took each action that gave the same result again. Empty unless the episode loops."""
    steps = [(action, step.observation.text) for action, step in episode.last_attempt]
    # A captured agent's tools are its own, so only its replies are known.
    taken = Counter(steps if len(steps) > 1 else ((turn.reply.written, "") for turn in episode.turns))
    repeated: Counter[str] = Counter()
    if taken.total() - len(taken) >= max(LEAST_REPEATS, LOOP_SHARE * taken.total()):
        for (action, _), count in taken.items():
            if count > 1:
                repeated[action] += count
    return repeated


def _quoted(text: str) -> str:
    return f"“{one_line(masked(text), _QUOTED_CHARACTERS)}”"
