"""An agent that was written against OpenAI's or Anthropic's API, and that knows nothing of Etude."""

import asyncio
import json
import os
import shlex
from functools import partial
from typing import Any
from weakref import WeakKeyDictionary

from etude.agents.function_host import FunctionHost
from etude.core.calls import parse_json
from etude.core.env import EnvHandle
from etude.core.fields import CodeRef, Command
from etude.core.policy import OutsideHandle, Policy
from etude.serve.gateway import EpisodeSession, Gateway
from etude.serve.outcome import outcome_of
from etude.utils.credentials import masked
from etude.utils.errors import RunError
from etude.utils.keys import OWN_VARIABLES
from etude.utils.loading import load
from etude.utils.processes import kill_group
from etude.utils.threads import CallThread

TAIL_BYTES = 2**16
# How long a program's children may keep its output open after it has ended.
LINGER_SECONDS = 1.0
_KEPT_BACK = (*OWN_VARIABLES, "ANTHROPIC_AUTH_TOKEN")
# One for each run, so that editing its file does not change the agent halfway.
_functions: WeakKeyDictionary[asyncio.AbstractEventLoop, Any] = WeakKeyDictionary()


async def capture(
    env: EnvHandle,
    policy: Policy,
    *,
    function: CodeRef | None = None,
    command: Command | None = None,
    isolate: bool = True,
) -> None:
    """Runs your own function or program, which calls the model over HTTP and reports its reward.

    Setting `agent.function` or `agent.command` selects it, with `env=outside`.

    Args:
        function: Your function, as `file.py:name`. It is called with the task, `base_url` and `api_key`.
        command: Your program. It reads the task as JSON on its standard input, and prints its reward last.
        isolate: Run the function outside the trainer's process, so that a crash costs only its episode.
    """
    if not isinstance(env, OutsideHandle):
        return  # It cannot be replayed.
    task = {**env.task.data, "id": env.task.id, "seed": env.task.seed}
    with Gateway.here().session(env) as session:
        try:
            call = _call_apart if isolate else _call
            agent = call(function, task, session) if function else _run(command or "", task, session)
            result = await agent
        except Exception:
            # Giving up at a limit is the agent's own doing, and is scored.
            if not env.done:
                raise
            result = None
    if (given := result if session.posted is None else session.posted) is not None:
        env.finish(*outcome_of(given))
    elif env.done:
        env.finish(*outcome_of(0.0))
    else:
        raise RunError(
            f"the agent gave no reward. It must {'return' if function else 'print'} one, or post it"
        )


async def _call_apart(function: str, task: dict[str, Any], session: EpisodeSession) -> object:
    if (loop := asyncio.get_running_loop()) not in _functions:
        _functions[loop] = FunctionHost(function)
    return await _functions[loop].call(task, session.url, session.key, session.restart)


async def _call(function: str, task: dict[str, Any], session: EpisodeSession) -> object:
    if (loop := asyncio.get_running_loop()) not in _functions:
        _functions[loop] = load(function, "agent.function")
    thread = CallThread()
    try:
        return await thread.call(partial(_functions[loop], task, base_url=session.url, api_key=session.key))
    finally:
        thread.stop()


async def _run(command: str, task: dict[str, Any], session: EpisodeSession) -> object:
    """What it printed last."""
    process = await asyncio.create_subprocess_exec(
        *shlex.split(command),
        stdin=asyncio.subprocess.PIPE,
        stdout=asyncio.subprocess.PIPE,
        stderr=asyncio.subprocess.PIPE,
        env=_variables(session),
        start_new_session=True,
    )
    assert process.stdin and process.stdout and process.stderr
    tails = [asyncio.create_task(_tail(stream)) for stream in (process.stdout, process.stderr)]
    try:
        process.stdin.write(json.dumps(task).encode() + b"\n")
        process.stdin.close()
        # `wait` would also wait for the pipes, which a child may hold.
        while process.returncode is None and not all(tail.done() for tail in tails):
            await asyncio.wait(tails, timeout=LINGER_SECONDS)
        if process.returncode is None:
            await process.wait()
    finally:
        kill_group(process.pid)
        await asyncio.wait(tails, timeout=LINGER_SECONDS)
    printed, complaint = await asyncio.gather(*tails)
    if process.returncode:
        tail = masked(complaint)[-500:]
        raise RunError(f"the agent's command ended with status {process.returncode}: {tail}")
    return parse_json(printed.rpartition("\n")[2])


async def _tail(stream: asyncio.StreamReader) -> str:
    tail = b""
    while chunk := await stream.read(TAIL_BYTES):
        tail = (tail + chunk)[-TAIL_BYTES:]
    return tail.decode("utf-8", "replace").strip()


def _variables(session: EpisodeSession) -> dict[str, str]:
    direct = ",".join(filter(None, ["127.0.0.1", os.environ.get("no_proxy"), os.environ.get("NO_PROXY")]))
    return {
        **{name: value for name, value in os.environ.items() if name not in _KEPT_BACK},
        **dict.fromkeys(["OPENAI_BASE_URL", "OPENAI_API_BASE"], session.url),
        "ANTHROPIC_BASE_URL": session.url.removesuffix("/v1"),
        **dict.fromkeys(["OPENAI_API_KEY", "ANTHROPIC_API_KEY"], session.key),
        "ETUDE_REWARD_URL": f"{session.url}/reward",
        **dict.fromkeys(["NO_PROXY", "no_proxy"], direct),
    }
