"""Images: through sampling, training, storage, capture and the viewer."""

import base64
import copy
import io
import pickle
from dataclasses import replace
from pathlib import Path

import numpy as np
import pyarrow.parquet as pq
import pytest
import tiny
import torch
import transformers
from helpers import TOYS, final_state, lines, play, require_programs, shared_file, small_run
from PIL import Image
from toys import Lamp

import etude
from etude.collect.request import RolloutRequest
from etude.collect.scripted import ScriptedSampler
from etude.core.images import clean_images, in_parts, opened, parts_of, url_of
from etude.core.policy import ACTOR, Request
from etude.core.task import Task
from etude.engine.model.vision import vision_of
from etude.envs.screens.steps import Label, rule_reward
from etude.envs.web.miniwob import coarse, percent
from etude.serve.calls import Refusal, conversation
from etude.view.library import Library
from etude.view.sources import RunSource
from tests.engine.test_runners import outcome

PIXELS = np.random.default_rng(0).integers(0, 256, (3, 12, 20, 3), np.uint8)
A, B, C = clean_images(list(PIXELS))


def looking(*turns, seed=0, **options):
    messages = [
        message
        for images in turns
        for message in (
            {"role": "assistant", "content": "ok"},
            {"role": "user", "content": "<image>?", "images": images},
        )
    ]
    return Request(tuple(messages[1:]), seed, **options)


REQUESTS = [
    looking(*turns, seed=n, **kind)
    for n, turns in enumerate([([A],), ([B],), ([A], [B]), ([A], [C]), ([A, B],), ([],)])
    for kind in ({"max_tokens": 3}, {"choices": ("1", "10", "x")})
]


def seeing(**settings):
    return tiny.engine(tiny.seeing_model(), **settings)


def small(out, **settings):
    return small_run(out, **{"model.name": tiny.seeing_model(), "env.name": Lamp, **settings})


def test_log_probabilities_are_those_of_transformers_given_the_pixels():
    engine = seeing(moved=False)
    (reply,) = tiny.sample(engine, [looking([A], [B], max_tokens=4)])
    stock = transformers.AutoModelForImageTextToText.from_pretrained(tiny.seeing_model())
    tokens = reply.tokens
    ids = [
        stock.config.image_token_id if token < 0 else token for token in tokens.prompt_ids + tokens.reply_ids
    ]
    pixels = engine.chat.images._processor.image_processor(
        [[opened(A), opened(B)]], do_image_splitting=False, size={"longest_edge": 32}, return_tensors="pt"
    )
    assert ids.count(stock.config.image_token_id) == 8
    logprobs = stock(torch.tensor([ids]), **pixels).logits[0, len(tokens.prompt_ids) - 1 :].log_softmax(-1)
    assert logprobs[range(4), list(tokens.reply_ids)].tolist() == pytest.approx(tokens.logprobs, abs=1e-4)


@pytest.mark.parametrize("settings", [{}, {"lora_layers": "all"}, {"train": "full"}])
def test_the_paths_agree_with_images_in_the_tree_and_each_is_encoded_once(settings):
    tree, plain = (
        seeing(hardware={"pack_tokens": 20}, **settings),
        seeing(hardware={"path": "plain"}, **settings),
    )
    assert tree.runner.name == "tree" and not tree.fallback
    turns, expected = ([reply.tokens for reply in tiny.sample(engine, REQUESTS)] for engine in (tree, plain))
    assert [turn.reply_ids for turn in turns] == [turn.reply_ids for turn in expected]
    torch.testing.assert_close(outcome(tree, turns), outcome(plain, turns), atol=1e-4, rtol=1e-3)
    assert vision_of(tree.roles.models()[0]).encoded == 3
    assert not any(w.grad is not None for name, w in tree.weights[ACTOR].items() if "vision" in name)


