"""The mechanism of each method that trains several agents, or one that advises another."""

import io
import json
import math
import random
from dataclasses import replace
from pathlib import Path

import pytest
import school
import tiny
import torch
from helpers import advantages, episode, method_of, with_turns
from stepping import Pages, stepping, texts
from tables import ONE_PASS, Tables, flat, pairs, played, raw, turn
from toys import Cue, Echo

from etude.core.env import Env, Observation, Step
from etude.core.policy import ACTOR, TRIAL_ACTOR
from etude.credit.teamwork import against_earlier, joined, judged, optima_reward, with_influence
from etude.methods.multi_agent.marti import Score, _tried
from etude.methods.multi_agent.retroformer import reflection_ratings
from etude.methods.parts.dialogues import pick_node
from etude.methods.parts.search import trees_of


def dialogue(reward, *messages, group=0):
    return played(*(("", message) for message in messages), reward=reward, group=group)


@pytest.mark.parametrize(
    ("scores", "shaped"), [([0, 1], [0, 1.5]), ([1, 0], [1, -0.5]), ([0, 1, 1], [0, 1.5, 1.25])]
)
def test_marti_shapes_by_earlier_raw_scores(scores, shaped):
    played = with_turns(episode([0] * len(scores)), heard=range(3))
    tried = [Score(score) for score in scores]
    assert method_of("marti").rewards(played, tried) == shaped
    assert method_of("marti").rewards(with_turns(played, heard=[0] * 3), tried) == scores
    assert (
        against_earlier(1, [1, 0], 0.5, "quality") == 1.25
        and against_earlier(0, [1, 0], 0.5, "quality") == -0.25
    )


def test_marti_pays_an_agent_more_for_being_right_after_another_was_wrong():
    def seconds(**fields):
        group = [
            played(turn("s", first, speaker="a", state="q"), turn("s", "y", speaker="b", state="q", heard=1))
            for first in "nyy"
        ]
        return [second for _, second in advantages("marti", group, vote=True, **fields)]

    assert seconds() == pytest.approx([1.1547, -0.5774, -0.5774], abs=1e-3)
    assert seconds(alpha=0) == [0, 0, 0]


class Lookup(Env):
    """`look` earns nothing and goes on. `guess` ends the task, and is right only after a look."""

    def reset(self, task):
        self.looked = False
        return Observation("Go.", ("look", "guess"))

    def step(self, action):
        won, self.looked = action == "guess" and self.looked, action == "look"
        return Step(Observation("Seen.", ("look", "guess")), float(won), action == "guess", won)


@pytest.mark.parametrize(("max_turns", "second_look"), [(3, 1), (2, 0)])
def test_marti_gives_later_rewards_only_to_answers_that_would_let_the_task_go_on(max_turns, second_look):
    settings = {"env.name": Lookup, "env.max_turns": max_turns, "agent.rounds": 1}
    with stepping("marti", **settings) as trainer:
        method, ctx, paid = method_of("marti", alpha=0), trainer.begin(), set()
        won = [e for e in ctx.rollout(3, 24) if e.success and len(e.steps) == 2]
        for own, scores in zip(won, _tried(ctx, won), strict=True):
            for said, reward in zip(own.turns, method.rewards(own, scores), strict=True):
                paid.add((said.at_step, said.reply.text, reward))
    assert paid == {(0, "look", 1), (0, "guess", 0), (1, "guess", 1), (1, "look", second_look)}


def test_marti_scores_answers_that_were_never_the_action_and_trains_each_agent_on_its_own():
    with stepping(
        "marti", **{"env.name": Echo, "agent.rounds": 1, "method.group_size": 24, "method.explore": 0}
    ) as t:
        _, made = t.watch_step()
        assert {update.role for update in made} == {"speaker-agent1", "speaker-agent2"}
        for update in made:
            assert {example.tokens.learner for example in update.examples} == {update.role}
            for example, (prompt, reply) in zip(update.examples, texts(t, [update]), strict=True):
                assert (example.advantage > 0) == (reply == "yz"["|>t<" in prompt])


def test_marft_runs_gae_along_the_agents_and_may_train_one_at_a_time():
    chain = played(turn("s", "a", speaker="agent1"), turn("t", "b", 1.0, speaker="agent2"))
    assert flat(raw("marft", chain, {"s": 0.2, "t": 0.6}, gamma=1, lam=1)) == pytest.approx([0.8, 0.4])
    with stepping("marft", **{"method.rotate": 1, "method.critic_steps": 1}) as trainer:
        for name in ("agent1", "agent2", "agent1"):
            episodes, made = trainer.watch_step()
            assert {update.role for update in made} == {f"speaker-{name}"} and made[0].loss.unit == "turn"
        assert [bool(turn.reward) for turn in episodes[0].turns] == [False, True] * 3


