"""Today's families of models, against the plain path and against Transformers itself."""

import json
import shutil
from pathlib import Path

import pytest
import tiny
import torch
import transformers
from families import FAMILIES, SEEING, model_of
from family_table import HEADER, PAGE, TALL, WIDE, looking, row_of, same_gradients, same_replies
from helpers import lines, small_run
from PIL import Image
from toys import Lamp

import etude
from etude.commands.model_summary import summary_of
from etude.core.images import clean_images, opened
from etude.core.policy import ACTOR, REFERENCE
from etude.core.update import Role
from etude.engine.device.memory_estimate import MemoryEstimate
from etude.engine.model.loading import load_chat
from etude.engine.model.vision import vision_of
from etude.engine.settings import HardwareSettings, ModelSettings
from tests.engine.test_runners import PLAIN, nested_turns, random_turns

SHOWN = [looking(*turns, seed=n, max_tokens=3) for n, turns in enumerate([([WIDE],), ([WIDE], [TALL])])]


def test_the_manual_has_a_row_for_each_family_and_no_failure():
    rows = PAGE.read_text("utf-8").partition(HEADER)[2].partition("\n<!--")[0].splitlines()
    assert [row.split(" | ")[0] for row in rows] == [f"| {name}" for name in FAMILIES]
    assert not any("**no**" in row for row in rows)


@pytest.mark.parametrize("name", FAMILIES)
def test_a_familys_row_holds_and_a_dry_run_foresees_its_path(name):
    row = row_of(name)
    assert row in PAGE.read_text("utf-8")
    assert f"| {summary_of(ModelSettings(name=model_of(name)), HardwareSettings())['path']} |" in row


@pytest.mark.parametrize("name", SEEING)
def test_log_probabilities_are_those_of_transformers_given_its_processors_output(name):
    engine = tiny.engine(model_of(name), moved=False, hardware={"pack_tokens": 7})
    (reply,) = tiny.sample(engine, SHOWN[1:])
    processor, tokens = engine.chat.images._processor, reply.tokens
    text = engine.chat.tokenizer.apply_chat_template(
        [
            {
                "role": m["role"],
                "content": [
                    *[{"type": "image"}] * len(m.get("images", ())),
                    {"type": "text", "text": m["content"]},
                ],
            }
            for m in SHOWN[1].messages
        ],
        tokenize=False,
        add_generation_prompt=True,
    )
    tiling = engine.chat.images._tiling(opened(WIDE))
    inputs = processor(
        text=text,
        images=[opened(WIDE), opened(TALL)],
        add_special_tokens=False,
        return_tensors="pt",
        **tiling,
    )
    patch_id = engine.chat.images.patch_id
    assert inputs["input_ids"][0].tolist() == [
        patch_id if token < 0 else token for token in tokens.prompt_ids
    ]
    stock = transformers.AutoModelForImageTextToText.from_pretrained(model_of(name))
    first = stock(**inputs).logits[0, -1].log_softmax(-1)[tokens.reply_ids[0]]
    assert first.item() == pytest.approx(tokens.logprobs[0], abs=1e-5)
    assert engine.logprobs(ACTOR, [tokens])[0] == pytest.approx(tokens.logprobs, abs=1e-5)


@pytest.mark.parametrize("train", ["lora", "full"])
@pytest.mark.parametrize("name", SEEING)
def test_the_connector_is_trained_without_encoding_an_image_again(name, train):
    settings = {"train_connector": True, "train": train}
    fast, plain = (tiny.engine(model_of(name), hardware=each, **settings) for each in ({}, PLAIN))
    turns = [reply.tokens for reply in same_replies(fast, plain, SHOWN)]
    assert same_gradients(fast, plain, turns)
    assert vision_of(fast.roles.models()[0]).encoded == 2
    for weight_name, weight in fast.weights[ACTOR].items():
        if any(part in weight_name for part in ("connector", "projector", "embed_vision", "visual.merger")):
            weight.data += 0.1 * torch.randn(weight.shape)
    fast.versions[ACTOR] += 1
    assert fast.logprobs(ACTOR, turns)[0] != pytest.approx(turns[0].logprobs, abs=1e-4)
    untrained = [tiny.engine(model_of(name), moved=False, train_connector=each) for each in (True, False)]
    assert same_replies(*untrained, SHOWN)


def test_an_image_keeps_its_shape_in_as_many_tiles_as_it_fills():
    def patches(name, size, **settings):
        (url,) = clean_images([Image.new("RGB", size, "teal")])
        return load_chat(ModelSettings(name=model_of(name), **settings)).images.expansion(url)

    assert [patches("SmolVLM", size).patches for size in ((16, 9), (48, 16), (400, 100))] == [4, 16, 20]
    assert patches("SmolVLM", (48, 16), image_tiles=False).patches == 4
    assert patches("SmolVLM", (400, 100), image_size=32).patches == 12
    assert patches("Qwen3-VL", (64, 16)).grid == (1, 4, 16)
    assert patches("Qwen3-VL", (64, 16), image_size=32).grid == (1, 2, 8)


