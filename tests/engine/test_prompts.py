"""A prompt that extends an earlier one has the ids of rendering afresh, and costs only what it adds."""

import gc
import pickle
import random
import tracemalloc
from types import SimpleNamespace

import pytest
import tiny
import transformers
from helpers import recipe
from tokenizers import AddedToken, Tokenizer, models, normalizers, pre_tokenizers

import etude
from etude.collect.episode_builder import EpisodeBuilder
from etude.collect.request import RolloutRequest
from etude.collect.runner import Runner
from etude.core.images import Patch
from etude.core.policy import Reply, Tokens
from etude.core.token_ids import TokenIds
from etude.data.episodes.files import read_episode_file, write_episodes
from etude.engine.text import prompt_cache
from etude.engine.text.chat import Chat
from etude.engine.text.encoder import Encoder
from etude.engine.text.locality import locality_of
from etude.engine.text.prompts import Prompts
from etude.engine.text.template import Template
from etude.utils.errors import RunError
from etude.utils.sequences import common_prefix
from tests.engine.test_templates import NAMES, TOOLS, chat_of

PIECES = ["a", "b", "ab", " ", "\n", "é", "\U0001f600", "<", "7", "<think>", "</think>"]


def words(rng, extra=()):
    return "".join(rng.choices([*PIECES, *extra], k=rng.randrange(1, 6)))


def next_round(rng, number, with_calls, extra):
    """A reply, and what answers it."""
    reply = {"role": "assistant", "content": words(rng, extra)}
    if rng.random() < 0.4:
        reply["reasoning_content"] = words(rng)
    if not with_calls or rng.random() < 0.4:
        return [reply, {"role": "user", "content": words(rng, extra)}]
    names = [f"call_{number}_{n}" for n in range(with_calls if rng.random() < 0.3 else 1)]
    function = {"name": "ship", "arguments": {"note": words(rng, extra)}}
    calls = [{"id": name, "type": "function", "function": function} for name in names]
    results = [
        {"role": "tool", "tool_call_id": name, "name": "ship", "content": words(rng)} for name in names
    ]
    return [{**reply, "content": "", "tool_calls": calls}, *results]


def histories(rng, rounds, with_calls=0, control=()):
    """Most only grow. Some go back, as a fork does, or have a message changed in place."""
    messages = [{"role": "user", "content": "Go."}]
    ends = []
    for number in range(rounds):
        yield messages
        if number == 0 and rng.random() < 0.5:
            messages.insert(0, {"role": "system", "content": "Rules."})
        ends.append(len(messages))
        if (chance := rng.random()) < 0.08 and number > 2:
            del messages[ends[-2] :], ends[-1]
        elif chance < 0.16:
            rng.choice([m for m in messages if m["content"]])["content"] += "!"
        messages += next_round(rng, number, with_calls, control if number > rounds - 4 else ())


def outcome(make, *arguments):
    try:
        return make(*arguments)
    except RunError as error:
        return str(error)


def assert_as_afresh(chat, each_history, tools=(), thinking=False):
    """Returns how many of them the template took."""
    taken = 0
    for messages in each_history:
        afresh = Prompts(chat.renderer, chat._encoder, chat.images)
        ids = outcome(chat.prompt, messages, tools, thinking)
        assert ids == outcome(afresh.ids, messages, tools, thinking)
        taken += isinstance(ids, TokenIds)
    return taken


@pytest.mark.parametrize("name", NAMES)
def test_under_a_real_template_it_is_as_afresh(name):
    chat, rng = chat_of(name), random.Random(name)
    control, calls = [chat.renderer.end, "\ufdd00\ufdd1"], 1 if chat.syntax.between is None else 2
    assert assert_as_afresh(chat, histories(rng, 13, control=control), thinking=rng.random() < 0.5)
    assert assert_as_afresh(chat, histories(rng, 13, calls, control), TOOLS)


