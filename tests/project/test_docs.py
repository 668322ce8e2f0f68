"""A page's blocks are run in order, and then its inline trainings, with tiny models and one small step.

Other inline commands are only checked, since they have placeholders or mention a command in passing.
"""

import json
import re
import runpy
import shlex
import subprocess
import sys
import tomllib
from functools import partial
from pathlib import Path
from unittest import mock

import huggingface_hub.constants
import manual
import outcomes
import pytest
import school
import serving
import typer
from helpers import ROOT, lines, require_programs, small_run
from sweeps import sweep
from typer.testing import CliRunner

import etude
from etude.cli.main import app
from etude.commands.serve.dispatcher import Dispatcher
from etude.commands.sweep import combinations
from etude.config import raw
from etude.config.recipe import Recipe
from etude.config.resolve import resolve
from etude.envs.alfworld.games import FETCH
from etude.view.server import Viewer

pytestmark = pytest.mark.xdist_group("docs")

# Commands in blocks that are checked and not run, and why.
NOT_RUN = {
    r"^make ": "It installs packages, and takes minutes or runs these tests.",
    r"^pip install ": "It would change the environment. test_install.py installs Etude.",
    r"^alfworld-download": "It downloads the games. The tests write small ones of their own.",
    r"^python (docs/|(-m )?benchmarks)": "It takes minutes or hours, or rewrites committed results.",
    r"hardware\.(learners|rollout_workers|address|servers)=|^torchrun ": (
        "It needs many devices. test_ranks.py, test_cluster.py and test_servers.py run two processes."
    ),
}
# These take longest, so only `make test-learning` runs their commands.
LONGEST = ("results",)
PROGRAMS = {
    "textworld_express|peckingorder|openmanus": ["java"],
    "env=(code|math)": ["bwrap"],
    "miniwob|ui_r1|world_of_bits": ["chromium", "chromedriver"],
}
MAKEFILE = (ROOT / "Makefile").read_text()
PLACEHOLDERS = {"METHOD": "grpo", "ENV": "frozenlake"}
OPEN = re.compile(r"\.\.\.|\bRUN\b")
# The most that a setting may be, once the recipe has been checked as it is written.
CAPS = {
    "steps": 1,
    "eval": {"episodes": 2, "best_of": 2, "candidates": 2, "samples": 2},
    "env": {"max_turns": 3},
    "agent": {"max_tokens": 4, "critique_tokens": 2},
    "method": dict.fromkeys(
        [
            "tasks_per_step",
            "group_size",
            "logged_tasks",
            "pairs_per_step",
            "candidates",
            "rollouts",
            "states",
        ],
        2,
    )
    | dict.fromkeys(["critic_steps", "actor_steps", "feature_steps", "expansions", "epochs"], 1)
    | {"actor_batch": 4, "critic_batch": 4},
    "hardware": {"cache_gb": 0.02},
}


def capped(settings, caps):
    changes = {}
    for key, cap in caps.items():
        if key in type(settings).model_fields:
            value = getattr(settings, key)
            changes[key] = (
                capped(value, cap) if isinstance(cap, dict) else cap if value is None else min(value, cap)
            )
    return settings.model_copy(update=changes)


@pytest.fixture
def reader(monkeypatch):
    """Runs are small, servers stop once they are up, and no model is downloaded."""
    parse = Recipe.parse

    def small(values):
        recipe = capped(parse(values), CAPS)
        if recipe.model.image_size:
            recipe = capped(recipe, {"model": {"image_size": 32}})
        return recipe.model_copy(update={"stages": tuple(capped(stage, CAPS) for stage in recipe.stages)})

    def interrupt(*_):
        raise KeyboardInterrupt

    monkeypatch.setattr(Recipe, "parse", small)
    monkeypatch.setattr(Dispatcher, "work", interrupt)
    monkeypatch.setattr(Viewer, "serve_forever", interrupt)
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    monkeypatch.setenv("ALFWORLD_DATA", "households")
    monkeypatch.setattr(sys, "path", [str(Path.cwd()), *sys.path])
    with serving.chat_server(school.tutor) as url:
        yield url


def filled_in(words):
    return [re.sub(r"\b[A-Z]+\b", lambda m: PLACEHOLDERS.get(m[0], m[0]), word) for word in words]


