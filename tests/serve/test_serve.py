"""Both protocols through their own clients, against `etude serve` and against scripted replies."""

import asyncio
import json
import re
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import asynccontextmanager, closing
from http.client import HTTPConnection
from pathlib import Path
from unittest.mock import AsyncMock, Mock
from urllib.parse import urlsplit

import anthropic
import openai
import pytest
import tiny
from helpers import command, lines, small_run
from serving import etude_server, post

import etude
from etude.backends.endpoint import Endpoint
from etude.collect.scripted import ScriptedSampler
from etude.core.calls import ToolCall
from etude.core.constraint import constraint_of
from etude.core.policy import Reply, Request, answer_all
from etude.engine.sampling.scheduler import LocalSampler
from etude.serve import http
from etude.serve.retries import RetryTracker
from etude.serve.routes import api
from etude.serve.session import ConcurrencyLimit
from etude.utils.seeds import derive
from tests.serve.test_capture import capture, user

ADD = {"type": "object", "properties": {"a": {"enum": [1, 2]}}, "required": ["a"]}
TOOLS = [{"type": "function", "function": {"name": name, "parameters": ADD}} for name in ("add", "sub")]
# As `tiny.engine` computes, whatever the machine has.
SERVED = ("hardware.threads=1", "hardware.device=cpu", "hardware.precision=fp32")
HI = {"model": "m", "messages": [user("hi")], "max_tokens": 12}


@pytest.fixture(scope="module")
def url():
    with etude_server("serve", tiny.model(), *SERVED, "model.max_context=400") as served:
        yield served


def test_openais_client_gets_the_models_own_samples_whole_or_streamed(url):
    chat = openai.OpenAI(base_url=url, api_key="none").chat.completions
    whole = chat.create(**HI, n=2, seed=5, temperature=0.7)
    requests = [Request((user("hi"),), derive(5, n), max_tokens=12, temperature=0.7) for n in range(2)]
    expected = answer_all(LocalSampler(tiny.engine(moved=False)), requests)
    assert [choice.message.content for choice in whole.choices] == [reply.text for reply in expected]
    assert whole.usage.completion_tokens == sum(len(reply.tokens.reply_ids) for reply in expected)
    chunks = list(
        chat.create(**HI, n=2, seed=5, temperature=0.7, stream=True, stream_options={"include_usage": True})
    )
    for index, choice in enumerate(whole.choices):
        own = [each for chunk in chunks for each in chunk.choices if each.index == index]
        assert "".join(each.delta.content or "" for each in own) == choice.message.content
        assert (
            own[-1].finish_reason
            == choice.finish_reason
            == {"end": "stop"}.get(expected[index].stop, "length")
        )
    assert (chunks[-1].choices, chunks[-1].usage) == ([], whole.usage)


def test_text_is_streamed_as_it_comes_and_never_past_a_stop_string(url):
    client, asked = anthropic.Anthropic(base_url=url, api_key="none"), {**HI, "max_tokens": 150}
    greedy = {"extra_body": {"temperature": 0, "regex": "[a-z]{120}"}}
    with client.messages.stream(**asked, **greedy) as stream:
        pieces = list(stream.text_stream)
    assert len(pieces) > 3 and "".join(pieces) == client.messages.create(**asked, **greedy).content[0].text
    chat = openai.OpenAI(base_url=url, api_key="none").chat.completions
    texts = ((seed, chat.create(**HI, seed=seed).choices[0].message.content) for seed in range(99))
    seed, text, stop = next(
        (seed, t, found[0]) for seed, t in texts if (found := re.search("(?<=...)[!-~]{2}", t))
    )
    chunks = list(chat.create(**HI, seed=seed, stop=stop, stream=True))
    assert "".join(chunk.choices[0].delta.content or "" for chunk in chunks) == text[: text.index(stop)]
    letters = [chr(code) for code in range(97, 113)]
    messages = (client.messages.create(**asked, stop_sequences=letters) for _ in range(50))
    assert next(m for m in messages if m.stop_reason == "stop_sequence").stop_sequence in letters