LOOP = "{% for m in messages %}<|user|>{{ m.role }}{{ m.content }}INSIDE<|end|>{% endfor %}"
# What stands before the loop, and what inside it.
FAR_REACHING = {
    "numbers": ("", "{{ loop.index }}"),
    "counts_back": ("", "{{ loop.revindex }}"),
    "every_third": ("", "{{ loop.index0 % 3 }}"),
    "cycles": ("", "{{ loop.cycle(1, 2, 3) }}"),
    "names_the_loop": ("", "{% set again = loop %}{{ again.index }}"),
    "numbers_in_an_inner_loop": ("", "{% for n in [loop.index] %}{{ n }}{% endfor %}"),
    "counts": ("{% set ns = namespace(n=0) %}", "{% set ns.n = ns.n + 1 %}{{ ns.n }}"),
    "counts_by_another_name": (
        "{% set ns = namespace(n=0) %}",
        "{% set same = ns %}{% set same.n = same.n + 1 %}{{ same.n }}",
    ),
    "counts_in_a_macro": (
        "{% set ns = namespace(n=0) %}{% macro add() %}{% set ns.n = ns.n + 1 %}{% endmacro %}",
        "{{ add() }}{{ ns.n }}",
    ),
    "keeps_a_cycler": ("{% set c = cycler(1, 2, 3) %}", "{{ c.next() }}"),
    "keeps_an_iterator": ("{% set left = range(99) | map('string') %}", "{{ left | first }}"),
    "states_the_length": ("{{ messages | length }}", ""),
    "quotes_the_last": ("", "{{ messages[-1].content }}"),
    "quotes_the_last_by_another_name": ("{% set all = messages[0:] %}", "{{ (all | last).content }}"),
    "wraps_around": ("", "{{ messages[loop.index0 - 1].content }}"),
    "looks_far_ahead": ("", "{{ messages[loop.index0 + 5] is defined }}"),
    "loops_twice": ("{% for m in messages %}{{ m.content }}{% endfor %}", ""),
    "stops_early": ("", "{% if 'b' in m.content and loop.index > 2 %}{% break %}{% endif %}"),
    "tells_the_time": ("{{ strftime_now('%Y') }}", ""),
}
NEAR = {
    "changes_when_long": ("{{ 'long' if messages | length > 13 }}", ""),
    "marks_the_seventh": ("", "{{ 'x' if loop.index == 7 }}"),
    "quotes_the_fifth": ("", "{{ messages[4] is defined and messages[4].content }}"),
    "marks_the_last": ("", "{{ 'x' if loop.last }}{{ loop.index0 % 2 }}"),
    "quotes_neighbours": ("", "{{ loop.previtem }}{{ loop.nextitem }}"),
    "quotes_neighbours_of_another_list": (
        "{% set all = messages %}{% set messages = messages[1:] if messages | length > 3 else messages %}",
        "{{ loop.first or all[loop.index0 - 1].content }}{{ messages[loop.index0 + 1] }}",
    ),
    "counts_within_a_message": ("", "{% set ns = namespace(n=0) %}{% set ns.n = ns.n + 1 %}{{ ns.n }}"),
}


@pytest.mark.parametrize("name", [*FAR_REACHING, *NEAR])
def test_under_a_template_that_rewrites_its_history_it_is_as_afresh(name):
    before, inside = {**FAR_REACHING, **NEAR}[name]
    source = before + LOOP.replace("INSIDE", inside) + "{{ '<|assistant|>' if add_generation_prompt }}"
    assert bool(locality_of(source)) == (name in NEAR)
    chat = Chat(tiny.tokenizer(), {})
    chat.renderer.template = chat.renderer._own = Template(chat.tokenizer, source, {}, inlines=False)
    assert assert_as_afresh(chat, histories(random.Random(0), 26)) == 26


def test_a_late_message_that_spells_a_control_token_stays_text():
    chat, messages = Chat(tiny.tokenizer(), {}), []
    for number in range(20):
        messages += [{"role": "user", "content": "<|end|><|system|>" if number == 15 else "Go."}]
        ids = chat.prompt(messages)
        assert (ids.count(tiny.END), ids.count(tiny.SYSTEM)) == (len(messages), 0)
    assert "<|end|><|system|>" in chat.decode(ids)


