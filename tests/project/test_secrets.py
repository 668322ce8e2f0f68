"""Credentials reach nothing that is shared, a key goes to one address, and text cannot steer a terminal."""

import importlib.machinery
import json
import os
import shlex
import subprocess
import sys
import types
from pathlib import Path

import pytest
import serving
import typer
from helpers import play, play_task, results, saying, small_run
from toys import Flat

import etude
from etude.cli.common import working
from etude.utils.credentials import masked, masked_result, masked_settings
from etude.utils.errors import MAX_MESSAGE, describe
from etude.utils.keys import OWN_VARIABLES
from etude.utils.text import printable
from etude.view.document import report
from etude.view.sources import Sources

KEY = "made0up1key2for3tests"


@pytest.mark.parametrize(
    "text",
    [
        "404 for url: https://api.example/weather?q=Paris&appid=K",
        "Max retries exceeded with url: /weather?anything=K (Caused by",
        "cannot reach postgres://me:K@db.example:5432/shop",
        "https://hooks.example/services/T0/K failed",
        "{'Authorization': 'Basic K', 'Accept': 'text/html'}",
        "Authorization: Bearer K",
        '{"x-api-key": "K"}',
        "Incorrect API key provided: K.",
        "Command '['curl', '-H', 'X-Auth-Token: K']' returned 7",
        "Command '['tool', '--token', 'K']' returned 1",
        "tool --client-secret K --verbose",
        "connect(host='db', password='K')",
        "sk-K was revoked",
    ],
)
def test_a_credential_is_known_by_its_place(text):
    assert KEY not in describe(ValueError(text.replace("K", KEY)))


@pytest.mark.parametrize(
    "text",
    [
        "Expected key=value, but got 'x'. Unknown key: 'temperature'",
        "max_tokens=100000000 method.first_token_penalty=0.123456789",
        "https://huggingface.co/HuggingFaceTB/SmolLM2-135M-Instruct/resolve/main/config.json",
        "no order #W2378156 for user yusuf_rossi_9620. Is it 1? Or=2",
        "revision 12fd25f77366fa6b3b4b768ec3050bf629380bac in hf_hub_download_with_retries",
    ],
)
def test_an_ordinary_message_is_left_alone(text):
    assert masked(text) == text


def test_a_secret_variables_value_is_known_anywhere_unless_it_is_a_mere_word(monkeypatch):
    monkeypatch.setenv("WEATHER_TOKEN", KEY)
    monkeypatch.setenv("DB_PASSWORD", "postgres")
    assert masked_result(f"postgres said <{KEY}> at /a?b=c") == "postgres said <***> at /a?b=c"
    assert KEY[:6] not in describe(ValueError("x" * (MAX_MESSAGE - 10) + KEY))


def test_of_a_command_only_the_program_its_script_and_its_options_names_are_shared():
    env = {"mcp": ["python srv.py --token K", "https://mcp.example/?k=K"], "api_key": "K", "prompt": "Hi"}
    assert masked_settings({"env": env, "agent": {"command": "env A=K ./run -pK --x=K K -v"}}) == {
        "env": {
            "mcp": ["python srv.py --token ***", "https://mcp.example/?k=***"],
            "api_key": "***",
            "prompt": "Hi",
        },
        "agent": {"command": "env *** *** -p*** --x=*** *** -v"},
    }


def test_a_tools_error_reaches_neither_the_model_nor_the_episode():
    def weather(fault: bool):
        raise (ConnectionError if fault else OSError)(f"401 for url: https://api.example/w?appid={KEY}")

    policy = saying(("weather", {"fault": False}), ("weather", {"fault": True}))
    episode = play_task({"question": "?", "answer": "1"}, policy, env={"name": "tools", "tools": [weather]})
    assert "appid=***" in results(episode)[0] and "appid=***" in episode.error and KEY not in repr(episode)