def test_a_prefix_is_shared_only_where_the_images_are_equal():
    engine = seeing()
    same, again, other = (
        tiny.sample(engine, [looking([url], choices=("x", "y"))])[0].tokens for url in (A, A, B)
    )
    assert same == again and len(same.prompt_ids) == len(other.prompt_ids)
    before = engine.runner.computed
    scores = engine.logprobs(ACTOR, [same, again, replace(other, reply_ids=same.reply_ids)])
    assert scores[0] == scores[1] != scores[2]
    assert engine.runner.computed - before == 2 * len(same.prompt_ids) - 3


def test_tokens_carry_their_image_to_another_process():
    url = clean_images([Image.new("RGB", (5, 5), "teal")])[0]
    tokens = tiny.sample(seeing(), [looking([url], max_tokens=1)])[0].tokens
    sent = pickle.dumps(copy.deepcopy(tokens))
    assert sent.count(url.encode()) == 1 and pickle.loads(sent) == tokens
    assert url_of(parts_of(pickle.loads(sent).prompt_ids[3])[0]) == url


@pytest.mark.parametrize("method", ["gigpo", "digirl", "digi_q", "coso"])
def test_a_run_on_pictures_resumes_exactly(method):
    few = {"method.critic_steps": 2} if method != "gigpo" else {}
    few |= (
        {"method.logged_tasks": 4, "method.candidates": 2, "method.feature_steps": 1}
        if method == "digi_q"
        else {}
    )
    etude.train(**small("whole", method=method, steps=3, **few))
    etude.train(**small("parts", method=method, steps=2, **few))
    etude.train(resume="parts", steps=3)
    assert final_state("whole") == final_state("parts")
    assert all(step["updates"] or step["critic_updates"] for step in lines("whole/metrics.jsonl"))


def test_a_file_holds_each_image_once_and_the_viewer_and_an_export_show_them():
    result = etude.train(**small("run", **{"env.name": f"{TOYS}:Lamp"}))
    table = pq.read_table("run/episodes/step-000001.parquet")
    assert str(table.to_pylist()).count("data:image/png") == 2
    episodes = etude.read_episodes("run", 1)
    assert len({turn.state for e in episodes for turn in e.turns}) == 2
    assert episodes[-1].turns[0].messages[0]["images"] == list(episodes[-1].start.images)
    (shown, *_) = Library(RunSource(Path("run"), 0)).groups("train", 1, [len(episodes) - 1])[-1]["turns"]
    assert shown["messages"][0]["content"][0]["image_url"]["url"] == episodes[-1].start.images[0]
    merged = etude.export("run", "merged", merge=True)
    assert etude.evaluate(merged, env=Lamp, episodes=4).reward_mean == result.after.reward_mean
    etude.train(
        **small("again", data="run/episodes/step-000001.parquet", method="sft", **{"method.group_size": None})
    )


def test_both_protocols_bring_images_and_nothing_is_fetched():
    source = {"type": "base64", "media_type": "image/png", "data": A.partition(",")[2]}
    wanted = {"role": "user", "content": "Look.", "images": [A]}
    for block in ({"type": "image_url", "image_url": {"url": A}}, {"type": "image", "source": source}):
        assert conversation([{"role": "user", "content": [block, {"type": "text", "text": "Look."}]}]) == (
            wanted,
        )
    assert conversation([in_parts(wanted)]) == (wanted,)
    for url, message in (("http://127.0.0.1:1/a.png", "nothing is fetched"), (A[:60], "damaged|base 64")):
        with pytest.raises(Refusal, match=message):
            conversation([in_parts({**wanted, "images": [url]})])


def test_a_captured_agent_trains_on_the_pictures_that_it_sends():
    import openai

    def agent(task, base_url, api_key):
        with openai.OpenAI(base_url=base_url, api_key=api_key) as client:
            message = in_parts({"role": "user", "content": "?", "images": [(A, B)[task["seed"] % 2]]})
            return len(
                client.chat.completions.create(model="m", messages=[message]).choices[0].message.content
            )

    etude.train(**small("run", steps=1, **{"env.name": None, "agent.function": agent}))
    assert lines("run/metrics.jsonl")[0]["gap"] < 1e-4
    assert {e.turns[0].messages[0]["images"][0] for e in etude.read_episodes("run", 1)} <= {A, B}