def test_a_required_call_stays_whole_beside_stop_strings_as_smolagents_sends_them(url):
    chat = openai.OpenAI(base_url=url, api_key="none").chat.completions
    asked = {**HI, "max_tokens": 60, "seed": 0, "tools": TOOLS, "tool_choice": "required"}
    (plain,), (stopped,) = (
        chat.create(**asked).choices,
        chat.create(**asked, stop=["Observation:", ":"]).choices,
    )
    assert stopped.finish_reason == "tool_calls"
    assert stopped.message.tool_calls[0].function == plain.message.tool_calls[0].function


def test_tools_schemas_and_choices_bind_the_reply(url):
    client, roomy = openai.OpenAI(base_url=url, api_key="none"), {**HI, "max_tokens": 60}
    named = {"type": "function", "function": {"name": "sub"}}
    (choice,) = client.chat.completions.create(**roomy, tools=TOOLS, tool_choice=named).choices
    assert (choice.finish_reason, choice.message.tool_calls[0].function.name) == ("tool_calls", "sub")
    form = {
        "type": "json_schema",
        "json_schema": {"name": "n", "schema": {**ADD, "additionalProperties": False}},
    }
    reply = client.chat.completions.create(**roomy, response_format=form)
    assert json.loads(reply.choices[0].message.content) in ({"a": 1}, {"a": 2})
    reply = client.chat.completions.create(**HI, extra_body={"choices": ["up", "down"]})
    assert reply.choices[0].message.content in ("up", "down")
    name = Path(tiny.model()).name
    assert [model.id for model in client.models.list()] == [name]
    assert [m.display_name for m in anthropic.Anthropic(base_url=url[:-3], api_key="k").models.list()] == [
        name
    ]


def test_truncated_sampling_and_a_count_of_tokens(url):
    chat, claude = openai.OpenAI(base_url=url, api_key="none"), anthropic.Anthropic(base_url=url, api_key="k")

    def text(**options):
        return chat.chat.completions.create(**HI, **options).choices[0].message.content

    greedy = text(temperature=0)
    assert (
        text(seed=1)
        != greedy
        == text(top_p=1e-6)
        == text(extra_body={"top_k": 1})
        == text(extra_body={"min_p": 1})
    )
    assert (
        chat.responses.create(model="m", input="hi", max_output_tokens=12, top_p=1e-6).output_text == greedy
    )
    asked = {"model": "m", "messages": [user("hi")], "tools": [{"name": "add", "input_schema": ADD}]}
    counted = claude.messages.count_tokens(**asked).input_tokens
    assert counted == claude.messages.create(**asked, max_tokens=1).usage.input_tokens > 50
    assert chat.models.retrieve("any/name").id == "any/name"


def test_beside_tools_a_reply_is_a_call_or_the_typed_answer(url):
    client, closed = openai.OpenAI(base_url=url, api_key="none"), {**ADD, "additionalProperties": False}
    form = {"type": "json_schema", "json_schema": {"name": "n", "schema": closed}}
    asked = {**HI, "max_tokens": 80, "tools": TOOLS[:1], "response_format": form, "n": 16, "seed": 0}
    messages = [choice.message for choice in client.chat.completions.create(**asked).choices]
    answers = [json.loads(message.content) for message in messages if not message.tool_calls]
    assert 0 < len(answers) < 16 and all(answer in ({"a": 1}, {"a": 2}) for answer in answers)


def test_an_endpoint_is_called_through_the_responses_api(url):
    requests = [
        Request((user("hi"),), 0, max_tokens=8, temperature=0),
        Request((user("hi"),), 0, choices=("up", "down"), temperature=0),
        Request(
            (user("hi"),), 0, max_tokens=80, temperature=0, constraint=constraint_of(None, None, None, TOOLS)
        ),
    ]
    with closing(Endpoint(f"m@{url}/responses")) as responses, closing(Endpoint(f"m@{url}")) as chat:
        found = [responses.reply(request) for request in requests]
        assert found == [chat.reply(request) for request in requests] and found[2].tool_calls