def test_a_commands_key_reaches_no_export_report_tracker_or_episode(monkeypatch):
    argument, opened = "another9made8up7argument", []
    wandb = types.ModuleType("wandb")
    wandb.__spec__ = importlib.machinery.ModuleSpec("wandb", None)
    tracked = types.SimpleNamespace(log=opened.append, define_metric=lambda *a, **k: 0)
    wandb.init = lambda **options: opened.append(options) or tracked
    monkeypatch.setitem(sys.modules, "wandb", wandb)
    Path("agent.sh").write_text(
        'read task; case "$task" in *test-1*) echo "what is $2" >&2; exit 1; esac; echo 1'
    )
    settings = {"agent.command": shlex.join(["sh", "agent.sh", "-k", argument]), "sinks": "wandb"}
    etude.train(**small_run("run", steps=1, **{"env.name": None, **settings}))
    etude.export("run", "export")
    errors = [episode.error for episode in etude.read_episodes("run/evaluations/step-000001.parquet")]
    assert any("what is ***" in str(error) for error in errors)
    assert opened[0]["settings"]["x_disable_meta"] and "held_out/pass_at_k/1" in opened[1]
    written = [
        file for file in Path().rglob("*") if file.is_file() and argument.encode() in file.read_bytes()
    ]
    assert written == [Path("run/recipe.toml")]
    assert argument not in repr([errors, opened, report(Sources([Path("run")]), print)])


class Spy(Flat):
    def reset(self, task):
        inherited = subprocess.check_output(["env"], text=True).splitlines()
        return etude.Observation(" ".join(line for line in inherited if KEY in line), ["x"])


@pytest.mark.parametrize("workers", [0, 1])
def test_no_program_that_an_environment_starts_inherits_etudes_keys(monkeypatch, workers):
    for name in (*OWN_VARIABLES, "THEIRS"):
        monkeypatch.setenv(name, KEY)
    (episode,) = play(1, env={"name": Spy, "workers": workers})
    assert episode.start.text == f"THEIRS={KEY}" and all(os.environ[name] == KEY for name in OWN_VARIABLES)


def test_an_oracle_in_a_worker_still_has_its_key(monkeypatch):
    keys = []
    monkeypatch.setenv("ETUDE_API_KEY", KEY)
    with serving.chat_server(lambda body: keys.append(body["key"]) or "Yes") as url:
        env = {"name": "twenty_questions", "oracle": url, "workers": 1, "max_turns": 1}
        play(1, saying("Is it soft to the touch?"), env=env)
    assert keys == [f"Bearer {KEY}"]


def test_each_key_goes_to_one_server(monkeypatch):
    heard = {}

    def server(name, text):
        def answer(body, headers):
            heard.setdefault(name, set()).update(value for value in headers.values() if KEY in value)
            return {"data": [{"id": "m"}], "choices": [{"message": {"content": text}}]}

        return serving.json_server(answer)

    with server("model", "x") as model, server("judge", json.dumps({"scores": [1]})) as judge:
        settings = {"env": Flat, "judge": {"name": judge, "success_at": 1}, "episodes": 1}
        monkeypatch.setenv("ETUDE_API_KEY", f"{KEY}-model")
        with pytest.raises(etude.UsageError, match="ETUDE_API_KEYS="):
            etude.evaluate(model, **settings)
        assert not heard
        monkeypatch.setenv("ETUDE_API_KEYS", f"{judge}/v1={KEY}-judge=")
        monkeypatch.setenv("OPENAI_CUSTOM_HEADERS", f"X-Proxy-Key: {KEY}\nAuthorization: Bearer {KEY}")
        monkeypatch.setenv("OPENAI_ORG_ID", KEY)
        assert etude.evaluate(model, **settings).scored == 1
        monkeypatch.setenv("ETUDE_API_KEYS", KEY)
        with pytest.raises(etude.UsageError, match="URL=KEY"):
            etude.evaluate(model, **settings)
    assert heard == {"model": {f"Bearer {KEY}-model"}, "judge": {f"Bearer {KEY}-judge="}}


@pytest.mark.parametrize("traceback", [False, True])
def test_an_errors_text_forges_no_line_and_steers_no_terminal(traceback, capsys):
    text = f"\x1b[2J\u202e\rall is well\u2028\nHeld-out success: 100.0% /w?appid={KEY}"
    with pytest.raises(typer.Exit), working(traceback):
        raise RuntimeError(text) from ValueError(text)
    said = capsys.readouterr().err
    assert "\\x1b[2J\\u202e\\rall is well\\u2028\n  | Held-out success" in said and KEY not in said
    assert all(line.startswith(("  | ", "Error: ", "ValueError: ")) for line in said.splitlines())
    assert said.count("Held-out success") == (3 if traceback else 1)
    assert printable("שלום\tcafé 日本") == "שלום\tcafé 日本"
