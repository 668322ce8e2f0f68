"""A full disk, damage, two commands on one folder, too little memory and no network.

Each gives a clear message and loses nothing.
"""

import errno
import json
import os
import resource
import shutil
import socketserver
import subprocess
import sys
import tempfile
import threading
from contextlib import contextmanager
from datetime import datetime
from pathlib import Path

import matplotlib.font_manager  # noqa: F401 (it writes a cache, which must not happen on a full disk)
import pytest
import serving
import tiny
import torch
from helpers import TOYS, arguments, command, final_state, lines, recipe, small_run
from sweeps import sweep
from toys import Dice
from typer.testing import CliRunner

import etude
from etude.cli.main import app
from etude.commands import evaluate as commands
from etude.commands.data import entries as datasets
from etude.commands.serve.recorder import RequestRecorder
from etude.core.policy import Reply
from etude.engine.device import capacity
from etude.engine.forward.kv_cache import KVCache
from etude.store import run_folder

QUICK = {"env.isolate": False, "method.tasks_per_step": 1, "eval.episodes": 1, "checkpoint.every": 1}
LAST = Path("run/checkpoints/step-000002")
EXPERT = [f"env={TOYS}:Dice", "env.isolate=false", "model=expert", "episodes=3"]


def settings(out="run", **changes):
    return small_run(out, **{**QUICK, **changes})


@pytest.fixture(scope="module")
def home(tmp_path_factory):
    """`run` has done two steps, and `whole` three."""
    torch.set_num_threads(1)
    home = tmp_path_factory.mktemp("runs")
    etude.train(**settings(home / "run"))
    etude.train(**settings(home / "whole", steps=3))
    return home


@pytest.fixture
def run(home):
    return shutil.copytree(home / "run", Path("run"))


def works(*words):
    done = CliRunner().invoke(app, list(map(str, words)))
    assert done.exit_code == 0, done.output
    return done.stdout


def fails(*words, status=1):
    """The message."""
    done = CliRunner().invoke(app, list(map(str, words)))
    assert done.exit_code == status and done.stderr.count("Error: ") == 1, done.output
    return done.stderr.partition("Error: ")[2]


def contents(place="."):
    return {f: f.read_bytes() for f in Path(place).rglob("*") if f.is_file() and f.name != ".lock"}


def assert_resumes_as_if_unbroken(home):
    works("train", "--resume", "run", "steps=3")
    assert final_state("run") == final_state(home / "whole")
    assert [step["step"] for step in lines("run/metrics.jsonl")] == [1, 2, 3]
    assert all(etude.read_episodes("run", n) == etude.read_episodes(home / "whole", n) for n in (1, 2, 3))


@contextmanager
def files_up_to(size):
    """The system itself refuses to write more, so each library fails in its own way."""
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(sys, "dont_write_bytecode", True)
        resource.setrlimit(resource.RLIMIT_FSIZE, (size, limits[1]))
        try:
            yield
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, limits)


@contextmanager
def disk_full_from(flushes):
    """After that many files have been flushed, no other can be."""
    left = iter(range(flushes))

    def fsync(descriptor):
        if next(left, None) is None:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(os, "fsync", fsync)
        yield


# The files that one more step writes, in order. A checkpoint has five.
WRITTEN = ["recipe.toml", "metrics.jsonl", "evaluations.jsonl", "run.json", "episodes/step-000003.parquet"]
WRITTEN += ["metrics.jsonl", *["checkpoints/step-000003"] * 5, *["adapter/adapter_"] * 2, "run.json"]
WRITTEN += [*["adapter/adapter_"] * 2, "run.json", "evaluations/step-000003.parquet", "evaluations.jsonl"]


@pytest.mark.parametrize("flushes", sweep(range(len(WRITTEN)), [1, 5, 8, 12, 18]))
def test_a_run_goes_on_wherever_the_disk_filled(home, run, flushes):
    with disk_full_from(flushes):
        said = fails("train", "--resume", "run", "steps=3")
    assert said.startswith(f"Could not write run/{WRITTEN[flushes]}") and "No space left" in said
    assert not list(run.rglob(".partial*"))
    assert_resumes_as_if_unbroken(home)


