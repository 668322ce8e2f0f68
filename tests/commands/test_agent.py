"""A trained agent is asked from Python, in the terminal and over HTTP, and its export can be shared."""

import io
import json
import shutil
from pathlib import Path

import openai
import pytest
import tiny
import torch
from helpers import small_run
from huggingface_hub import ModelCard
from safetensors.torch import load_file
from serving import etude_server

import etude
from etude.cli.chat import chat_in_terminal
from etude.collect.scripted import ScriptedSampler
from etude.core.calls import ToolCall

TOOLS = """
def plan_of(name: str) -> str:
    "A customer's plan."
    return {"Hugo": "gold"}.get(name, "none")
"""
SYSTEM = 'Be brief. ``` {{ .Secret }} """'


@pytest.fixture(scope="module")
def home(tmp_path_factory):
    home = tmp_path_factory.mktemp("home")
    (home / "shop.py").write_text(TOOLS)
    (home / "tasks.csv").write_text("question,answer\n" + "".join(f"Plan {n}?,gold\n" for n in range(10)))
    env = {"env.name": "tools", "env.tools": str(home / "shop.py"), "env.tasks": str(home / "tasks.csv")}
    more = {"env.max_turns": 2, "agent.system": SYSTEM, "eval.episodes": None, "checkpoint.every": 1}
    etude.train(**small_run(home / "run", **env, **more))
    return home


def scripted(agent):
    """It looks Hugo up, and answers with the result."""

    def reply(request):
        last = request.messages[-1]
        call = ToolCall("answer", {"text": last["content"]}) if last["role"] == "tool" else None
        return (call or ToolCall("plan_of", {"name": "Hugo"})).action

    agent._sampler = ScriptedSampler(reply)
    return agent


def test_a_loaded_agent_runs_its_tools_and_gives_its_answer(home):
    with etude.load(home / "run") as agent:
        asked = [agent.run("Plan 3?", temperature=0), agent.run({"question": "Plan 3?"}, top_k=1)]
        assert asked[0].steps == asked[1].steps
        assert asked[0].turns[0].messages[0]["content"] == SYSTEM
        assert scripted(agent).run("Which plan is Hugo on?").answer == "gold"
        with pytest.raises(etude.UsageError, match="temp is not"):
            agent.run("?", temp=0)
    with pytest.raises(etude.UsageError, match="closed"):
        agent.run("?")
    with pytest.raises(etude.UsageError, match="not a run, a checkpoint or an export"):
        etude.load(home)


def test_a_checkpoint_and_an_export_load_as_the_same_agent(home):
    etude.export(home / "run", "export", with_code=True, checkpoint=1)
    shutil.move("export", "moved")
    assert [file.name for file in Path("moved/sources").iterdir()] == ["shop.py"]
    replies = []
    for source in (home / "run/checkpoints/step-000001", "moved"):
        with etude.load(source, hardware={"precision": "fp32"}) as agent:
            replies.append(agent.run("Plan 3?", seed=1).turns[0].reply.tokens)
            assert scripted(agent).run("?").answer == "gold"
    assert replies[0].prompt_ids == replies[1].prompt_ids
    assert replies[0].logprobs == pytest.approx(replies[1].logprobs, abs=1e-5)


def test_chat_shows_the_calls_and_keeps_the_conversation(home, monkeypatch):
    monkeypatch.setattr("sys.stdin", io.StringIO("One?\nTwo?\n/new\nThree?\n"))
    with etude.load(home / "run") as agent:
        reply, lengths = scripted(agent)._sampler, []
        advance = reply.advance
        reply.advance = lambda requests: (
            lengths.extend(len(r.messages) for r in requests) or advance(requests)
        )
        chat_in_terminal(agent, screen := io.StringIO())
    assert screen.getvalue().count("  -> gold\ngold\n") == 3 and lengths[::2] == [2, 4, 2]


def test_the_server_answers_with_the_whole_agent(home):
    hidden = ('agent.hide_tools=["plan_of"]', "agent.max_tokens=60")
    with etude.load(home / "run", **{"agent.hide_tools": ["plan_of"], "agent.max_tokens": 60}) as agent:
        expected = agent.run("Plan 3?", temperature=0).answer
    with etude_server("serve", home / "run", "--agent", *hidden) as url:
        client = openai.OpenAI(base_url=url, api_key="none")
        assert client.responses.create(model="m", input="Plan 3?", temperature=0).output_text == expected
        with pytest.raises(openai.BadRequestError, match="its own tools"):
            client.responses.create(model="m", input="?", tools=[{"type": "function", "name": "f"}])


def test_an_export_has_a_card_with_its_figures_and_recipe_and_no_local_path(home):
    etude.export(home / "run", "half", merge=True, precision="bf16")
    assert {weight.dtype for weight in load_file("half/model.safetensors").values()} == {torch.bfloat16}
    for file in Path("half").iterdir():
        assert (
            str(home).encode() not in file.read_bytes() and str(tiny.HOME).encode() not in file.read_bytes()
        )
    card = ModelCard.load("half/README.md")
    assert card.data.library_name == "transformers" and "This checkpoint: " in card.text
    assert "````toml\n" in card.text and 'tools = "shop.py"' in card.text
    assert not Path("half/sources").exists()
    assert json.loads(Path("half/etude.json").read_text())["agent"]["system"] == SYSTEM
    for options, message in (({"precision": "bf16"}, "add --merge"), ({"format": "onnx"}, "'format'")):
        with pytest.raises(etude.UsageError, match=message):
            etude.export(home / "run", "refused", **options)


@pytest.mark.parametrize("family", ["llama", "qwen2"])
def test_transformers_reads_a_gguf_export_back_as_the_merged_model(family):
    import transformers

    settings = {"model.name": tiny.model(family), "env.free": True}
    etude.train(**small_run("run", steps=1, **settings))
    etude.export("run", "merged", merge=True)
    etude.export("run", "gguf", format="gguf", precision="fp32")
    assert {file.name for file in Path("gguf").iterdir()} == {
        "model.gguf",
        "Modelfile",
        "README.md",
        "etude.json",
    }
    ids, load = torch.arange(5, 40)[None], transformers.AutoModelForCausalLM.from_pretrained
    torch.testing.assert_close(load("gguf", gguf_file="model.gguf")(ids).logits, load("merged")(ids).logits)


def test_a_modelfile_keeps_text_as_text_and_another_architecture_names_the_way(home):
    etude.export(home / "run", "gguf", format="gguf", precision="q8_0")
    text = Path("gguf/Modelfile").read_text()
    assert text.count('"""') == 2 and "plan_of(name: string)" in text
    assert "{{ .Secret }} \\x22\\x22\\x22" in text and "{{ if .ToolCalls }}<tool_call>" in text
    etude.train(**small_run("other", steps=0, **{"model.name": tiny.model("gpt2")}))
    with pytest.raises(etude.UsageError, match="--converter"):
        etude.export("other", "refused", format="gguf")
    assert not Path("refused").exists()