def test_optima_pays_for_the_task_brevity_and_the_least_readable_message():
    assert optima_reward(1, 50, 100, [2, 4]) == pytest.approx(0.95)
    settings = {"env.name": "split", "agent.max_tokens": 30, "method.min_reward": -9, "method.keep": 0.6}
    with stepping("optima", **settings, **{"method.group_size": 5, "method.brevity": 50}) as trainer:
        trainer.engine.chat.stop_ids |= set(range(5, 40))  # So that messages differ in length.
        episodes, made = trainer.watch_step()
        shortest = [
            min((e.turns[0].reply for e in episodes[n : n + 5]), key=lambda r: len(r.tokens.reply_ids))
            for n in (0, 5, 10)
        ]
        messages = [(prompt, reply) for prompt, reply in texts(trainer, made) if "Tell your" in prompt]
        assert len(messages) == 2 and all(reply in [r.text for r in shortest] for _, reply in messages)
        assert any(
            "Be brief" in trainer.engine.chat.decode(e.turns[0].reply.tokens.prompt_ids) for e in episodes
        )
        assert not any("Be brief" in prompt or "JSON" in prompt for prompt, _ in messages)


def test_optimas_tree_pairs_a_nodes_best_and_worst_and_skips_messages_like_those_expanded():
    talks = [dialogue(1, "it is red", "a"), dialogue(0.1, "it is red", "b"), dialogue(0.4, "it is red", "c")]
    talks += [dialogue(0.45, "it is red!", "a"), dialogue(0.3, "no idea", "a")]

    def taught(min_value):
        method = method_of("optima", variant="dpo", brevity=0, min_value=min_value)
        return [pair for update in Tables().run(method, talks) for pair in pairs(update)]

    # The best is worth its reward of 1, and 1 more for being readable.
    assert taught(1.9) == [("a", "b")] and taught(2.1) == []
    (root,), expanded, rng = trees_of(talks), ["it is red"], random.Random(0)
    assert pick_node(root, expanded, rng).value == 0.3 and pick_node(root, expanded, rng) is None


def test_dits_ranks_by_a_trial_update_that_leaves_the_real_weights_alone():
    assert with_influence([0.9, 0.6], [0.4, 0.5], 1) == pytest.approx([0.9, 1.6])
    assert with_influence([0.9, 0.6], [0.4, 0.4], 1) == [0.9, 0.6]
    settings = {"variant": "dpo", "min_gap": 0, "probe_pairs": 1, "expansions": 2, "validation_tasks": 2}
    with stepping("dits", **{f"method.{key}": value for key, value in settings.items()}) as trainer:
        starts = []

        def watched(update):
            starts.append(
                (update.role, tiny.weights(trainer.engine, update.role), tiny.weights(trainer.engine))
            )

        trainer.watch_step(watched)
        trials = [each for each in starts if each[0] == TRIAL_ACTOR]
        assert (
            len(trials) > 2
            and starts[len(trials)][0] == ACTOR
            and trainer.metrics["pairs"] == math.ceil(len(trials) / 2)
        )
        assert all(
            torch.equal(own, starts[0][2]) and torch.equal(real, own)
            for _, own, real in starts[: len(trials) + 1]
        )
        assert {e.task.split for e in trainer.context.played} == {"train"}
        assert trainer.metrics["episodes_for_values"] == 2 * len(trials)


def test_m3hf_weighs_a_comment_by_the_original_return():
    weights = joined([1.0], 0.95)
    assert weights == pytest.approx([0.95 / 1.45, 0.5 / 1.45]) and judged([0.95, 0.05], False, 0.1) == [1, 0]
    Path("none").touch()
    method, found = method_of("m3hf", feedback="none", generation_steps=1, **ONE_PASS), []
    for reward in (0.0, 1.0):
        context = Tables()
        # It pays the episode that earns nothing, so the shaped return would judge otherwise.
        rule = {"template": "says", "text": "go", "sign": 1}
        context.state = {
            "before": 0.1,
            "advised": ["a"],
            "pools": {"a": {"weights": weights, "rules": [rule]}},
        }
        context.run(method, [played(turn("s", "go", reward, speaker="a"))])
        found.append(context.metrics["feedback_weight"])
    assert found[0] < weights[1] < found[1]


