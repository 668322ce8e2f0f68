"""The viewer in Chromium, its routes, and what a run notes for it."""

import json
import math
import shutil
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from chromium import MARKUP, viewing
from helpers import command, lines, small_run
from serving import etude_server, post
from toys import Cue, Dice

import etude
from etude.data.episodes.files import write_episodes
from etude.view import library
from etude.view.library import Library, Query
from etude.view.sources import RunSource
from etude.view.text_search import TextIndex, rows_with

DOT = "data:image/gif;base64,R0lGODlhAQABAIAAAP///wAAACH5BAEAAAAALAAAAAABAAEAAAICRAEAOw=="


class Hostile(Dice):
    def reset(self, task):
        if task.split == "train" and task.seed % 2:
            raise ValueError(MARKUP)
        return replace(super().reset(task), text=f"{MARKUP} {task.seed}")

    def step(self, action):
        step = super().step(action)
        return replace(step, reward={**step.reward, MARKUP: 0.0})


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    home = tmp_path_factory.mktemp("runs")
    torch.set_num_threads(1)
    groups = {"method.tasks_per_step": 6, "method.group_size": 4, "eval.episodes": 12}
    etude.train(
        **small_run(
            home / "critic",
            method="turn_ppo",
            steps=3,
            **groups,
            **{"env.name": Hostile, "env.max_failed_steps": 9},
        )
    )
    etude.train(**small_run(home / "plain", steps=4, **groups, **{"env.name": Cue}))
    return home / "critic", home / "plain"


def test_curves_of_several_runs_show_in_light_and_dark(runs, page):
    with viewing(*runs) as url:
        page.open(url)
        assert page.wait(".run h2") == ["critic", "plain"]
        assert len(page.texts("circle")) == len(page.texts(".interval")) == 4
        assert {"Entropy, nats", "Critic: explained variance", f"reward: {MARKUP}"} < set(
            page.texts(".figure h2")
        )
        assert "% sampling" in page.texts(".run")[0] and any(
            MARKUP in text for text in page.texts(".findings li")
        )
        page.click(".tabs button", "All metrics")
        assert "clip_share" in page.texts(".figure h2")
        colours = []
        for scheme in ("dark", "light"):
            page.scheme(scheme)
            colours += page.style("body", "background-color")
        assert colours == ["rgba(17, 20, 24, 1)", "rgba(244, 245, 247, 1)"]


def test_the_page_follows_a_run_that_goes_on(runs, page):
    shutil.copytree(runs[1], "live")
    with viewing(Path("live")) as url:
        page.open(url)
        assert "4 steps" in page.wait(".run")[0]
        etude.train(resume="live", steps=5)
        page.wait(".run", lambda cards: "5 steps" in cards[0] and "finished" in cards[0])


@pytest.mark.parametrize("exported", [False, True], ids=["served", "exported"])
def test_episodes_are_found_and_shown_as_text_as_a_tree_and_side_by_side(runs, page, exported):
    played = etude.read_episodes(runs[0], 2)
    wanted = next(episode for episode in played if episode.turns)
    group = [episode for episode in played if episode.group == wanted.group]
    with viewing(*runs) as url:
        if exported:
            done = command("view", *runs, "--export", "report.html")
            assert "\x1b" not in done.stderr and "\\x1b[2J[red]" in done.stderr
            url = Path("report.html").absolute().as_uri()
        page.open(f"{url}#episodes")
        page.wait(".episode")
        page.enter("step", "2")
        page.enter("outcome", "fault")
        page.wait(".entry", lambda found: len(found) == sum(episode.failed for episode in played) > 0)
        page.enter("outcome", "")
        page.enter("text", f"[RED] {wanted.task.seed}")
        page.wait(".entry", lambda found: len(found) == len(group))
        page.click(".entry")
        page.wait(".episode h2", lambda found: found == [f"critic · {wanted.task.id} · step 2"])
        assert page.texts(".message .text")[0] == f"{MARKUP} {wanted.task.seed}"
        assert page.texts(".reply .text") == [
            t.reply.text + "<|end|>" * (t.reply.text == "1") for t in wanted.turns
        ]
        assert len(page.texts(".reply .trained")) == sum(len(t.reply.tokens.decisions) for t in wanted.turns)
        tip = page.driver.find_element("css selector", ".reply .trained").get_attribute("title")
        assert float(tip.split()[1][:-1]) == pytest.approx(
            math.exp(wanted.turns[0].reply.tokens.logprobs[0]), 0.01
        )
        assert all(word in page.texts(".episode")[0] for word in ("value ", "advantage ", "cost -0.3"))
        page.click(".tabs button", "Tree")
        openings = page.wait(".pane > .tree > li > .node:first-child b")
        assert sorted(openings) == sorted({f"→ {episode.turns[0].reply.text}" for episode in group})
        page.enter("text", "")
        page.enter("step", "")
        page.enter("split", "test")
        page.click(".entry", "test-3")
        page.click(".tabs button", "Before and after")
        page.wait(
            ".sides h2", lambda found: found == ["critic · test-3 · step 0", "critic · test-3 · step 3"]
        )
        fetched = page.driver.execute_script(
            "return performance.getEntriesByType('resource').map((e) => e.name)"
        )
        assert all(name.startswith(url.partition("?")[0]) for name in fetched) and bool(fetched) != exported