@pytest.mark.parametrize(
    ("size", "file"), [(10_000, "episodes/step-000003"), (50_000, "checkpoints/step-000003")]
)
def test_a_file_that_the_system_cuts_short_is_named_and_not_kept(home, run, size, file):
    with files_up_to(size):
        assert fails("train", "--resume", "run", "steps=3").startswith(f"Could not write run/{file}")
    assert not list(run.glob(f"{file}*")) and json.loads((run / "run.json").read_text())["state"] == "failed"
    assert_resumes_as_if_unbroken(home)


@pytest.mark.parametrize(
    ("words", "target"),
    [
        (["export", "run", "out"], "out"),
        (["export", "run", "out", "--merge"], "out"),
        (["collect", *EXPERT, "out=e.parquet"], "e.unfinished.jsonl"),
        (["collect", *EXPERT, "out=e.jsonl"], "e.jsonl"),
        (["data", "convert", "run", "e.jsonl.gz", "--to", "openai"], "e.jsonl.gz"),
        (["view", "run", "--export", "old.html"], "old.html"),
        (["compare", "run", "--plot", "old.png"], "old.png"),
    ],
    ids=lambda value: value if isinstance(value, str) else value[0],
)
def test_other_commands_leave_a_full_disk_as_it_was(run, words, target):
    if target.startswith("old"):
        assert CliRunner().invoke(app, words).exit_code == 0
    before = contents()
    with files_up_to(100):
        said = fails(*words)
    assert said.startswith("Could not write") and f"{target}: File too large" in said
    assert contents() == before


@pytest.mark.parametrize("made", [False, True], ids=["a new folder", "an empty one"])
def test_a_run_that_could_not_begin_leaves_its_folder_free(home, made):
    if made:
        Path("run").mkdir()
    with files_up_to(100):
        assert fails("train", *arguments(settings())).startswith("Could not write run")
    assert list(Path().rglob("*")) == [Path("run")] * made


@pytest.mark.parametrize("words", [["train"], ["train", "out=run"], ["collect"]], ids=" ".join)
def test_a_disk_that_is_full_already_is_found_before_a_model_loads(words):
    with files_up_to(0):
        assert fails(*words, f"model={Path().absolute()}").startswith("Could not write")


def test_an_endpoints_reply_that_cannot_be_kept_stops_the_run(home):
    with serving.chat_server(lambda body: "1") as url:
        words = arguments(settings(method="sft", steps=0, **{"method.teacher": url}))
        works("train", *words)
        Path("run/replies.jsonl").write_text("\n" * 200_000)
        with files_up_to(200_000):
            assert fails("train", "--resume", "run", "steps=1").startswith("Could not write run: File too")
        works("train", "--resume", "run")
    assert len(lines("run/metrics.jsonl")) == 1


def test_collected_episodes_go_elsewhere_if_their_disk_is_full(monkeypatch, tmp_path):
    def fsync(descriptor):
        if any(Path("full").iterdir()):
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    monkeypatch.setattr(os, "fsync", fsync)
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    said = fails("collect", *EXPERT, "out=full/e.parquet")
    (spare,) = contents()
    assert "No space left" in said and f"{spare} instead" in said and len(etude.read_episodes(spare)) == 3


def test_recorded_traffic_waits_for_room():
    def serve(name):
        builder = traffic.recording(name).builder
        builder.open_turn(({"role": "user", "content": name},), None, None, etude.Observation(""))
        builder.answer(0, Reply("yes"), "actor")
        traffic.close(name, 1.0)

    file, warnings = Path("traffic.jsonl"), []
    traffic = RequestRecorder(file, warnings.append)
    serve("a")
    with files_up_to(file.stat().st_size + 50):
        serve("b")
    assert "Could not write traffic.jsonl" in warnings[0] and len(etude.read_episodes(file)) == 1
    serve("c")
    assert [episode.task.data["episode"] for episode in etude.read_episodes(file)] == ["a", "b", "c"]


