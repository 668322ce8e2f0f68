import statistics
import sys
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from pydantic import Field, NonNegativeFloat, field_validator

from etude.collect.questions import question
from etude.core.episode import Episode, Turn, groups_of, with_turns
from etude.core.fields import FilePath, Helper
from etude.core.update import Role
from etude.credit.speakers import by_speaker
from etude.credit.teamwork import joined, judged
from etude.data.files.records import read_text
from etude.methods.context import Context
from etude.methods.fields import Count, Gamma, PositiveShare, Share
from etude.methods.needs import Need, made_for
from etude.methods.parts.actor_critic import GaeSettings, Ratio, gae_advantages
from etude.methods.parts.asking import fill_in, write
from etude.methods.parts.policy_gradient import ClipSettings, PolicyGradient, reshaped, update_policy
from etude.utils.text import printable_lines

TERMINAL, MODEL, EVERYONE = "terminal", "model", "everyone"
SHOWN, BRIEF_CHARS = 3, 100
TEMPLATES = ("says", "sees", "brief")
_COMMENT = "These are a team's episodes. In one sentence, say what one of the speakers should do differently."
_FILL = (
    "Turn the comment into a reward for one speaker, or for everyone. Template says: its reply contains the "
    "text. sees: its action leads to an observation that contains the text. brief: its reply is short. The "
    "sign is 1 to encourage that, and -1 to discourage it. Reply with JSON alone."
)
_PERSON = made_for(
    "comments from a terminal",
    lambda preflight: bool(sys.stdin) and sys.stdin.isatty(),
    "Set method.feedback to model or to a file.",
)