def test_only_pictures_that_an_episode_holds_are_shown(runs, page):
    shutil.copytree(runs[1], "run")
    episode = etude.read_episodes("run", 4)[0]
    urls = [DOT, "http://127.0.0.1:9/spy.png", "data:image/svg+xml;base64,AAAA"]
    seen = {"role": "user", "content": [{"type": "image_url", "image_url": {"url": url}} for url in urls]}
    turns = (replace(episode.turns[0], messages=(seen,)),)
    write_episodes(Path("run/episodes/step-000004.parquet"), [replace(episode, turns=turns)], 4)
    with viewing(Path("run")) as url:
        page.open(f"{url}#episodes")
        assert "[image: http://127.0.0.1:9/spy.png]" in page.wait(".message")[0]
        assert [img.get_attribute("src") for img in page.driver.find_elements("tag name", "img")] == [DOT]


def test_a_search_goes_on_where_it_stopped(runs, monkeypatch):
    monkeypatch.setattr(library, "PAGE", 7)
    found, more = [], {}
    while more is not None:
        answer = Library(RunSource(runs[1], 0)).search(Query(outcome="failure", text="?", **more))
        found, more = [*found, *((e["step"], e["row"]) for e in answer["episodes"])], answer["more"]
    steps = [(step, etude.read_episodes(runs[1], step)) for step in (4, 3, 2, 1)]
    assert found == [(step, row) for step, own in steps for row, e in enumerate(own) if not e.success]
    assert Library(RunSource(runs[1], 0)).search(Query(text="nowhere"))["episodes"] == []


def test_the_index_of_texts_agrees_with_the_search_of_each_row(runs):
    file, index = Path(shutil.copy(runs[0] / "episodes/step-000001.parquet", ".")), TextIndex()
    found = {}
    for text in ("[RED]", "roll", "go back", "ValueError", '"', "role", "content", "user", "nowhere"):
        found[text] = index.may_hold(text, file)
        assert found[text] == bool(rows_with(text, file)), text
    assert [text for text in found if found[text]] == ["[RED]", "roll", "go back", "ValueError"]
    shutil.copy(runs[1] / "episodes/step-000001.parquet", file)
    assert not index.may_hold("go back", file)


def test_no_route_reads_outside_the_run_and_none_runs_its_code(runs):
    shutil.copytree(runs[1], "run")
    Path("trap.py").write_text("open('ran', 'w')")
    recipe = Path("run/recipe.toml")
    recipe.write_text(recipe.read_text().replace("sources/toys.py", "../trap.py"))
    Path("secret.txt").write_text("SECRET")
    Path("run/episodes/step-000009.parquet").symlink_to(runs[0] / "episodes/step-000001.parquet")
    with etude_server("view", "run") as url:
        url, _, token = url.partition("?token=")
        assert url.startswith("http://127.0.0.1:") and len(token) >= 32
        (shown,) = post(f"{url}api/runs", None, token)[1]
        assert shown["env"] == "trap.py:Cue"
        group = f"api/group?run={shown['id']}&split=train"
        assert post(f"{url}{group}&step=1&row=0", None, token)[0] == 200
        for route in ("", "api/runs", "api/stamps", f"{group}&step=1&row=0"):
            assert [post(url + route, None, key)[0] for key in ("", token[:-1], "é")] == [401] * 3
        for route in (
            "../secret.txt",
            "%2e%2e/secret.txt",
            "recipe.toml",
            "api/episodes?run=..",
            f"api/episodes?run={shown['id']}&split=..",
            f"api/diagnosis?run={shown['id']}&step=0&against=..",
            f"{group}&step=9&row=0",
            f"{group}&step=../../secret&row=0",
            f"{group}&step=1&row=-1",
        ):
            status, answer = post(url + route, None, token)
            assert status == 404 and "SECRET" not in json.dumps(answer)
        assert post(f"{url}api/runs", None, token, Host="rebound.example")[0] == 403
    assert not Path("ran").exists()


def test_a_turn_notes_exactly_what_was_trained(runs):
    episodes, step = etude.read_episodes(runs[1], 1), lines(runs[1] / "metrics.jsonl")[0]
    notes = [turn.notes for episode in episodes for turn in episode.turns]
    assert sum(bool(each.trained) for each in notes) == step["turns_trained"]
    assert all(e.turns[0].notes.advantages[0] > 0 for e in episodes if e.success and e.turns[0].notes.trained)
    etude.train(**small_run("flat", steps=1, **{"env.name": Cue, "env.sign": 0.0, "method.explore": 0}))
    assert not any(turn.notes.trained for episode in etude.read_episodes("flat", 1) for turn in episode.turns)
    etude.train(**small_run("shown", method="sft", steps=1))
    turn = etude.read_episodes("shown", 1)[0].turns[0]
    assert "".join(turn.notes.pieces).startswith(turn.reply.text) and set(turn.notes.advantages) == {1}