def test_a_tool_loop_is_the_same_turns_in_each_protocol_streamed_or_not():
    def by_openai(task, base_url, api_key):
        chat = openai.OpenAI(base_url=base_url, api_key=api_key).chat.completions
        messages = [{"role": "system", "content": "Be brief."}, user([{"type": "text", "text": "hi"}])]
        if task["seed"]:
            with chat.stream(model="m", messages=messages, tools=TOOLS) as stream:
                first = stream.get_final_completion().choices[0].message
        else:
            first = chat.create(model="m", messages=messages, tools=TOOLS).choices[0].message
        messages += [first, {"role": "tool", "tool_call_id": first.tool_calls[0].id, "content": "3"}]
        return chat.create(model="m", messages=messages, tools=TOOLS).choices[0].message.content == "Three."

    def by_anthropic(task, base_url, api_key):
        client = anthropic.Anthropic(base_url=base_url, api_key=api_key)
        tools = [{"name": name, "input_schema": ADD} for name in ("add", "sub")]
        asked = {"model": "m", "max_tokens": 9, "system": "Be brief.", "tools": tools}
        if task["seed"]:
            with client.messages.stream(messages=[user("hi")], **asked) as stream:
                first = stream.get_final_message()
        else:
            first = client.messages.create(messages=[user("hi")], **asked)
        assert (first.stop_reason, first.content[0].input) == ("tool_use", {"a": 2})
        result = {"type": "tool_result", "tool_use_id": first.content[0].id, "content": "3"}
        messages = [user("hi"), {"role": "assistant", "content": first.content}, user([result])]
        return client.messages.create(messages=messages, **asked).content[0].text == "Three."

    def by_responses(task, base_url, api_key):
        responses = openai.OpenAI(base_url=base_url, api_key=api_key).responses
        tools = [{"type": "function", **tool["function"]} for tool in TOOLS]
        asked = {"model": "m", "instructions": "Be brief.", "tools": tools}
        if task["seed"]:
            with responses.stream(input="hi", **asked) as stream:
                first = stream.get_final_response()
            asked["previous_response_id"], earlier = first.id, []
        else:
            first = responses.create(input="hi", store=False, **asked)
            earlier = [user("hi"), *(item.to_dict() for item in first.output)]
            with pytest.raises(openai.BadRequestError, match="was not stored"):
                responses.create(input="hi", previous_response_id=first.id, **asked)
        result = {"type": "function_call_output", "call_id": first.output[0].call_id, "output": "3"}
        return responses.create(input=[*earlier, result], **asked).output_text == "Three."

    script = ScriptedSampler(lambda r: "Three." if len(r.messages) > 2 else ToolCall("add", {"a": 2}).action)
    episodes = [
        episode for agent in (by_openai, by_anthropic, by_responses) for episode in capture(agent, 2, script)
    ]
    assert [(episode.error, episode.success) for episode in episodes] == [(None, True)] * 6
    assert all(episode.turns == episodes[0].turns for episode in episodes)


IMAGE = user([{"type": "image_url", "image_url": {"url": "data:,"}}])
REFUSED = [
    ({"top_p": 1.5}, "top_p"),
    ({"presence_penalty": 0.5}, "presence_penalty"),
    ({"logit_bias": {"1": 5}}, "logit_bias"),
    ({"frobnicate": 1}, "frobnicate"),
    ({"thinking": {"type": "deep"}}, "thinking"),
    ({"n": 99}, "'n'"),
    ({"max_tokens": 0}, "max_tokens"),
    ({"temperature": "hot"}, "temperature"),
    ({"messages": [IMAGE]}, "an image must be a data URL"),
    ({"messages": []}, "messages"),
    ({"messages": [{"role": "king", "content": "x"}]}, "king"),
    ({"messages": [user("x" * 500)]}, "no room"),
    ({"messages": [user("\ud800" + "x" * 2**21)]}, "the prompt leaves no room"),
    ({"tools": [{"type": "web_search"}]}, "tools"),
    ({"tool_choice": {"type": "tool", "name": "gone"}}, "tool_choice"),
    ({"regex": "("}, "constraint"),
    ({"regex": "a", "choices": ["a"]}, "only one"),
]


