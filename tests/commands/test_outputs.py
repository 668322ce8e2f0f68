"""No command writes over a file that is not its own, and what is recorded is on disk at once."""

import asyncio
import random
import re
import subprocess
import sys
from dataclasses import replace
from pathlib import Path
from xml.etree import ElementTree

import pytest
import tiny
import torch
from helpers import lines, small_run
from matplotlib.axes import Axes
from serving import post
from typer.testing import CliRunner

import etude
from etude.cli.main import app
from etude.commands.serve.recorder import RequestRecorder
from etude.core.policy import Reply
from etude.report.comparison import run_comparison
from etude.serve.calls import Call
from etude.store import live_file
from etude.store.outputs import EPISODES
from etude.view.comparison_plot import plot_comparison
from etude.view.comparison_table import describe_comparison


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    torch.set_num_threads(1)
    return etude.train(**small_run(tmp_path_factory.mktemp("runs") / "run", steps=1)).folder


def invoke(*words):
    return CliRunner().invoke(app, list(map(str, words)))


@pytest.mark.parametrize("name", ["notes.html", "figure.png", "figure.svg", "figure.pdf"])
def test_a_report_or_a_plot_replaces_only_its_own_kind(run, name):
    file = Path(name)
    words = ("view", run, "--export", file) if name.endswith("html") else ("compare", run, "--plot", file)
    file.write_text("<html>mine</html>")
    done = invoke(*words)
    assert (done.exit_code, file.read_text()) == (2, "<html>mine</html>") and "of Etude's" in done.stderr
    file.unlink()
    assert invoke(*words).exit_code == 0
    file.chmod(0o600)
    first = file.stat().st_ino
    assert invoke(*words).exit_code == 0
    assert file.stat().st_ino != first and file.stat().st_mode & 0o777 == 0o600


def test_a_plot_of_several_seeds_has_their_mean_and_range(run, monkeypatch):
    def evaluated(*successes):
        held_out = [
            {"step": n, "total_episodes": 10 * n, "figures": {"success": s}} for n, s in enumerate(successes)
        ]
        return {"curves": {}, "held_out": held_out}

    seeds, bands = iter([evaluated(0, 0.5, 1), evaluated(0.5, 1)]), []
    monkeypatch.setattr("etude.view.comparison_plot.overview", lambda run: next(seeds))
    monkeypatch.setattr(Axes, "fill_between", lambda axes, *band, **_: bands.append((axes.lines[-1], band)))
    plot_comparison([replace(row, runs=[run, run]) for row in run_comparison([run])], Path("plot.svg"))
    ((mean, band),) = bands
    assert (list(mean.get_ydata()), band) == ([25, 75], ((0, 10), (0, 50), (50, 100)))


def test_a_label_stays_text_in_a_plot_and_a_table(run):
    rows = [replace(row, label="a\x1b[2J\u202e\nb $x^$ <i>\uffff") for row in run_comparison([run])]
    plot_comparison(rows, Path("plot.svg"))
    ElementTree.parse("plot.svg")
    shown = "a\\x1b[2J\\u202e b $x^$ <i>\\uffff"
    assert shown[:20] in Path("plot.svg").read_text() and shown in describe_comparison(rows)


@pytest.mark.parametrize(
    "content", ['{"messages": [{"role": "user", "content": "hi"}]}\n', "{}\n", "[1]\n", "notes", "\xff"]
)
def test_traffic_is_not_added_to_another_kind_of_file(content):
    Path("chats.jsonl").write_text(content)
    done = invoke("serve", "no/such-model", "--record", "chats.jsonl")
    assert done.exit_code == 2 and "not a file of Etude's episodes" in done.stderr
    assert Path("chats.jsonl").read_text() == content


def call(text):
    return Call(messages=({"role": "user", "content": text},), model="m")


def test_episodes_are_added_only_to_a_file_in_utf_8():
    RequestRecorder(file := Path("traffic.jsonl"), pytest.fail).add("a", call("hi"), Reply("yes"))
    text = file.read_text()
    file.write_text(text, "utf-8-sig", newline="\r\n")
    EPISODES.check(file)
    file.write_text(text, "utf-16")
    with pytest.raises(etude.UsageError, match="not a file of Etude's episodes"):
        EPISODES.check(file)


