"""Another library's verifier, kept in the sandbox, since such libraries evaluate the reply as code."""

import math
import pickle
import subprocess
import tempfile
import threading
from contextlib import suppress
from pathlib import Path

from etude.envs.code import sandbox
from etude.envs.code.seccomp import no_processes
from etude.utils.errors import UsageError
from etude.utils.processes import kill_group

MAX_SECONDS, MAX_MEMORY_MB = 20, 2048
_SOURCES = Path(__file__).with_name("sandboxed")
_MAX_LINE = 100


class Verifier:
    """`name` is a file in `sandboxed/` with a function `score`. Unless `isolated`, only the limits apply."""

    def __init__(self, name: str, isolated: bool) -> None:
        self._name, self._jail = name, sandbox.bubblewrap() if isolated else []
        self._lock = threading.Lock()
        self._process: subprocess.Popen[bytes] | None = None
        self._start()

    def score(self, *arguments: object) -> float:
        """An answer is wrong if the verifier raises on it, dies of it, or reaches a limit."""
        request = pickle.dumps(arguments)
        with self._lock:
            if not self._process:
                self._start()
            line = self._exchange(request)
        score = float(line.strip() or 0)
        return score if math.isfinite(score) else 0.0

    def close(self) -> None:
        process, self._process = self._process, None
        if process:
            kill_group(process.pid)
            with suppress(OSError), process:
                pass

    def _start(self) -> None:
        job = {
            "source": (_SOURCES / f"{self._name}.py").read_text(),
            "packages": sandbox.packages(),
            "limits": sandbox.limits(MAX_SECONDS, MAX_MEMORY_MB),
            "seconds": sandbox.WALL_FACTOR * MAX_SECONDS,
            "filter": no_processes() if self._jail else None,
        }
        with tempfile.TemporaryFile() as errors:
            # It outlives the thread that starts it, and ends when its input does.
            self._process = subprocess.Popen(
                [*self._jail, *sandbox.python((_SOURCES / "server.py").read_text())],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=errors,
                env=sandbox.VARIABLES,
                start_new_session=True,
            )
            if not self._exchange(pickle.dumps(job)):
                errors.seek(0)
                cause = errors.read().decode(errors="replace").strip().rpartition("\n")[2]
                advice = sandbox.OPT_OUT if self._jail else ""
                raise UsageError(
                    f"The verifier {self._name} does not start in the sandbox ({cause}). {advice}"
                )

    def _exchange(self, request: bytes) -> bytes:
        """Empty if the process has ended."""
        assert self._process and self._process.stdin and self._process.stdout
        line = b""
        try:
            with suppress(BrokenPipeError):
                self._process.stdin.write(request)
                self._process.stdin.flush()
                line = self._process.stdout.readline(_MAX_LINE)
        finally:
            # After an interruption too, or the next request would read this one's answer.
            if not line:
                self.close()
        return line