@pytest.mark.skipif(not Path("/dev/full").exists(), reason="there is no /dev/full")
def test_a_result_that_standard_output_cannot_take_goes_to_standard_error():
    with open("/dev/full", "w") as full:
        words = [sys.executable, "-m", "etude", "list", "recipes"]
        done = subprocess.run(words, stdout=full, stderr=subprocess.PIPE, text=True)
    assert done.returncode == 1 and "quickstart" in done.stderr
    assert done.stderr.endswith("standard output: No space left on device.\n")


def flip_a_bit(file):
    content = bytearray(file.read_bytes())
    content[-3] ^= 1
    file.write_bytes(content)


HARMS = {"a bit": flip_a_bit, "cut": lambda file: os.truncate(file, 20), "lost": Path.unlink}


@pytest.mark.parametrize("harm", HARMS)
@pytest.mark.parametrize(
    "name", ["actor.safetensors", "actor.optimizer.safetensors", "state.json", "checksums.json"]
)
def test_a_resume_names_the_damaged_file_and_changes_nothing(run, name, harm):
    HARMS[harm](LAST / name)
    before = contents()
    said = fails("train", "--resume", "run", "steps=3")
    assert said.startswith(str(LAST / name)) and f"move {LAST} away" in said
    assert contents() == before


def test_the_checkpoint_before_a_damaged_one_serves(home, run):
    flip_a_bit(LAST / "actor.safetensors")
    for words in (["eval", "run"], ["export", "run", "out"], ["serve", "run", "--port", "0"]):
        said = fails(*words)
        assert "actor.safetensors is damaged" in said and "--checkpoint: 1" in said
    assert json.loads(works("eval", "run", "--checkpoint", "1", "--json"))["step"] == 1
    LAST.rename("aside")
    assert_resumes_as_if_unbroken(home)


def test_whole_weights_are_exported_though_the_rest_is_lost(run):
    for name in ("actor.optimizer.safetensors", "state.json"):
        (LAST / name).unlink()
    works("export", "run", "out")
    exported, kept = (Path(place, "adapter_model.safetensors") for place in ("out", "run/adapter"))
    assert exported.read_bytes() == kept.read_bytes()


def test_a_run_without_its_checkpoints_is_not_begun_again_over_its_records(run):
    shutil.rmtree("run/checkpoints")
    before = contents(run)
    said = fails("train", "--resume", "run")
    works(*said.partition("with: etude ")[2].strip().removesuffix(".").split(), "steps=0")
    assert contents(run) == before
    (started,) = Path("runs").glob("*/adapter/adapter_model.safetensors")
    assert started.read_bytes() == before[run / "adapter/adapter_model.safetensors"]


@pytest.mark.parametrize(
    "content", [None, b"[[[-1,[5", b"[[[99999,[5]]]]", b"[[[-1,[99999]]]]", b"[[[-7,[]]]]"]
)
def test_a_lost_record_of_the_cache_changes_only_rounding(home, run, content):
    file = LAST / "cache.json"
    assert json.loads(file.read_text())
    file.write_bytes(content) if content else file.unlink()
    etude.train(resume="run", steps=3)
    found, expected = (lines(place / "metrics.jsonl")[-1]["grad_norm"] for place in (run, home / "whole"))
    assert found == pytest.approx(expected, rel=1e-3) and found > 0


@pytest.mark.parametrize("content", ["{\0\n", "[]\n", ""], ids=["garbled", "a list", "empty"])
@pytest.mark.parametrize("name", ["run.json", "recipe.toml", "metrics.jsonl", "evaluations.jsonl"])
def test_a_damaged_record_is_named(run, name, content):
    (run / name).write_text("\0\n" if name.endswith(".jsonl") and not content else content)
    before, status = contents(), 2 if name == "recipe.toml" and content else 1
    for words in (["train", "--resume", "run"], ["compare", "run"], ["view", "run", "--export", "a.html"]):
        assert fails(*words, status=status).startswith(f"run/{name}")
    assert contents() == before