@pytest.mark.parametrize(("fields", "named"), REFUSED)
def test_what_is_not_supported_is_refused_by_name_in_each_protocols_shape(url, fields, named):
    status, answer = post(f"{url}/chat/completions", {**HI, **fields, "stream": True})
    assert status == 400 and named in answer["error"]["message"]
    assert answer["error"].keys() == {"message", "type", "param", "code"}
    status, answer = post(f"{url}/messages", {**HI, **fields})
    assert (status, answer["type"], answer["error"]["type"]) == (400, "error", "invalid_request_error")
    assert named in answer["error"]["message"]


def test_bad_bodies_routes_and_origins_are_refused_and_the_server_goes_on(url):
    for body in (b"{", b"[1]", b"[" * 100_000, b"\xff\xfe"):
        assert post(f"{url}/chat/completions", body)[0] == 400
    with closing(HTTPConnection(urlsplit(url).netloc)) as connection:
        connection.request("POST", "/v1/messages", b"", {"Content-Length": str(2**30)})
        assert json.load(connection.getresponse())["error"]["type"] == "request_too_large"
    assert post(f"{url}/embeddings", HI)[0] == post(f"{url}/reward", 1)[0] == 404
    assert post(f"{url}/models", None, Host="rebound.example")[0] == 403
    assert post(f"{url}/chat/completions", HI, Origin="https://page.example")[0] == 403
    assert post(f"{url}/chat/completions", {**HI, "top_p": 1, "logprobs": False, "user": "u"})[0] == 200


def test_a_body_that_is_not_utf_8_or_never_ends_is_refused_and_is_no_turn(monkeypatch):
    monkeypatch.setattr(http, "MAX_BODY_BYTES", 1000)
    monkeypatch.setattr(http, "BODY_SECONDS", 0.2)
    answers = []

    def agent(task, base_url, api_key):
        body = json.dumps({"messages": [user("café")]}, ensure_ascii=False)
        for encoding in ("latin-1", "utf-16", "utf-8-sig"):
            answers.append(post(f"{base_url}/chat/completions", body.encode(encoding), api_key))
        for size in (2000, 10):
            with closing(HTTPConnection(urlsplit(base_url).netloc)) as connection:
                headers = {"x-api-key": api_key, "transfer-encoding": "chunked"}
                connection.request("POST", f"{urlsplit(base_url).path}/messages", None, headers)
                connection.send(b"%x\r\n%s\r\n" % (size, b" " * size))
                answers.append((connection.getresponse().status, None))
        return 0

    (episode,) = capture(agent)
    assert [status for status, _ in answers] == [400, 400, 200, 413, 408]
    assert "not valid UTF-8" in answers[0][1]["error"]["message"]
    assert [turn.messages[0]["content"] for turn in episode.turns] == ["café"]


def mock_session(reply):
    return Mock(limit=ConcurrencyLimit(2), retries=RetryTracker(), reply=reply, reply_id=str)


@asynccontextmanager
async def asking(session, **fields):
    """The two ends of a connection on which a call has been sent to a server of that one session."""
    listener, body = http.listen("127.0.0.1", 0), json.dumps({**HI, **fields})
    server = asyncio.create_task(http.serve(listener, api(lambda request: session)))
    reader, writer = await asyncio.open_connection(*listener.getsockname())
    head = f"POST /v1/chat/completions HTTP/1.1\r\nHost: a\r\nContent-Length: {len(body)}"
    writer.write(f"{head}\r\n\r\n{body}".encode())
    async with asyncio.timeout(20):
        yield reader, writer
        server.cancel()
        await asyncio.wait([server])
        await reader.read()  # It returns once the connection is closed.
    writer.close()