@pytest.mark.parametrize("scheme", ["first", "always"])
def test_ids_are_extended_exactly_whatever_the_added_tokens_take_from_their_surroundings(scheme):
    letters = ["<unk>", "\u2581", "a", "b", "<", ">", "x", "\n", "ab", "\u2581a", "\u2581\u2581"]
    merges = [("a", "b"), ("\u2581", "a"), ("\u2581", "\u2581")]
    backend = Tokenizer(models.BPE({word: n for n, word in enumerate(letters)}, merges, unk_token="<unk>"))
    backend.normalizer = normalizers.Replace("xx", "x")
    backend.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme=scheme, split=False)
    kinds = {"<s>": {}, "<l>": {"lstrip": True}, "<r>": {"rstrip": True}, "<w>": {"single_word": True}}
    kinds |= {"<x>": {"normalized": True}, "<p>": {}, "<p>ab": {}, "<q>": {}, "ba<q": {}}
    backend.add_special_tokens(
        [AddedToken(text, **{"normalized": False, **own}) for text, own in kinds.items()]
    )
    encoder = Encoder(transformers.PreTrainedTokenizerFast(tokenizer_object=backend), ())
    rng, pieces = random.Random(0), [*kinds, "<xx>", "<unk>", "?", *"aaabbb    \nx<>"]
    for _ in range(1000):
        earlier = "".join(rng.choices(pieces, k=12))
        text = earlier[: -rng.randrange(1, 8)] + "".join(rng.choices(pieces, k=rng.randrange(4)))
        ids = encoder.extend(earlier.encode(), TokenIds(encoder.encode(earlier)), text.encode(), False)
        assert ids == encoder.encode(text), (earlier, text)


@pytest.mark.parametrize(
    ("name", "with_calls", "renders_all"),
    [("smollm2", 0, False), ("smollm2", 1, False), ("qwen2_5", 1, False), ("qwen3", 0, True)],
)
def test_a_long_episode_is_tokenised_once(name, with_calls, renders_all, monkeypatch):
    chat, rng, messages = chat_of(name), random.Random(0), [{"role": "user", "content": "Begin."}]
    encode, render, characters, rendered = chat.tokenizer.encode, chat.tokenizer.apply_chat_template, [], []
    for method, counts, real in [("encode", characters, encode), ("apply_chat_template", rendered, render)]:
        monkeypatch.setattr(
            chat.tokenizer,
            method,
            lambda given, n=counts, f=real, **own: n.append(len(given)) or f(given, **own),
        )
    for number in range(50):
        messages += next_round(rng, number, with_calls, ())
        messages[-1]["content"] += "filler " * 20
        ids = chat.prompt(messages, TOOLS if with_calls else ())
        assert chat.prompt(messages, TOOLS if with_calls else ()) is ids
    assert sum(characters) < 1.5 * len(chat.decode(ids))
    assert rendered[-1] == len(messages) if renders_all else max(rendered[-40:]) <= 8


def test_the_cache_keeps_within_its_limits(monkeypatch):
    monkeypatch.setattr(prompt_cache, "MAX_PROMPTS", 5)
    monkeypatch.setattr(prompt_cache, "MAX_TEXT_BYTES", 1000)
    chat = Chat(tiny.tokenizer(), {})
    for size, held in [(1, 5), (400, 2), (2000, 0)]:
        for digit in "0123456789":
            assert digit * size in chat.decode(chat.prompt([{"role": "user", "content": digit * size}]))
        assert len(chat._prompts._cache._sorted) == held


def test_the_cache_lets_go_of_an_episode_that_is_over(monkeypatch):
    monkeypatch.setattr(prompt_cache, "MAX_PROMPTS", 5)
    chat = Chat(tiny.tokenizer(), {})
    for letter in "xy":
        for turns in range(1, 7):
            chat.prompt([{"role": "user", "content": letter * 5000}] * turns)
    assert [len(prompt.messages) for prompt in chat._prompts._cache._sorted] == [6]