def on_loopback(words, url):
    """An endpoint becomes the stand-in at `url`, and a server takes a free port."""
    assert not any("://" in word and "@" not in word for word in words), "Write an endpoint as MODEL@URL."
    words = [re.sub(r"[\w./-]+@(URL|\w+://\S+)", f"stand-in@{url}", word) for word in words]
    return words + ["--host", "127.0.0.1", "--port", "0"] * (words[:2] == ["etude", "serve"])


def run(words, url):
    variables, words = manual.without_variables(words)
    line = shlex.join(words)
    if any(re.search(pattern, line) for pattern in NOT_RUN):
        return check(words)
    require_programs(*(name for word, names in PROGRAMS.items() if re.search(word, line) for name in names))
    assert words[0] == "etude", f"Only etude is run. Give NOT_RUN a reason for: {line}"
    words, earlier = on_loopback(words, url)[1:], outcomes.runs()
    # A resume has one more step to do.
    with mock.patch.dict(CAPS, steps=2 if "--resume" in words else 1):
        done = CliRunner().invoke(app, words, env=variables)
        assert done.exit_code == 0, f"{line}\n{done.output}"
        outcomes.verify(words, done.stdout, earlier, CAPS)


def check(words):
    """As far as can be told without running it."""
    line = shlex.join(words)
    match words:
        case ["etude", *rest]:
            check_etude(rest)
        case ["torchrun", *rest]:
            check_etude(rest[rest.index("etude") + 1 :])
        case ["make", target, *_]:
            assert re.search(rf"(?m)^{target}:", MAKEFILE), f"There is no such target: {line}"
        case ["pip", "install", "alfworld"] | ["alfworld-download"]:
            assert line in FETCH
        case ["pip", "install", target]:
            extras = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["optional-dependencies"]
            assert target.startswith(".") and set(re.findall(r"[\w-]+", target)) <= extras.keys(), line
        case ["python", "-m", module, *_]:
            path = ROOT / module.replace(".", "/")
            assert (path / "__main__.py").is_file() or path.with_suffix(".py").is_file(), line
        case ["python", script, *_]:
            assert (ROOT / script).is_file(), line
        case _:
            pytest.fail(f"There is no check for: {line}")


def check_etude(words):
    line, command = shlex.join(words), typer.main.get_command(app)
    while words and hasattr(command, "commands") and not words[0].startswith("-"):
        assert words[0] in command.commands, f"There is no such command: {line}"
        command, words = command.commands[words[0]], words[1:]
    flags = {flag for each in command.params for flag in (*each.opts, *each.secondary_opts)}
    written = {match[1] for word in words if (match := re.match(r"\[?(--[\w-]+)", word))}
    assert written <= {*flags, "--help"}, f"There is no such flag: {line}"
    if command.name == "train" and "--resume" not in words and not OPEN.search(line):
        given = filled_in(words)
        settings = [word.replace("@URL", "@http://127.0.0.1/v1") for word in given if "=" in word]
        name = next((word for word in given if "=" not in word and not word.startswith("--")), None)
        for overrides in combinations(settings, name).values() or [raw.from_arguments(settings)]:
            resolve(raw.starting_point(name, overrides), overrides)


def script_arguments(words):
    """What the command gives to Python, if it runs a script with arguments, itself or through make."""
    match words:
        case ["python", "-m", _] | ["python", _]:
            return None
        case ["python", *rest]:
            return rest
        case ["make", target, given] if given.startswith("ARGS="):
            script = re.search(rf"(?m)^{target}:.*\n\t.*python (\S+) \$\(ARGS\)", MAKEFILE)
            return script and [script[1], *shlex.split(given.removeprefix("ARGS="))]


def actions(name, text, url):
    """What a reader of the page does, in order, each with a label."""
    names = {"__name__": "reader"}
    for language, code in manual.blocks(text):
        if language == "sh":
            yield from ((shlex.join(words), partial(run, words, url)) for words in manual.commands(code))
        elif language == "python":
            yield code, partial(exec, compile(code, manual.file_name(code) or name, "exec"), names)
        elif language == "toml":
            Path("recipe.toml").write_text(code)
            yield code, partial(run, ["etude", "train", "recipe.toml"], url)
        elif language == "json":
            yield code, partial(json.loads, code)
        else:
            assert language in ("text", "{eval-rst}"), "Mark a block as sh, python, toml, json or text."
    for words in manual.inline_commands(text):
        if words[:2] == ["etude", "train"] and not OPEN.search(shlex.join(words)):
            yield shlex.join(words), partial(run, filled_in(words), url)