def test_a_run_works_without_its_first_evaluation(run):
    (run / "evaluations/step-000000.parquet").unlink()
    (run / "evaluations.jsonl").write_text(json.dumps(lines(run / "evaluations.jsonl")[1]) + "\n")
    summary = works("train", "--resume", "run")
    assert "  after " in summary and "  before " not in summary
    assert "baseline" in works("compare", "run", "--plot", "a.svg")
    works("view", "run", "--export", "a.html")


def test_a_damaged_model_is_named():
    os.truncate(Path(shutil.copytree(tiny.model(), "model"), "model.safetensors"), 5000)
    assert "its weights are damaged" in fails(
        "train", *arguments(settings(**{"model.name": "model"})), status=2
    )


def test_a_folder_is_never_overwritten(run):
    before = contents()
    assert "not this one" in fails("train", *arguments(settings()), "seed=7", status=2)
    assert "not an empty folder" in fails("train", *arguments(settings("run/adapter")), status=2)
    assert contents() == before


def test_a_second_process_is_turned_away_and_the_first_goes_on(home, run, monkeypatch):
    record, rivals = run_folder.RunFolder.record_step, []

    def with_a_rival(*given):
        record(*given)
        rivals.append(command("train", "--resume", "run", "steps=9"))

    monkeypatch.setattr(run_folder.RunFolder, "record_step", with_a_rival)
    assert_resumes_as_if_unbroken(home)
    assert [(rival.returncode, "Another process is training" in rival.stderr) for rival in rivals] == [
        (2, True)
    ]


def test_of_two_runs_that_begin_together_the_later_gives_way(home):
    class Overtaken(Dice):
        def reset(self, task):
            if not Path("run").exists():
                shutil.copytree(home / "run", "run")
            return super().reset(task)

    with pytest.raises(etude.UsageError, match="already holds a run"):
        etude.train(**settings(**{"env.name": Overtaken}))
    assert final_state("run") == final_state(home / "run")


def test_runs_that_begin_in_one_second_get_a_folder_each(monkeypatch):
    monkeypatch.setattr(run_folder, "datetime", type("Stopped", (), {"now": lambda: datetime(2000, 1, 1)}))
    assert len({run_folder.claim_default_path(recipe()) for _ in range(3)}) == 3


def test_a_file_that_another_command_wrote_meanwhile_is_kept(run, monkeypatch, tmp_path):
    class Overtaken(Dice):
        def reset(self, task):
            Path("e.jsonl").write_text("theirs")
            return super().reset(task)

    def reading(*given, read=datasets.read_trajectories, **options):
        Path("c.jsonl").write_text("theirs")
        return read(*given, **options)

    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    monkeypatch.setattr(datasets, "read_trajectories", reading)
    with pytest.raises(etude.RunError, match=r"Another command.*3 episodes are in"):
        etude.collect_episodes(env=Overtaken, model="expert", episodes=3, out="e.jsonl")
    assert "Another command" in fails("data", "convert", "run", "c.jsonl", "--to", "openai", status=2)
    assert Path("e.jsonl").read_text() == Path("c.jsonl").read_text() == "theirs"
    assert len(etude.read_episodes(next(tmp_path.glob("etude-*/e.jsonl")))) == 3


def test_training_spares_the_checkpoint_that_an_evaluation_is_about_to_load(run, monkeypatch):
    def overtaken(*given, load=commands.from_checkpoint):
        etude.train(resume="run", steps=3)
        return load(*given)

    monkeypatch.setattr(commands, "from_checkpoint", overtaken)
    assert etude.evaluate("run", checkpoint=1).step == 1
    etude.train(resume="run")
    assert not Path("run/checkpoints/step-000001").exists()


