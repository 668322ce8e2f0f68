"""`etude serve`: a model, or a whole agent, behind OpenAI's and Anthropic's routes."""

import asyncio
import secrets
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, nullcontext, suppress
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

import filelock

from etude.commands.agent import load_agent
from etude.commands.serve.agent_sampler import AgentSampler
from etude.commands.serve.dispatcher import Dispatcher, Served
from etude.commands.serve.recorder import RequestRecorder
from etude.config import raw
from etude.config.overrides import without_model
from etude.config.raw import RawSettings
from etude.config.sections import parse_model
from etude.core.settings import Settings
from etude.engine.settings import HardwareSettings, ModelSettings
from etude.report.progress import Progress
from etude.serve.http import listen, serve
from etude.serve.routes import api
from etude.setup.startup import engine_to_evaluate, is_local
from etude.store.outputs import EPISODES
from etude.store.run_folder import RunFolder, run_at
from etude.training.oom import explaining_memory
from etude.utils.errors import UsageError
from etude.utils.loopback import is_loopback

if TYPE_CHECKING:
    from etude.engine.engine import Engine

# With the default temperature, and the engine if its own replies are served.
_Loaded = tuple[Served, float, "Engine | None"]


class ServeSettings(Settings):
    host: str = "127.0.0.1"
    port: int = 8000
    token: str | None = None
    record: Path | None = None
    agent: bool = False


@explaining_memory()
def run_serving(
    target: str,
    checkpoint: str | None,
    overrides: RawSettings,
    settings: ServeSettings,
    ready: Callable[[str], None],
) -> None:
    """Until it is interrupted. `ready` is given the base URL."""
    if not settings.token and not is_loopback(settings.host):
        raise UsageError(f"Serving on {settings.host} needs a token. Set ETUDE_SERVE_TOKEN, or give --token.")
    folder = run_at(target, checkpoint)
    load = (
        partial(_agent, target, checkpoint, overrides)
        if settings.agent
        else _model(target, folder, checkpoint, overrides)
    )
    progress = Progress()
    # Or any user of this machine could add episodes to train on.
    token = settings.token or (secrets.token_hex(24) if settings.record else None)
    with ExitStack() as stack:
        record = settings.record and stack.enter_context(_recording_to(settings.record))
        recorder = RequestRecorder(record, progress.warn) if record else None
        listener = stack.enter_context(listen(settings.host, settings.port))
        sampler, temperature, engine = load(progress, stack)
        dispatcher = Dispatcher(Path(target).resolve().name, engine, temperature, token, recorder)
        loop = asyncio.new_event_loop()

        def attend() -> None:
            with asyncio.Runner(loop_factory=lambda: loop):
                tasks = [loop.create_task(serve(listener, api(dispatcher.session_for)))]
                tasks += [loop.create_task(recorder.keep())] if recorder else []
                loop.run_forever()

        thread = threading.Thread(target=attend, name="etude-serve", daemon=True)
        thread.start()
        stack.callback(thread.join)
        stack.callback(loop.call_soon_threadsafe, loop.stop)
        host = f"[{settings.host}]" if ":" in settings.host else settings.host
        with suppress(KeyboardInterrupt):
            if token and not settings.token:
                progress.say(f"Clients must send this token as their API key: {token}")
            ready(f"http://{host}:{listener.getsockname()[1]}/v1")
            while True:
                dispatcher.work(sampler, loop)


def _agent(
    target: str, checkpoint: str | None, overrides: RawSettings, progress: Progress, stack: ExitStack
) -> _Loaded:
    agent = stack.enter_context(load_agent(target, checkpoint, overrides))
    return AgentSampler(agent), agent.temperature, None


def _model(
    target: str, folder: RunFolder | None, checkpoint: str | None, overrides: RawSettings
) -> Callable[[Progress, ExitStack], _Loaded]:
    """Its settings are checked at once, and the function loads it."""
    model, hardware, temperature = _what_to_serve(target, folder, overrides)

    def load(progress: Progress, stack: ExitStack) -> _Loaded:
        with folder.reading(checkpoint) if folder else nullcontext() as saved:
            from etude.engine.sampling.scheduler import LocalSampler

            engine = engine_to_evaluate(model, hardware, saved, progress)
        return LocalSampler(engine), temperature, engine

    return load


def _what_to_serve(
    target: str, folder: RunFolder | None, overrides: RawSettings
) -> tuple[ModelSettings, HardwareSettings, float]:
    """None of a run's own code is loaded."""
    if unknown := [
        key for key in overrides if key not in ("model", "hardware") or not isinstance(overrides[key], dict)
    ]:
        raise UsageError(f"etude serve takes only model.* and hardware.* settings, not {unknown[0]!r}.")
    base = folder.settings() if folder else raw.merge(raw.of_export(Path(target)), {"model": target})
    settings = raw.merge(without_model(base, overrides), overrides)
    if not is_local(model := parse_model(settings["model"])):
        raise UsageError(f"{model.name} has no weights here to serve.")
    if folder:
        folder.check_model(model)
    hardware = HardwareSettings.parse(settings.get("hardware", {}), "hardware")
    return model, hardware, raw.get(settings, "agent", "temperature") or 1.0


@contextmanager
def _recording_to(file: Path) -> Iterator[Path]:
    if file.suffix.lower() != ".jsonl":
        raise UsageError(f"--record is {file}, but must name a .jsonl file.")
    EPISODES.check(file)
    with ExitStack() as stack:
        try:
            (real := file.resolve()).parent.mkdir(parents=True, exist_ok=True)
            stack.enter_context(filelock.FileLock(real.with_name(f".{real.name}.lock"), blocking=False))
            real.open("ab").close()
        except filelock.Timeout:
            raise UsageError(f"Another server is recording to {file}. Name another file.") from None
        except OSError as error:
            raise UsageError(f"Cannot record to {file}: {error}") from None
        yield file
