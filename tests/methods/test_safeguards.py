"""What keeps PPO, ArCHer, ETO and Agent Q learning from small batches."""

from dataclasses import replace

import pytest
import torch
from helpers import method_of
from tables import ONE_PASS, Tables, flat, pairs, played, raw, spelling, step, text, turn

from etude.config.migrations import migrated
from etude.credit.trees import Action, sibling_actions
from etude.engine.critics.value_heads import ValueHeads
from etude.methods.registry import METHODS


def taught(fit):
    return sorted((text(t.query.prompt_ids), flat(t.rows)) for t in fit.targets)


def test_ppo_discounts_between_turns_and_not_within_one():
    episode = played(("a", "xy"), ("b", "xy", 1.0))
    assert flat(raw("ppo", episode)) == pytest.approx([0.45, 0.45, 1, 1])
    assert flat(raw("ppo", episode, turn_gamma=1, turn_lam=1)) == [1, 1, 1, 1]


@pytest.mark.parametrize(("size", "replayed"), [(0, ""), (1, ""), (2, "c"), (3, "c"), (4, "abc")])
def test_ppos_critic_also_learns_the_returns_of_the_latest_episodes_that_fit(size, replayed):
    method, context = method_of("ppo", **ONE_PASS, critic_buffer=size), Tables()
    for episode in (played(("a", "x"), ("b", "x", 1.0)), played(("c", "x", 0.5)), played(("new", "x"))):
        context.run(method, [episode])
    returns = {"a": [0.9], "b": [1.0], "c": [0.5]}
    assert taught(context.fits[-1]) == [*((seen, returns[seen]) for seen in replayed), ("new", [0.0])]


def test_ppo_keeps_entropy_among_choices_alone():
    class WithIds(Tables):
        def tokens(self, turn):
            return replace(turn.reply.tokens, turn_id=turn.id)

    episode = played(turn("listed", "x", choices=("x", "y")), ("free", "x", 1.0))
    (update,) = WithIds().run(method_of("ppo", **ONE_PASS), [episode])
    assert {text(e.tokens.prompt_ids): e.entropy_bonus for e in update.examples} == {
        "listed": 0.12,
        "free": 0,
    }


def test_archer_waits_for_its_critic_and_resamples_few_old_states():
    method, context = method_of("archer", critic_steps=1, resampled=5), Tables(lambda request: "x")
    asked, updates = [], []
    for n in range(3):
        context.asked.clear()
        updates.append(len(context.run(method, [played((f"{n}-{k}", "x", 1.0)) for k in range(20)])))
        asked.append(len(context.asked))
    assert updates == [0, 0, 12] and asked == [0, 5, 5 + 12 * 48 * 4]


@pytest.mark.parametrize(
    ("fields", "steps", "scale"),
    [({}, 192, 2.5), ({"critic_steps": 3, "critic_rate": 1e-3}, 3, 1.0), ({"critic": "adapter"}, 2, 1.0)],
)
def test_archers_heads_train_longer_and_faster_unless_told_otherwise(fields, steps, scale):
    context = Tables(lambda request: "x")
    context.run(method_of("archer", critic_batch=1, **fields), [played(("s", "x", 1.0))])
    assert [update.lr_scale for update in context.fits] == [scale] * steps


def test_a_unit_of_archers_heads_is_active_whatever_its_biases():
    (head,) = {role.head for role in method_of("archer").roles() if role.head}

    def varies(head):
        torch.manual_seed(0)
        heads, features = ValueHeads(head, 8), torch.randn(5, 16)
        heads.calibrate(features, is_q := torch.zeros(5, dtype=torch.bool))
        for name, weight in heads.banks.named_parameters():
            weight.data = torch.randn(weight.shape) - (100 if name.endswith("bias") else 0)
        return heads(features, is_q).std(0).min() > 0

    assert varies(head) and not varies(replace(head, layer_norm=False))


