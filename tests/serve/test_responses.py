"""The Responses API's items and events, and a captured function that crashes."""

import json
from pathlib import Path

import openai
import pytest
from helpers import play
from openai.types.responses import Response, ResponseStreamEvent
from pydantic import TypeAdapter

from etude.core.calls import ToolCall
from etude.core.policy import Reply
from etude.serve import response_items
from etude.serve.calls import Answer, Refusal
from etude.serve.response_items import ResponseStore
from etude.serve.responses import Responses
from tests.serve.test_capture import NUMBERED, capture, replies

REPLIES = [
    Reply("Hello."),
    Reply(""),
    Reply("", "length", thought="Hm"),
    Reply("So.", thought="Hm.", tool_calls=(ToolCall("add", {"a": 1}), ToolCall("sub"))),
    Reply("", thought="Hm.", tool_calls=(ToolCall("add", {"a": 1}),)),
]


@pytest.mark.parametrize("reply", REPLIES)
def test_events_are_of_openais_types_and_add_up_to_the_response(reply):
    dialect = Responses(store := ResponseStore())
    call = dialect.read({"model": "m", "input": "hi"})
    answer = Answer(reply, [f"call{n}" for n in range(len(reply.tool_calls))])
    thinking = Reply("", thought=reply.thought[:1])
    texts = [*dialect.opening("r", call), *dialect.more("r", call, 0, Reply(""), thinking)]
    texts += [*dialect.more("r", call, 0, thinking, reply), *dialect.closing("r", call, [answer])]
    events = [json.loads(text.partition("data: ")[2]) for text in texts]
    for event in events:
        TypeAdapter(ResponseStreamEvent).validate_python(event)
    response = Response.model_validate(events[-1]["response"])

    def of(kind, key):
        return [event[key] for event in events if event["type"] == f"response.{kind}"]

    assert [event["sequence_number"] for event in events] == list(range(len(events)))
    assert of("output_item.done", "item") == events[-1]["response"]["output"]
    assert of("output_item.added", "output_index") == list(range(len(response.output)))
    assert "".join(of("output_text.delta", "delta")) == response.output_text == reply.text
    assert "".join(of("reasoning_text.delta", "delta")) == reply.thought
    assert response.status == ("incomplete" if reply.stop == "length" else "completed")
    said = store.messages("r")[-1]
    assert (said["content"], said.get("reasoning_content", "")) == (reply.text, reply.thought)
    assert len(said.get("tool_calls", ())) == len(reply.tool_calls)


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ({"input": 3}, "a text or a list"),
        ({"input": [{"type": "web_search_call"}]}, "web_search_call"),
        ({"input": [{"role": "user", "content": [{"type": "input_file"}]}]}, "Item 0"),
        ({"input": ["hi"]}, "Item 0"),
        ({"input": "hi", "tools": [{"type": "web_search"}]}, "only the type 'function'"),
        ({"input": "hi", "background": True}, "background"),
        ({"input": "hi", "conversation": "c"}, "conversation"),
    ],
)
def test_what_cannot_be_done_is_refused_by_name(body, message):
    with pytest.raises(Refusal, match=message):
        Responses(ResponseStore()).read(body)


def test_the_store_forgets_the_oldest(monkeypatch):
    monkeypatch.setattr(response_items, "MAX_CHARACTERS", 300)
    store = ResponseStore()
    for name in "abc":
        store.add(name, (), [{"role": "user", "content": 100 * name}])
    assert store.messages("b") and store.messages("c")
    with pytest.raises(Refusal, match="no longer"):
        store.messages("a")


def test_an_episode_cannot_continue_anothers_response():
    names = []

    def agent(task, base_url, api_key):
        responses = openai.OpenAI(base_url=base_url, api_key=api_key).responses
        earlier = {"previous_response_id": names[0]} if names else {}
        names.append(responses.create(model="m", input="hi", **earlier).id)
        return 1

    first, second = capture(agent, 2, **{"env.concurrency": 1})
    assert first.success and "was not stored" in second.error


CRASHING = """
import json, os, time, urllib.request

def run(task, base_url, api_key):
    for _ in range(2):
        body = json.dumps({"messages": [{"role": "user", "content": "hi"}]}).encode()
        request = urllib.request.Request(f"{base_url}/chat/completions", body, {"x-api-key": api_key})
        urllib.request.urlopen(request)
        if task["seed"] == 1:
            os.abort()
        time.sleep(0.2)
    return 1
"""


def test_a_function_that_kills_its_process_costs_only_its_episode():
    Path("crashing.py").write_text(CRASHING)
    episodes = play(4, NUMBERED, env="outside", **{"agent.function": "crashing.py:run"})
    assert [episode.success for episode in episodes] == [True, False, True, True]
    assert "died" in episodes[1].error
    assert [len(replies(episode)) for episode in episodes if episode.success] == [2, 2, 2]