class M3hf(GaeSettings, ClipSettings, PolicyGradient):
    """M3HF: independent PPO, with rewards shaped by comments from a person, a file or a model.

    Wang et al., 2025: https://arxiv.org/abs/2503.02077

    Each speaker gets `turn_ppo`. Every `generation_steps`, three episodes are shown for a comment. It fills a
    template of a reward: one speaker or all, a sign, and whether a reply contains a text, leads to one, or is
    short. That joins the speaker's pool of `M` at weight `1 / M`, and older ones fade by `alpha`. If the
    environment's own return then rises, it gains `beta`, and otherwise loses that.

    Departures: the policies are language models, and the three templates are for text. A comment gives one
    reward.
    """

    gamma: Gamma = 0.99
    lam: Share = 0.95
    ratio: Ratio = "token"
    feedback: FilePath = Field(
        TERMINAL, description="`terminal`, `model`, or a file with a comment on each line"
    )
    helper: Helper | None = Field(None, description="Who turns a comment into a reward. By default the actor")
    generation_steps: Count = Field(5, description="Steps between two comments")
    alpha: PositiveShare = Field(0.95, description="How older rewards fade")
    beta: NonNegativeFloat = Field(0.1, description="What the newest reward's weight gains or loses")

    @field_validator("feedback")
    @classmethod
    def _exists(cls, source: str) -> str:
        if source not in (TERMINAL, MODEL) and not Path(source).is_file():
            raise ValueError(f"it must be {TERMINAL}, {MODEL} or a file with a comment on each line")
        return source

    def needs(self, has_data: bool) -> list[Need]:
        return [*super().needs(has_data), *([_PERSON] if self.feedback == TERMINAL else [])]

    def roles(self) -> list[Role]:
        return [*super().roles(), *self.value_roles()]

    def learn(self, ctx: Context, episodes: list[Episode]) -> None:
        groups = [own for group in groups_of(episodes) for own in by_speaker(group, ctx.reward_weights)]
        groups = reshaped(groups, lambda episode: shaped(episode, ctx.state.get("pools", {})))
        advantages = gae_advantages(self, ctx, groups, self.gae(), self.reward_kl, per_token=False)
        update_policy(self, ctx, groups, advantages, self.clipped(self.ratio))

        scored = [episode for episode in episodes if not episode.failed]
        ctx.state.setdefault("returns", []).extend(episode.reward for episode in scored)
        generation, within = divmod(ctx.step + 1, self.generation_steps)
        if not within and scored:
            self.close_generation(ctx.state)
            self._listen(ctx, generation, scored)
        weights = [pool["weights"][-1] for pool in ctx.state.get("pools", {}).values()]
        ctx.metrics["feedback_weight"] = statistics.fmean(weights) if weights else None

    def close_generation(self, state: dict[str, Any]) -> None:
        """The returns are the environment's own, or a comment could confirm itself."""
        now = statistics.fmean(state.pop("returns"))
        for speaker in state.pop("advised", ()):
            pool = state["pools"][speaker]
            pool["weights"] = judged(pool["weights"], now > state["before"], self.beta)
        state["before"] = now

    def _listen(self, ctx: Context, generation: int, episodes: list[Episode]) -> None:
        shown = [
            [f"{t.speaker or 'agent'}: {t.reply.written}" for t in e.turns] + [f"reward {e.reward:g}"]
            for e in episodes[:: max(len(episodes) // SHOWN, 1)][:SHOWN]
        ]
        if not (comment := self._comment(ctx, generation, shown)):
            return
        speakers = list(dict.fromkeys(turn.speaker for episode in episodes for turn in episode.turns))
        names = [EVERYONE, *filter(None, speakers)]
        allowed: dict[str, Sequence[object]] = {"speaker": names, "template": TEMPLATES, "sign": (1, -1)}
        properties = {key: {"enum": own} for key, own in allowed.items()}
        schema = {
            "type": "object",
            "properties": {**properties, "text": {"type": "string", "maxLength": 40}},
            "required": [*properties, "text"],
            "additionalProperties": False,
        }

        def read(rule: Any) -> dict[str, Any] | None:
            fits = isinstance(rule, dict) and all(rule.get(key) in own for key, own in allowed.items())
            return rule if fits and isinstance(rule.get("text"), str) else None

        (rule,) = fill_in(
            ctx, self.helper, [question(_FILL, {"comment": comment, "episodes": shown})], schema, read
        )
        ctx.state["advised"] = [name for name in speakers if rule and rule["speaker"] in (name, EVERYONE)]
        for name in ctx.state["advised"]:
            pool = ctx.state.setdefault("pools", {}).setdefault(name, {"weights": [1.0], "rules": []})
            pool.update(weights=joined(pool["weights"], self.alpha), rules=[*pool["rules"], rule])

    def _comment(self, ctx: Context, generation: int, shown: list[list[str]]) -> str | None:
        if self.feedback == MODEL:
            return write(ctx, self.helper, [question(_COMMENT, shown)], 64)[0]
        if self.feedback != TERMINAL:
            return "".join(read_text(Path(self.feedback)).splitlines()[generation - 1 : generation]).strip()
        text = printable_lines("\n\n".join("\n".join(lines) for lines in shown))
        print(f"{text}\n\nYour comment, or Enter for none: ", end="", file=sys.stderr, flush=True)
        return sys.stdin.readline().strip()


def shaped(episode: Episode, pools: Mapping[str, Any]) -> Episode:
    """One speaker's side of an episode, paid by that speaker's pool of rewards."""
    if not (pool := pools.get(episode.turns[0].speaker)):
        return episode
    original, *weights = pool["weights"]

    def paid(turn: Turn) -> float:
        terms = (
            weight * fires(rule, turn, episode) for weight, rule in zip(weights, pool["rules"], strict=True)
        )
        return original * turn.reward + sum(terms)

    return with_turns(episode, [replace(turn, reward=paid(turn)) for turn in episode.turns])


def fires(rule: Mapping[str, Any], turn: Turn, episode: Episode) -> float:
    """A rule is data that fills a template. Nothing that a model wrote is run."""
    if rule["template"] == "brief":
        return rule["sign"] * max(1 - len(turn.reply.written) / BRIEF_CHARS, 0.0)
    results = [step.observation.text for _, step in episode.steps[turn.at_step : turn.at_step + 1]]
    where = turn.reply.written if rule["template"] == "says" else "".join(results)
    return rule["sign"] if rule["text"].casefold() in where.casefold() else 0.0