@pytest.mark.parametrize("source", ["terminal", "file", "model"])
def test_m3hf_turns_a_comment_into_one_speakers_reward(source, monkeypatch, capsys):
    def helper(request):
        if not request.constraint:
            return "The second should go."
        assert "The second should go." in request.messages[0]["content"]
        return json.dumps({"speaker": "agent2", "template": "says", "text": "GO", "sign": 1})

    def paid(second):
        team = played(turn("s", "go", speaker="agent1"), turn("t", second, 1.0, speaker="agent2"))
        return flat(raw("m3hf", team, context=context, feedback=source, helper="h", **fields))

    Path("file").write_text("\ufeffThe second should go.\r\n")
    monkeypatch.setattr("sys.stdin", io.StringIO("The second should go.\n" * (source == "terminal")))
    context, fields = Tables(helper), {"generation_steps": 1}
    assert paid("go") == [1, 1]
    assert ("Your comment" in capsys.readouterr().err) == (source == "terminal")
    fields["generation_steps"] = 9
    assert paid("go") == pytest.approx([1, (0.95 + 0.5) / 1.45])
    assert paid("stay") == pytest.approx([1, 0.95 / 1.45])


def test_epo_weighs_strategies_by_their_marks_and_never_trains_the_executor():
    settings = {
        "method.helper": "URL",
        "method.gamma": 0.5,
        "method.group_size": 1,
        "method.tasks_per_step": 1,
    }
    with stepping("epo", lambda body: '{"steps": [1]}', **settings, **{"agent.advice_tokens": 2}) as trainer:
        _, (update,) = trainer.watch_step()
        # The third strategy earns nothing and is skipped, but still counts in the mean.
        assert [e.advantage for e in update.examples] == [0.5, 1] and update.role == "speaker-strategist"
        assert [e.weight * len(e.tokens.decisions) for e in update.examples] == pytest.approx([1 / 3] * 2)
    with stepping("epo", lambda body: '{"steps": []}', **settings, **{"agent.advice_tokens": 2}) as trainer:
        trainer.watch_step()
        assert not trainer.metrics["updates"]


def test_retroformer_rates_a_reflection_by_the_change_in_return():
    played = with_turns(episode([0] * 5), speaker=["executor", "reflector"] * 3)
    steps = tuple(("a", Step(Observation(""), reward)) for reward in (0.2, 0.7, 0.5))
    ratings = reflection_ratings(replace(played, steps=steps, restarts=(1, 2)), {})
    assert [rating for _, rating in ratings] == pytest.approx([0.5, -0.2])
    settings = {"model.name": school.obedient_model(), "env.name": Echo, "agent.pattern": "[wxyz]"}
    with stepping("retroformer", **settings, **{"method.group_size": 8, "agent.attempts": 2}) as trainer:
        episodes, made = trainer.watch_step()
        assert {update.role for update in made} == {"speaker-reflector"} and trainer.metrics["pairs"]
        assert {t.reply.tokens.temperature for e in episodes for t in e.turns if t.speaker == "executor"} == {
            0
        }
        good = [
            e.advantages[0]
            for u in made
            for e, (p, r) in zip(u.examples, texts(trainer, [u]), strict=True)
            if r[0] == "yz"["n: t" in p]
        ]
        assert good and min(good) > 0


def test_plan_and_act_teaches_a_plan_from_the_first_page_and_the_actions_apart():
    settings = {"method.helper": "URL", "method.tasks_per_step": 1, "env.name": Pages}
    with stepping("plan_and_act", lambda body: "Reach D.", **settings) as trainer:
        _, made = trainer.watch_step()
        ((prompt, plan),) = texts(trainer, made, "speaker-planner")
        assert plan == "Reach D." and "B" not in prompt
        acts = texts(trainer, made, "speaker-executor")
        assert [reply for _, reply in acts] == list("BCBD") and all("Plan: Reach D." in p for p, _ in acts)
    with stepping("plan_and_act", lambda body: "Reach D.", **settings, **{"agent.replan": True}) as trainer:
        assert len(texts(trainer, trainer.watch_step()[1], "speaker-planner")) == 4


def test_mpo_pairs_the_best_plan_with_the_worst_and_no_executors_turn():
    rewards = {"1": (1, 0, 0), "2": (1, 1, 0), "3": (0, 0, 0)}
    tried = [dialogue(reward, plan, "act") for plan, own in rewards.items() for reward in own]
    tied = [dialogue(1, plan, "act", group=1) for plan in "45"]
    (update,) = Tables().run(method_of("mpo"), [*tried, *tied])
    assert pairs(update) == [("2", "3")]
    settings = {"method.helper": "URL", "method.warmup": 1, "env.name": Cue, "agent.plan_tokens": 2}
    with stepping("mpo", **settings) as trainer:
        assert {reply for _, reply in texts(trainer, trainer.watch_step()[1])} == {"Be careful."}
        episodes, _ = trainer.watch_step()
        assert len(episodes) == 3 * 25 and len({id(e.turns[0]) for e in episodes}) == 3 * 5