def test_after_every_call_the_file_holds_each_episode_once_as_it_stands(monkeypatch):
    monkeypatch.setattr(live_file, "MIN_SPACES", 0)
    rng, file, expected, current = random.Random(0), Path("traffic.jsonl"), {}, {}
    traffic = RequestRecorder(file, pytest.fail)
    for number in range(60):
        name, move = rng.choice("abc"), rng.random()
        if name in current and move < 0.2:
            traffic.close(name, 1 if move < 0.1 else None)
            expected[current.pop(name)][1] = float(move < 0.1)
        else:
            opening = current.setdefault(name, str(number))
            traffic.add(name, call(opening), reply := Reply(f"reply {number}"))
            expected.setdefault(opening, [[], 0.0])[0].append(reply.text)
            if move > 0.7:
                traffic.withdraw(name, reply)
                expected[opening][0].pop()
            if not expected[opening][0]:
                del expected[current.pop(name)]
        found = [
            (e.start.text, [[t.reply.text for t in e.turns], e.reward]) for e in etude.read_episodes(file)
        ]
        assert sorted(found) == sorted(expected.items()) and len(lines(file)) == len(found)
        assert file.stat().st_size <= 3 * sum(len(line.strip()) for line in file.read_text().splitlines())


def test_a_file_that_was_changed_meanwhile_is_not_damaged_and_the_spaces_go_at_the_end():
    async def stop():
        keeping = asyncio.create_task(traffic.keep())
        await asyncio.sleep(0)
        keeping.cancel()

    traffic = RequestRecorder(file := Path("traffic.jsonl"), pytest.fail)
    traffic.add("a", call("first"), Reply("1"))
    file.write_text(file.read_text().replace("first", "other"))
    for text in "23":
        traffic.add("a", call("first"), Reply(text))
    asyncio.run(stop())
    assert [(e.start.text, len(e.turns)) for e in etude.read_episodes(file)] == [("other", 1), ("first", 3)]
    assert [line[0] for line in file.read_text().splitlines()] == ["{", "{"]


def test_a_recording_server_makes_a_token_and_loses_no_answered_call_when_it_is_killed():
    words = ["serve", tiny.model(), "--record", "traffic.jsonl", "--port", "0"]
    asked = {"messages": [{"role": "user", "content": "hi"}], "max_tokens": 2}
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    with subprocess.Popen([sys.executable, "-m", "etude", *words], **pipes) as server:
        try:
            url = server.stdout.readline().strip()
            token = next(found[1] for line in server.stderr if (found := re.search(r"API key: (\w+)", line)))
            assert post(f"{url}/chat/completions", asked)[0] == post(f"{url}/reward", 100)[0] == 401
            for name in ("a", "", "a"):
                assert post(f"{url}/chat/completions", asked, token, x_etude_episode=name)[0] == 200
            assert "Another server is recording" in invoke(*words).stderr
        finally:
            server.kill()
    assert [len(episode.turns) for episode in etude.read_episodes("traffic.jsonl")] == [1, 2]


@pytest.mark.parametrize("merge", [False, True])
def test_an_export_that_is_loaded_as_its_readme_says_samples_as_it_was_trained(run, merge):
    etude.export(run, "DIR", merge=merge)
    tool = {"type": "function", "function": {"name": "stock", "parameters": {"properties": {}}}}
    names = {"messages": [{"role": "user", "content": "?"}], "tools": [tool]}
    for code in re.findall("```python\n(.*?)```", Path("DIR/README.md").read_text(), re.DOTALL):
        exec(code, names)
    assert "stock()" in names["tokenizer"].decode(names["inputs"]["input_ids"][0])
    model = names["model"]
    assert model.dtype == torch.float32 and model.generation_config.top_k == 0
    ending = {"sequence_bias": {(tiny.END,): 100.0}, "max_new_tokens": 5}
    assert model.generate(input_ids=torch.tensor([[9, 9]]), **ending).tolist() == [[9, 9, tiny.END]]