@pytest.mark.parametrize("stream", [False, True])
def test_a_client_that_leaves_stops_its_sampling_and_its_replies_are_withdrawn(stream):
    begun, stopped, first = asyncio.Event(), asyncio.Event(), Reply("whole")

    async def reply(call, index, on_text):
        if index == 0:
            return first
        begun.set()
        try:
            await asyncio.Future()
        finally:
            stopped.set()

    async def leave():
        async with asking(session, n=2, stream=stream) as (reader, writer):
            await (reader.readuntil(b"whole") if stream else begun.wait())
            writer.close()
            await stopped.wait()
            session.withdraw.assert_called_once_with(first)
            with session.limit.taking(2):
                pass

    session = mock_session(reply)
    asyncio.run(leave())


def test_a_failure_in_the_middle_of_a_stream_is_its_last_event():
    heard = asyncio.Event()

    async def reply(call, index, on_text):
        on_text(Reply("half"))
        await heard.wait()
        raise etude.RunError("the model failed")

    async def listen():
        async with asking(mock_session(reply), stream=True) as (reader, _):
            await reader.readuntil(b"half")
            heard.set()
            return await reader.readuntil(b"\r\n0\r\n")

    rest = asyncio.run(listen())
    assert b'{"error": {"message": "the model failed"' in rest and b"[DONE]" not in rest


@pytest.mark.parametrize("stream", [False, True])
def test_a_call_stays_recorded_if_the_server_stops_as_it_has_answered(stream):
    async def ask():
        async with asking(session, stream=stream) as (reader, _):
            await reader.readuntil(b"finish_reason")

    session = mock_session(AsyncMock(return_value=Reply("yes")))
    asyncio.run(ask())
    session.withdraw.assert_not_called()


def test_too_many_replies_at_once_are_refused_with_advice_to_retry():
    statuses, refused = [], threading.Event()

    def agent(task, base_url, api_key):
        def ask(_):
            statuses.append(post(f"{base_url}/chat/completions", {**HI, "n": 16}, api_key)[0])
            refused.set()

        with ThreadPoolExecutor(5) as pool:
            list(pool.map(ask, range(5)))
        return 0

    script = ScriptedSampler(lambda request: str(refused.wait(20) or refused.set()))
    (episode,) = capture(agent, sampler=script, **{"env.max_turns": 100})
    assert sorted(statuses) == [200] * 4 + [429] and len(episode.turns) == 64


def test_a_run_is_served_behind_its_token_and_its_traffic_can_be_trained_on():
    etude.train(**small_run("run", steps=3))
    refusal = command("serve", "run", "--host", "0.0.0.0")
    assert refusal.returncode == 2 and "needs a token" in refusal.stderr
    played = etude.read_episodes("run/evaluations/step-000003.parquet")[0].turns[0]
    asked = {"messages": played.messages, "choices": played.choices}
    with etude_server("serve", "run", "--token", "secret", "--record", "log/traffic.jsonl") as url:
        assert post(f"{url}/chat/completions", asked, "wrong")[0] == 401
        for retries in "01":
            post(
                f"{url}/chat/completions",
                {**asked, "n": 16},
                "secret",
                x_etude_episode="a",
                x_stainless_retry_count=retries,
            )
        assert post(f"{url}/reward", 1, "secret", x_etude_episode="a")[0] == 200
        assert len(lines("log/traffic.jsonl")) == 1
        name = post(f"{url}/messages", HI, "secret")[1]["id"]
        assert post(f"{url}/reward", {"reward": 0.5}, "secret", x_etude_episode=name)[0] == 200
        post(f"{url}/chat/completions", HI, "secret")
    episodes = etude.read_episodes("log/traffic.jsonl")
    found = [(len(e.turns), e.reward, e.ending) for e in episodes]
    assert found == [(16, 1, "done"), (1, 0.5, "done"), (1, 0, "agent_stopped")]
    same = next(turn for turn in episodes[0].turns if turn.reply.text == played.reply.text)
    assert same.reply.tokens.logprobs == pytest.approx(played.reply.tokens.logprobs, abs=1e-4)
    etude.train(**small_run("again", method="kto", data="log/traffic.jsonl"))
    assert lines("again/metrics.jsonl")[0]["updates"]