@pytest.mark.parametrize("name", ["Qwen3.5", "Gemma 4"])
def test_a_run_on_pictures_exports_a_model_that_sees_the_same(name):
    settings = {"model.name": model_of(name), "model.train_connector": True, "env.name": Lamp}
    result = etude.train(**small_run("run", **settings))
    assert all(step["gap"] < 1e-4 for step in lines("run/metrics.jsonl"))
    for merge in (False, True):
        exported = etude.export("run", f"export-{merge}", merge=merge)
        assert etude.evaluate(exported, env=Lamp, episodes=4).reward_mean == result.after.reward_mean


def test_text_needs_no_file_of_the_processors():
    shutil.copytree(model_of("Mistral 3"), "model", ignore=shutil.ignore_patterns("*processor*"))
    etude.train(**small_run("run", steps=1, **{"model.name": "model"}))
    etude.export("run", "export")
    with pytest.raises(etude.EtudeError, match="image processor of"):
        etude.train(**small_run("pictures", **{"model.name": "model", "env.name": Lamp}))


def test_a_multimodal_checkpoint_may_load_as_its_text_model():
    engine = tiny.engine(model_of("Qwen3.5"), load_as="causal_lm")
    assert type(engine.roles.models()[0]).__name__ == "Qwen3_5ForCausalLM" and engine.runner.name == "tree"


@pytest.mark.parametrize("hardware", [{"recompute": True}, {"path": "blocks", "pack_tokens": 32}])
@pytest.mark.parametrize("name", ["gpt-oss", "Gemma 4"])
def test_sinks_and_shared_keys_get_their_gradients(name, hardware):
    for settings in ({"train": "full"}, {"lora_layers": 1}, {"lora_layers": 3}):
        fast, plain = (tiny.engine(model_of(name), hardware=each, **settings) for each in (hardware, PLAIN))
        assert fast.fallback is None
        assert same_gradients(fast, plain, random_turns(1) + nested_turns())


def test_sinks_work_without_the_compiled_kernels(monkeypatch):
    monkeypatch.setattr("etude.engine.kernels.attention.layout.library.takes", lambda tensor: False)
    fast, plain = (tiny.engine(model_of("gpt-oss"), hardware=each, train="full") for each in ({}, PLAIN))
    assert fast.fallback is None and same_gradients(fast, plain, random_turns(1))


def test_experts_have_adapters_for_each_role_which_the_run_names(capsys):
    roles = (Role(ACTOR), Role("other"), Role(REFERENCE, trained=False))
    fast, plain = (tiny.engine(model_of("Qwen3-MoE"), roles=roles, hardware=each) for each in ({}, PLAIN))
    turns = random_turns(0)
    for role in (ACTOR, "other", REFERENCE):
        for found, expected in zip(fast.logprobs(role, turns), plain.logprobs(role, turns), strict=True):
            assert found == pytest.approx(expected, abs=1e-4)
    # 4 experts of rank 2, since a token visits two.
    assert {
        w.shape[0] for name, w in fast.weights[ACTOR].items() if "experts" in name and "lora_A" in name
    } == {8}
    assert not any(
        "experts" in name for name in tiny.engine(model_of("Qwen3-MoE"), lora_experts=False).weights[ACTOR]
    )
    etude.train(
        **small_run("run", steps=1, **{"model.name": model_of("Mixtral"), "model.lora_modules": ["experts"]})
    )
    trains = json.loads(Path("run/run.json").read_text())["trains"]
    assert trains.startswith("adapters on experts in") and trains in capsys.readouterr().err


def test_the_estimate_counts_the_experts_adapters_activations_and_unrounded_weights():
    def estimate(**settings):
        model = ModelSettings(name=model_of("Qwen3-MoE"), **settings)
        return MemoryEstimate(model, HardwareSettings(device="cpu", precision="bf16", cache_gb=1))

    roles, in_experts = [Role(ACTOR)], 4 * 4 * 3 * 16 * 32
    adapters = 4 * 4 * 8 * ((32 + 32) + (16 + 32))
    whole, without = (estimate(lora_experts=each).learner(roles, 1, True) for each in (True, False))
    assert whole["optimiser"] - without["optimiser"] == 12 * adapters
    saved = estimate().sampler(roles) - estimate(quantization="4bit").sampler(roles)
    assert 0 < saved < (estimate()._in_layers - in_experts) * 2


def test_a_dry_run_needs_no_weights_to_tell_the_path_the_thoughts_and_the_calls():
    from etude.commands.dry_run import describe_dry_run, run_dry

    for name in ("Qwen3.5", "Jamba"):
        shutil.copytree(model_of(name), name, ignore=shutil.ignore_patterns("*.safetensors"))
    hybrid, jamba = (
        describe_dry_run(run_dry(None, None, {"model": {"name": n}})) for n in ("Qwen3.5", "Jamba")
    )
    assert "Qwen3_5ForConditionalGeneration should take the tree path." in hybrid
    assert "<think>\\nTHOUGHT\\n</think>" in hybrid and "its own template" in hybrid
    assert "<function=sample_tool>" in hybrid
    assert "stock path, because Transformers' scan" in jamba and "Etude's template" in jamba
