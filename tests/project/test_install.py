"""What needs other packages than the checkout's: installs of Etude, and agents on other libraries.

These run with `make test-install`.
"""

import json
import os
import shutil
import subprocess
import sys
import sysconfig
import venv
from pathlib import Path

import manual
import pytest
import tiny
from helpers import ROOT, arguments, lines, small_run

import etude

pytestmark = pytest.mark.install
FRAMEWORKS = ROOT / "examples/frameworks"
# Added to the tutorial's commands. Its whole run is in docs/results.md.
SHORTER = {
    "train": ["stages.0.steps=2", "steps=1", "eval.episodes=7"],
    "eval": ["episodes=14"],
}
TASKSET = """import verifiers.v1 as vf

__all__ = ["Lengths"]


class Length(vf.Task[vf.TaskData]):
    @vf.reward(weight=0.5)
    async def long(self, trace: vf.Trace) -> float:
        return len(trace.last_reply) + self.data.idx


class Lengths(vf.Taskset[Length, vf.TasksetConfig]):
    def load(self):
        return [Length(vf.TaskData(prompt=f"Say {n}."), self.config.task) for n in range(10)]
"""


def environment(folder, *packages):
    """The folder of its programs."""
    venv.create(folder, with_pip=True)
    programs = Path(folder, "bin").absolute()
    subprocess.run([programs / "pip", "install", "-q", "--no-compile", *packages], check=True)
    return programs


@pytest.fixture(scope="module", params=["wheel", "git"])
def installed(request, tmp_path_factory):
    home, package = tmp_path_factory.mktemp(request.param), f"git+file://localhost{ROOT.as_posix()}"
    if request.param == "wheel":
        subprocess.run(
            [sys.executable, "-m", "pip", "wheel", "-q", "--no-deps", "-w", home, ROOT], check=True
        )
        package = next(home.glob("*.whl")).as_uri()
    yield environment(home / "env", "-c", ROOT / "constraints.txt", f"etude[tools,gguf] @ {package}")
    shutil.rmtree(home)


def test_the_quick_start_runs_from_an_install(installed):
    result = json.loads(subprocess.check_output([installed / "etude", "train", "--json"]))
    assert result["episodes"] <= 1500 and result["after"]["success"] >= 0.9


def test_the_tutorial_runs_from_an_install(installed):
    shutil.copytree(ROOT / "examples/sql", ".", dirs_exist_ok=True)
    page = manual.PAGES["tutorial"]
    for program, command, *rest in manual.block_commands(page):
        if program == "etude":
            more = ["--export", "report.html"] if command == "view" else SHORTER.get(command, [])
            subprocess.run([installed / "etude", command, *rest, *more], check=True)
    (script,) = [code for language, code in manual.blocks(page) if "etude.load" in code]
    assert subprocess.check_output([installed / "python", "-c", script]).strip()
    assert [step["failed"] for step in lines("runs/sql/metrics.jsonl")] == [0, 0, 0]
    assert lines("runs/sql/evaluations.jsonl")[-1]["success"] > 0 and Path("sql-agent/model.gguf").exists()


@pytest.fixture(scope="module")
def with_frameworks(tmp_path_factory):
    """A Python that has the four libraries, and behind them the checkout's packages."""
    home = tmp_path_factory.mktemp("frameworks")
    programs = environment(home, "-r", FRAMEWORKS / "requirements.txt")
    (packages,) = home.glob("lib/*/site-packages")
    (packages / "checkout.pth").write_text(f"import site; site.addsitedir({sysconfig.get_path('purelib')!r})")
    return programs / "python"


def captured(**agent):
    small = {"model.name": tiny.model(max_position_embeddings=32768), "steps": 1, "eval.episodes": 2}
    settings = small_run("run", **small, **{"method.tasks_per_step": 1, "method.group_size": 2}, **agent)
    return {key: value for key, value in settings.items() if key != "env.name"}


@pytest.mark.parametrize("library", ["agents_sdk", "pydantic_ai", "smolagents", "dspy"])
def test_an_agent_on_another_library_is_captured_without_a_fault(with_frameworks, library):
    settings = captured(**{"agent.function": f"{FRAMEWORKS}/with_{library}.py:run"})
    subprocess.run([with_frameworks, "-m", "etude", "train", *arguments(settings)], check=True)
    episodes = etude.read_episodes("run", 1)
    assert [episode.error for episode in episodes] == [None, None]
    assert all("Which town is parcel" in str(episode.turns[0].messages) for episode in episodes)
    assert all(turn.reply.tokens for episode in episodes for turn in episode.turns)


def test_an_environment_of_verifiers_gives_its_tasks_and_its_weighted_rewards(monkeypatch):
    programs = environment("env", "verifiers==0.4.0", "uv")
    monkeypatch.setenv("PATH", f"{programs}{os.pathsep}{os.environ['PATH']}")
    monkeypatch.setenv("PYTHONPATH", str(Path.cwd()))
    Path("lengths.py").write_text(TASKSET)
    adapter = [programs / "python", ROOT / "examples/capture/verifiers_adapter.py", "env.toml"]
    Path("env.toml").write_text(config := 'taskset.id = "lengths"\nagent.harness.id = "null"\n')
    assert "hosted service" in subprocess.run(adapter, capture_output=True, text=True).stderr
    Path("env.toml").write_text(f'{config}agent.runtime.type = "subprocess"\n')
    Path("tasks.jsonl").write_bytes(subprocess.check_output([*adapter, "--list", "8"]))
    agent = {"agent.command": " ".join(map(str, adapter)), "env.tasks": "tasks.jsonl", "env.timeout": 300}
    etude.train(**captured(**agent))
    episodes = etude.read_episodes("run", 1)
    assert [episode.error for episode in episodes] == [None, None]
    for episode in episodes:
        (turn,) = episode.turns
        assert turn.messages[-1]["content"] == f"Say {episode.task.id}."
        assert episode.reward_parts == {"long": (len(turn.reply.text.strip()) + int(episode.task.id)) / 2}