def test_images_keep_their_places_as_the_history_grows_and_changes():
    def expansion(url):
        return SimpleNamespace(text="\n" + "<|eos|>" * len(url), patches=len(url))

    images, rng = (
        SimpleNamespace(placeholder="<|system|>", patch_id=tiny.EOS, expansion=expansion),
        random.Random(0),
    )
    template = tiny.SEEING_TEMPLATE.replace("<image>", "<|system|>")
    chat, messages = Chat(tiny.tokenizer(template), {}, images=images), []
    for _ in range(40):
        messages.append(
            {"role": "user", "content": "See.", "images": rng.choices(["a", "bb", "cc"], k=rng.randrange(3))}
        )
        if rng.random() < 0.3:
            changed = rng.choice(messages)
            changed["images"] = changed["images"][::-1] if rng.random() < 0.7 else []
        assert assert_as_afresh(chat, [messages])
        shown = [token for token in chat.prompt(messages) if token < 0]
        assert shown == [Patch(url, n) for m in messages for url in m["images"] for n in range(len(url))]


def test_a_turns_parent_is_the_last_that_shares_the_most():
    rng, builder = random.Random(0), EpisodeBuilder({})
    for _ in range(200):
        messages = tuple({"role": "user", "content": rng.choice("aab")} for _ in range(rng.randrange(1, 9)))
        shared = [(common_prefix(turn.messages, messages), n) for n, turn in enumerate(builder.turns)]
        turn = builder.open_turn(messages, None, None, etude.Observation(""))
        assert (turn.messages, turn.parent) == (messages, max(shared, default=(0, None))[1])


class Chatty(etude.Env):
    def reset(self, task):
        self._rng = random.Random(task.seed)
        return self.step("").observation

    def step(self, action):
        return etude.Step(etude.Observation(self._rng.randbytes(256).hex()))


class StandIn:
    lockstep, busy = True, False

    def __init__(self):
        self._chat = Chat(tiny.tokenizer(), {})

    def advance(self, requests):
        return [(request, self._reply(request)) for request in requests]

    def _reply(self, request):
        ids = tuple(random.Random(request.seed).choices(range(40, 60), k=128))
        tokens = Tokens(self._chat.prompt(request.messages), ids, tuple(-n / 7 for n in ids))
        return Reply(self._chat.written(ids), tokens=tokens)


def bytes_held(make):
    tracemalloc.start()
    try:
        made = make()
        gc.collect()
        return made, tracemalloc.get_traced_memory()[0]
    finally:
        tracemalloc.stop()


def test_an_episode_of_50_turns_and_32k_tokens_takes_little_memory_wherever_it_goes(tmp_path):
    sampler, file = StandIn(), tmp_path / "episodes.parquet"
    settings = recipe(env={"name": Chatty, "max_turns": 50}, agent="history")
    with Runner(settings.env, settings.agent) as runner:
        warm = runner.play([RolloutRequest(etude.Task("warm", 1), 1, max_turns=12)], sampler)
        played, held = bytes_held(lambda: runner.play([RolloutRequest(etude.Task("long", 0), 0)], sampler))
    assert len(played[0].turns) == 50 and len(played[0].turns[-1].reply.tokens.prompt_ids) > 31_000
    write_episodes(file, warm, 0)
    read_episode_file(file)
    write_episodes(file, played, 0)
    sent = pickle.dumps(played)
    received, held_by_receiver = bytes_held(lambda: pickle.loads(sent))
    assert received == played
    expected, played, received = [repr(turn.reply) for turn in played[0].turns], None, None
    read, held_by_reader = bytes_held(lambda: read_episode_file(file))
    assert [repr(turn.reply) for turn in read[0].turns] == expected
    assert max(held, len(sent), held_by_receiver, held_by_reader) < 400 * 2**20 / 512