@pytest.mark.parametrize(
    "words",
    [["train", "model=huge"], ["collect", "model=huge"], ["eval", "huge"], ["serve", "huge", "--port", "0"]],
    ids=lambda words: words[0],
)
def test_a_model_that_cannot_fit_is_refused_by_its_configuration_alone(words):
    config = json.loads(Path(tiny.model(), "config.json").read_text())
    Path("huge").mkdir()
    Path("huge/config.json").write_text(json.dumps({**config, "vocab_size": 2**40}))
    where = [] if words[0] == "serve" else ["env=bandit"]
    said = fails(*words, *where, "hardware.device=cpu", "hardware.precision=fp32", status=2)
    assert "needs at least 262,144.0 GiB" in said and "model.quantization=4bit" in said
    assert os.listdir() == ["huge"]


@pytest.mark.parametrize(
    ("group", "limit"),
    [("0::/job/step", "job/memory.max"), ("4:memory:/job", "memory/memory.limit_in_bytes")],
    ids=["cgroup 2", "cgroup 1"],
)
def test_full_fine_tuning_is_refused_where_only_the_weights_fit_a_containers_limit(monkeypatch, group, limit):
    monkeypatch.setattr(capacity, "GROUPS", Path())
    monkeypatch.setattr(capacity, "OWN_GROUPS", Path("own"))
    Path("own").write_text(group)
    Path(limit).parent.mkdir()
    Path(limit).write_text(str(2 * Path(tiny.model(), "model.safetensors").stat().st_size))
    full = settings(steps=0, **{"model.train": "full"})
    assert "model.train=lora" in fails("train", *arguments(full), status=2)
    works("train", *arguments(settings(steps=0)))


@pytest.mark.parametrize("place", [(KVCache, "__init__"), (torch.optim.Adam, "step")], ids=["load", "update"])
def test_memory_that_runs_out_is_explained_and_the_run_goes_on_later(home, run, monkeypatch, place):
    with monkeypatch.context() as patch:
        patch.setattr(*place, lambda *_: torch.empty(2**60, dtype=torch.uint8))
        said = fails("train", "--resume", "run", "steps=3")
    assert said.startswith("Out of memory") and "hardware.cache_gb" in said
    assert_resumes_as_if_unbroken(home)


OFFLINE = """
import etude, json, sys
etude.train(**json.loads(sys.argv[1]))
etude.train(resume="run", steps=2)
etude.evaluate("run")
etude.export("run", "out")
etude.evaluate("some/half", env="bandit")
"""


def test_a_cached_model_needs_no_network():
    for name in ("whole", "half"):
        cached = Path(f"hf/hub/models--some--{name}")
        snapshot = shutil.copytree(tiny.model(), cached / "snapshots" / ("a" * 40))
        (cached / "refs").mkdir()
        (cached / "refs/main").write_text(snapshot.name)
    (snapshot / "model.safetensors").unlink()
    asked = []
    with socketserver.TCPServer(("127.0.0.1", 0), lambda client, *_: asked.append(client.recv(999))) as hub:
        threading.Thread(target=hub.serve_forever, args=[0.01], daemon=True).start()
        variables = {
            k: v for k, v in os.environ.items() if not k.startswith("HF_") and "proxy" not in k.lower()
        }
        variables |= {
            "HF_HOME": os.path.abspath("hf"),
            "HF_ENDPOINT": f"http://127.0.0.1:{hub.server_address[1]}",
        }
        words = [sys.executable, "-c", OFFLINE, json.dumps(settings(steps=1, **{"model.name": "some/whole"}))]
        done = subprocess.run(words, env=variables, capture_output=True, text=True, timeout=300)
        hub.shutdown()
    assert done.stderr.count("The Hub cannot be reached, so some/whole comes from the cache") == 4, (
        done.stderr
    )
    assert len(lines("run/metrics.jsonl")) == 2 and sum(b"/some/" in request for request in asked) == 5
    assert json.loads(Path("out/adapter_config.json").read_text())["base_model_name_or_path"] == "some/whole"
    last = done.stderr.splitlines()[-1]
    assert "'some/half'" in last and "only what is cached" in last
