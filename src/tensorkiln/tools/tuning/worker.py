"""A process that runs requests one at a time, so that a crash or a hang costs only that one."""

from __future__ import annotations

import contextlib
import multiprocessing.connection
import os
import queue
import signal
import subprocess
import sys
import threading
import traceback
from typing import Any, Protocol, TypeVar

from tensorkiln.errors import Error
from tensorkiln.options.tuning_log import CRASHED, HUNG

T_co = TypeVar("T_co", covariant=True)

# Not multiprocessing: a fork may inherit LLVM's lock, and a spawn runs the user's script again.
_START = (
    "import sys; sys.path[:] = sys.argv[2:];"
    " from tensorkiln.tools.tuning.worker import serve; serve(int(sys.argv[1]))"
)


class WorkerRequest(Protocol[T_co]):
    def run(self) -> T_co: ...


class WorkerFailed(Exception):
    def __init__(self, outcome: str, reason: str) -> None:
        super().__init__(reason)
        self.outcome = outcome


class WorkerProcess:
    """Starts on the first request, and again after a failure."""

    def __init__(self) -> None:
        self._running: tuple[subprocess.Popen[bytes], Any] | None = None

    def ask(self, request: WorkerRequest[T_co], seconds: float | None) -> T_co:
        """An `Error` that the request raises is raised here."""
        if self._running is None:
            ours, theirs = multiprocessing.connection.Pipe()
            with theirs:
                command = [sys.executable, "-c", _START, str(theirs.fileno()), *sys.path]
                # In a session of its own, it does not get the terminal's Ctrl-C.
                options: Any = {"pass_fds": [theirs.fileno()], "start_new_session": True}
                self._running = subprocess.Popen(command, stdin=subprocess.DEVNULL, **options), ours
        process, connection = self._running
        try:
            connection.send(request)
            if not connection.poll(seconds):
                self.close()
                raise WorkerFailed(HUNG, f"no end after {seconds:.0f} s")
            is_done, answer = connection.recv()
        except (EOFError, OSError):
            self.close()
            code = process.returncode
            cause = signal.strsignal(-code) if code < 0 else f"exit status {code}"
            raise WorkerFailed(CRASHED, f"the worker died: {cause}") from None
        if is_done:
            return answer  # type: ignore[no-any-return]
        raise answer if isinstance(answer, Error) else WorkerFailed(CRASHED, answer)

    def close(self) -> None:
        """Another thread may call this, to abort a request."""
        running, self._running = self._running, None
        if running:
            running[0].kill()
            running[0].wait()


def serve(descriptor: int) -> None:
    connection = multiprocessing.connection.Connection(descriptor)
    requests: queue.SimpleQueue[WorkerRequest[object]] = queue.SimpleQueue()

    def listen() -> None:
        """Ends the worker when its parent ends, even while a kernel hangs."""
        try:
            with contextlib.suppress(EOFError, OSError):
                while True:
                    requests.put(connection.recv())
        finally:
            os._exit(1)

    threading.Thread(target=listen, daemon=True).start()
    while True:
        request = requests.get()
        answer: object
        try:
            is_done, answer = True, request.run()
        except Error as error:
            is_done, answer = False, error
        except Exception as error:
            is_done, answer = False, "".join(traceback.format_exception_only(error)).strip()
        with contextlib.suppress(OSError):
            connection.send((is_done, answer))