def test_archers_v_learns_from_the_present_actors_actions_alone():
    known = {"old>x": 1.0, "old>y": 0.25, "new>x": 0.5}
    method, context = method_of("archer", critic_steps=1), Tables(lambda request: "y", twins=known)
    context.run(method, [played(("old", "x"))])
    context.run(method, [played(("new", "x"))])
    values = {
        (text(t.query.prompt_ids), t.rows[0][0]) for t in context.fits[-1].targets if t.query.kind == "v"
    }
    assert values == {("old", 0.25), ("new", 0.5)}


def test_to_archer_running_out_of_turns_is_a_failure():
    context = Tables(lambda request: "x", twins={"a": 1.0})
    context.run(method_of("archer", critic_steps=1), [played(("a", "x"), ending="max_turns")])
    assert {t.rows[0][0] for t in context.fits[0].targets if t.query.kind == "q"} == {0}


def test_eto_is_anchored_to_the_stages_start_and_to_the_winner():
    (update,), context = step("eto", spelling("abxx"))
    assert context.events == ["reference"] and (update.loss.beta, update.loss.nll) == (0.5, 1)


def test_an_action_that_always_won_outgrows_a_bad_rank():
    def value(visits, earned, rank):
        return Action(turn("a", "x"), [earned] * visits).value(rank, alpha=0.5)

    assert value(1, 1.0, rank=0) < value(1, 0.5, rank=1)
    assert value(4, 1.0, rank=0) > value(4, 0.5, rank=1)


def test_agent_q_compares_only_actions_that_were_tried_twice_at_one_task():
    episodes = [played(("a", said, reward)) for said, reward in zip("xxyyz", (1, 1, 0, 1, 0), strict=True)]
    (siblings,) = sibling_actions([*episodes, played(("a", "z"), group=1)], gamma=1, min_visits=2)
    assert [(action.turn.reply.text, action.returns) for action in siblings] == [("x", [1, 1]), ("y", [0, 1])]


def test_an_action_is_worth_all_rollouts_from_the_prompt_that_it_leads_to():
    lucky, unlucky = played(("a", "x"), ("c", "go", 1.0)), played(("a", "y"), ("c", "stop", 0.0))
    at_a, at_c = sibling_actions([lucky, unlucky], gamma=0.5, min_visits=1)
    assert [action.returns for action in (*at_a, *at_c)] == [[0.25], [0.25], [1.0], [0.0]]


def test_earlier_pairs_are_replayed_whole_until_they_leave_the_buffer():
    context, method = Tables(), method_of("agent_q", replayed_pairs=5, buffer_turns=4)
    for won, earlier in (("b", ""), ("c", "b"), ("d", "bc"), ("e", "cd")):
        updates = context.run(method, [played(("a", "x")), played(("a", won, 1.0))])
        assert sorted(flat(map(pairs, updates))) == [(each, "x") for each in earlier + won]


@pytest.mark.parametrize(("reward", "expected"), [(0.0, []), (1.0, [("y", "x")])])
def test_without_a_helper_only_the_search_decides(reward, expected):
    context = Tables(lambda request: "x")
    updates = context.run(
        method_of("agent_q", epochs=1), [played(("a", "x")), played(("a", "y", reward))] * 2
    )
    assert flat(map(pairs, updates)) == expected and not context.asked


def test_a_stored_method_takes_the_new_names_and_none_of_the_new_defaults():
    stored = {
        "method": {"name": "archer", "hidden": "{state}", "doubt": 0.1, "warmup": 3},
        "stages": [{"name": "mpo", "warmup": 1}, {"name": "ppo", "hidden": ""}],
    }
    recipe = migrated(stored, 2)
    archer, mpo, ppo = (METHODS[each["name"]].parse(each) for each in (recipe["method"], *recipe["stages"]))
    assert (archer.privileged, archer.first_token_penalty, archer.critic_warmup) == ("{state}", 0.1, 3)
    assert (mpo.warmup, ppo.turn_lam, ppo.critic_buffer, archer.choice_entropy) == (1, 1, 0, 0)