def test_a_model_that_cannot_see_says_so():
    with pytest.raises(etude.RunError, match="only a local vision-language model"):
        etude.train(**small_run("run", **{"env.name": Lamp}))


def test_what_is_no_usable_image_is_refused():
    Image.new("1", (6000, 6000)).save(huge := io.BytesIO(), "PNG")
    svg = "data:image/svg+xml;base64," + base64.b64encode(b"<svg/>").decode()
    for images, message in (
        ([huge.getvalue()], "pixels"),
        ([svg], "none of"),
        (A, "a list"),
        ([A] * 17, "limit"),
    ):
        with pytest.raises((ValueError, TypeError), match=message):
            etude.Observation("", images=images)


def test_babyai_is_played_by_picture():
    (seen,) = play(1, env={"name": "babyai", "view": "picture", "max_turns": 3})
    assert "You see" not in seen.start.text and opened(seen.start.images[0]).size == (224, 224)
    assert len({turn.state for turn in seen.turns}) > 1


@pytest.mark.parametrize("level", ["click-button", "enter-text"])
def test_miniwob_is_solved_by_screenshot_and_click(level):
    from helpers import recipe

    from etude.collect.runner import Runner

    require_programs("chromium", "chromedriver")
    given = recipe(
        env={"name": "miniwob", "level": level, "view": "screenshot", "max_turns": 4, "concurrency": 1}
    )
    plays = [RolloutRequest(Task(str(n), n), n) for n in range(2)]
    with Runner(given.env, given.agent) as runner:
        solved, missed = (
            runner.play(plays, None),
            runner.play(plays, ScriptedSampler(lambda r: "click 99 01")),
        )
    assert all(e.success and opened(e.start.images[0]).size == (160, 210) for e in solved)
    assert [e.start for e in missed] == [e.start for e in solved] and not any(e.success for e in missed)
    assert (
        solved[0].start.images != solved[1].start.images
        and "button" not in solved[0].start.text.split("\n")[1]
    )


@pytest.mark.parametrize(
    ("answer", "reward"),
    [
        ("click 15 30", 3),
        ("click 10 20", 3),
        ("click 20 40", 3),
        ("click 21 30", 2),
        ("click", 2),
        ("scroll up", 1),
    ],
)
def test_ui_r1_pays_for_type_place_and_format(answer, reward):
    label = Label("click", (10, 20, 20, 40))
    assert (
        sum(rule_reward(f"<think>I could click 15 30</think><answer>{answer}</answer>", label).values())
        == reward
    )
    assert sum(rule_reward(answer, label).values()) == reward - 1
    assert sum(rule_reward("<think></think><answer>scroll up</answer>", Label("scroll")).values()) == 3


def test_miniwobs_expert_clicks_the_middle_of_a_cell_unless_that_would_miss():
    assert percent(coarse((20.0, 50.0, 52.0, 84.0))) == "35 65"
    assert percent(coarse((30.0, 50.0, 34.0, 84.0))) == "32 67"


def test_ui_r1s_records_are_read_and_a_missing_screenshot_is_named():
    import json

    file = shared_file("data/uir1_android_actions.json")
    settings = {
        "env": {"name": "screen_steps", "tasks": str(file), "folder": "shots"},
        "out": "episodes.parquet",
    }
    with pytest.raises(etude.UsageError, match=r"cannot read the screenshot .*screenshot_\d+\.png"):
        etude.collect_episodes(model="expert", **settings)
    Path("shots").mkdir()
    for record in json.loads(file.read_text()):
        Image.new("1", (1080, 2400)).save(Path("shots", record["image"]))
    assert etude.collect_episodes(model="expert", episodes=40, **settings).success == 1
    for played in etude.read_episodes("episodes.parquet"):
        truth, action = played.task.data["gt"], played.steps[0][0]
        assert truth["action_type"] in action
        assert "x" not in truth or abs(int(action.split()[1]) * 10.8 - truth["x"]) < 11