@pytest.mark.parametrize("name", manual.PAGES)
def test_a_pages_commands_flags_and_settings_exist(name, reader):
    text = manual.furnish(name)
    for language, code in manual.blocks(text):
        if language == "toml":
            Path("recipe.toml").write_text(code)
            check(["etude", "train", "recipe.toml"])
    for words in manual.all_commands(text):
        check(words)


def test_each_scripts_own_parser_takes_the_arguments_that_the_manual_gives_it():
    written = [words for text in manual.PAGES.values() for words in manual.all_commands(text)]
    wrong = [["benchmarks/speed.py", "--no-such-flag"], ["-m", "benchmarks.league", "try", "babyai"]]
    given = json.dumps([*filter(None, map(script_arguments, written)), *wrong])
    program = [sys.executable, ROOT / "tests/support/parse_only.py"]
    done = subprocess.run(program, input=given, capture_output=True, text=True, cwd=ROOT)
    assert done.returncode == 0 and json.loads(done.stdout) == wrong, done.stderr


@pytest.mark.parametrize("name", sweep(manual.PAGES, manual.PAGES.keys() - LONGEST))
def test_a_pages_code_works(name, reader):
    failures = []
    for label, action in actions(name, manual.furnish(name), reader):
        try:
            action()
        except Exception as error:
            error.add_note(f"In {name}.md: {label}")
            failures.append(error)
    if failures:
        raise ExceptionGroup(f"{name}.md does not work", failures)
    for file in Path().glob("runs/**/metrics.jsonl"):
        assert [(step["failed"], step["error"]) for step in lines(file) if step["failed"]] == [], file


@pytest.mark.parametrize(
    "line",
    ["train", "eval runs/a", "export runs/a out", "collect out=a.jsonl", "view runs/a --export a.html"],
)
def test_a_command_that_only_prints_and_exits_with_0_fails(line):
    with pytest.raises((AssertionError, etude.UsageError)):
        outcomes.verify(line.split(), "Done.", {}, CAPS)


def test_each_reason_for_not_running_is_needed():
    written = [shlex.join(words) for text in manual.PAGES.values() for words in manual.block_commands(text)]
    assert [pattern for pattern in NOT_RUN if not any(re.search(pattern, line) for line in written)] == []


@pytest.mark.parametrize(
    "line",
    [
        "etude train method=grpo method.no_such_field=1",
        "etude train hardware.learners=2 --no-such-flag",
        "etude train hardware.learners=2 method=no_such_method",
        "etude no-such-command",
        "make no-such-target",
        "python benchmarks/no_such_script.py",
        "pip install '.[no-such-extra]'",
        "cat README.md",
    ],
)
def test_a_wrong_or_unlisted_command_fails(line):
    with pytest.raises((AssertionError, etude.UsageError), match=r"no.such.|NOT_RUN"):
        run(shlex.split(line), None)


def test_the_guides_credit_rule_is_short_and_public_and_decides_the_advantages():
    code = manual.files_of(manual.PAGES["extending"])["my_rule.py"]
    assert len(code.splitlines()) < 40
    assert "from etude" not in code and set(re.findall(r"etude\.(\w+)", code)) <= set(etude.__all__)
    Path("my_rule.py").write_text(code)

    def first_group(out, **settings):
        game = {"env.name": f"{ROOT}/examples/guess.py:Guess", "env.max_turns": 4, "env.isolate": False}
        size = {"steps": 1, "method.tasks_per_step": 1, "method.group_size": 12}
        return etude.read_episodes(etude.train(**small_run(out, **game, **size, **settings)).folder, 1)

    def advantages(group):
        return [turn.notes.advantages[0] if turn.notes.advantages else 0 for e in group for turn in e.turns]

    usual, own = first_group("usual"), first_group("own", **{"method.credit": "my_rule.py:nearer"})
    assert [e.steps for e in own] == [e.steps for e in usual]
    expected = [value for values in runpy.run_path("my_rule.py")["nearer"](own) for value in values]
    assert any(expected) and advantages(own) == pytest.approx(expected, abs=1e-6)
    assert advantages(usual) != pytest.approx(expected, abs=0.01)
