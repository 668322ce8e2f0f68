"""An environment in a child process, which can be killed whatever it is doing."""

import os
import pickle
import subprocess
import sys
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

import cloudpickle

from etude.isolation import child
from etude.utils.errors import RunError, UsageError, describe
from etude.utils.keys import own_variables
from etude.utils.loading import load, pickle_files_by_value
from etude.utils.processes import kill_group


def pickle_factory(factory: object, settings: Mapping[str, object]) -> bytes:
    """What a notebook defines travels by value: the factory, and any function that `settings` name."""
    values = [item for v in settings.values() for item in (v if isinstance(v, list) else [v])]
    named = {v: load(v, "env") for v in values if isinstance(v, str) and v.startswith("__main__:")}
    pickle_files_by_value()
    try:
        return cloudpickle.dumps((factory, named))
    except Exception as error:
        raise UsageError(
            f"The environment cannot be sent to a worker ({describe(error)}). Create such objects in "
            "__init__ or reset, put the class in an importable module, or set env.workers=0."
        ) from error


class Worker:
    """Hosts one environment at a time. Its calls block, and are made from a `CallThread`."""

    def __init__(self, factory: bytes) -> None:
        self._greeting: tuple[list[str], bytes] | None = (sys.path, factory)
        self._killed = False
        self._process = subprocess.Popen(
            [sys.executable, "-P", "-m", child.__name__],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            env={**os.environ, **own_variables()},
            start_new_session=True,
        )

    @property
    def alive(self) -> bool:
        return self._process.poll() is None

    def start(self) -> None:
        """Wait until the child has imported the environment."""
        if self._greeting:
            greeting, self._greeting = self._greeting, None
            self.call("load", *greeting)

    def call(self, method: str, *arguments: object) -> Any:
        self.send(method, arguments)
        error, result = self.receive()
        if error:
            raise error
        return result

    def send(self, method: str, arguments: tuple[object, ...]) -> None:
        assert self._process.stdin
        try:
            child.send(self._process.stdin, (method, arguments))
        except (OSError, ValueError):
            raise self._death() from None

    def receive(self) -> Any:
        assert self._process.stdout
        try:
            return pickle.load(self._process.stdout)
        except (OSError, EOFError, ValueError, pickle.UnpicklingError):
            raise self._death() from None

    def _death(self) -> RunError:
        # A child that is leaving by itself may still be flushing its files.
        self.kill(after=0.5)
        return RunError(f"the environment's worker died (exit status {self._process.returncode})")

    def kill(self, after: float = 0.0) -> None:
        """End the child and every process that it started, once it has had `after` seconds to end itself."""
        with suppress(subprocess.TimeoutExpired):
            self._process.wait(after)
        if not self._killed:
            self._killed = True
            kill_group(self._process.pid)
        self._process.wait()
        for pipe in (self._process.stdin, self._process.stdout):
            with suppress(OSError):
                assert pipe
                pipe.close()


def require_unchanged(code: Mapping[Path, bytes]) -> None:
    """A worker may start long after the command did."""
    for file, source in code.items():
        if not file.is_file() or file.read_bytes() != source:
            raise RunError(f"{file} has changed since the command began, so a new worker cannot load it")
