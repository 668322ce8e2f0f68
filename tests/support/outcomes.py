"""What each of the manual's commands must have done, beyond exiting with 0."""

import json
import math
import re
import tomllib
from pathlib import Path

from helpers import lines

import etude
from etude.commands.sweep import combinations
from etude.core.settings import Typed, literal


def runs():
    """How many steps each run under the working folder has recorded."""
    return {file.parent: len(lines(file)) for file in Path().glob("runs/**/metrics.jsonl")}


def verify(words, output, earlier, caps):
    """`earlier` is what `runs` gave before the command, and `caps` has the settings that were lowered."""
    settings = dict(word.split("=", 1) for word in words if "=" in word)
    match words:
        case ["train", *_] if "--dry-run" in words:
            assert "[method]" in output and runs() == earlier
        case ["train", *rest]:
            trained = [run for run, steps in runs().items() if steps > earlier.get(run, 0)]
            assert len(trained) == (len(combinations([word for word in rest if "=" in word])) or 1), (
                "It did not train once for each recipe."
            )
            for run in trained:
                verify_run(run, settings, caps)
        case ["eval", *_]:
            assert re.search(r"success: [\d.]+%", output) and "fault" not in output, output
        case ["collect", *_]:
            episodes = etude.read_episodes(settings.get("out", "episodes.parquet"))
            assert episodes and all(episode.turns and not episode.error for episode in episodes)
        case ["check", *_]:
            assert "Fit to train on." in output
        case ["diagnose", *_]:
            assert re.match(r"Success: [\d.]+%", output), output
        case ["export", _, folder, "--format", "gguf"]:
            assert {"model.gguf", "Modelfile"} <= {file.name for file in Path(folder).glob("*")}
        case ["export", _, folder, *_]:
            weights = "model.safetensors" if "--merge" in words else "adapter_model.safetensors"
            assert {weights, "etude.json", "tokenizer.json"} <= {file.name for file in Path(folder).glob("*")}
        case ["data", "inspect", source]:
            assert re.search(rf"(?im)^records\W+{len(lines(Path(source)))}$", output), output
        case ["data", "convert", source, target, *_]:
            assert len(lines(Path(target))) == len(lines(Path(source)))
        case ["view", run, "--export", report]:
            assert Path(report).is_file() and Path(run).name in Path(report).read_text("utf-8")
        case ["view" | "serve", *_]:
            assert re.match(r"http://127\.0\.0\.1:\d+", output), output
        case ["compare", *_, "--metric", metric, "--format", "latex"]:
            assert output.startswith(r"\begin{tabular}") and f"& {metric} &" in output, output
        case ["compare", *rest]:
            assert "%" in output and ("--plot" not in rest or "<svg" in Path(rest[-1]).read_text("utf-8"))
        case _:
            raise AssertionError(f"Say here what this command must do: {words}")


def verify_run(run, settings, caps):
    assert json.loads((run / "run.json").read_text())["state"] == "finished"
    steps = lines(run / "metrics.jsonl")
    assert all(math.isfinite(step["loss"]) for step in steps if step["updates"])
    # A stand-in judge may reject all of a tiny log, which leaves nothing to compute.
    assert any(
        step["episodes"] or step["tokens_computed"] or step.get("episodes_kept") == 0 for step in steps
    )
    recipe = tomllib.loads((run / "recipe.toml").read_text())
    for key, written in settings.items():
        if key == "out":
            assert run.is_relative_to(written)
        elif key == "stages":
            assert recipe["stages"] and all(stage["name"] in written for stage in recipe["stages"])
        elif find(caps, key) is None or isinstance(find(caps, key), dict):
            found = find(recipe, f"{key}.name") or find(recipe, key)
            assert any(is_recorded(each, found) for each in [written, *written.split(",")]), (key, found)


def find(table, key):
    for part in key.split("."):
        table = table.get(part) if isinstance(table, dict) else None
    return table


def is_recorded(written, found):
    """A file is recorded by its whole path or its copy's, and one item may become a list."""
    found = found[0] if isinstance(found, list) and len(found) == 1 else found
    if isinstance(found, str):
        return found.rpartition("/")[2] == written.rpartition("/")[2]
    return found == literal(Typed(written))
