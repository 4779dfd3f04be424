"""Running one job at a time on a background thread. The job finishes before the interpreter exits."""

import sys
import threading
import weakref
from collections.abc import Callable
from contextvars import copy_context

from ckptsurgeon.errors import SurgeryError


class BackgroundWorker:
    """Runs one job at a time on a background thread.

    The next `wait_for_job` raises a job's error. Otherwise it is printed when this object is freed, or at exit.
    """

    def __init__(self) -> None:
        self._job_lock = threading.Lock()  # used instead of `Thread.join`, which is unreliable after a Ctrl-C
        self._errors: list[SurgeryError] = []
        self._finalizer: weakref.finalize[[list[SurgeryError]], BackgroundWorker] | None = None

    def start_job(self, job: Callable[[], None], failure_message: str) -> None:
        if self._finalizer is None:
            self._finalizer = weakref.finalize(self, _print_errors, self._errors)
        pending_jobs = [job]  # `run_job` pops it, to free the job's memory before `wait_for_job` returns

        def run_job() -> None:
            try:
                pending_jobs.pop()()
            except Exception as cause:
                error = SurgeryError(failure_message, str(cause) if isinstance(cause, SurgeryError) else repr(cause))
                error.__cause__ = cause
                self._errors.append(error)
            finally:
                self._job_lock.release()

        thread = threading.Thread(target=copy_context().run, args=(run_job,), name="ckptsurgeon", daemon=False)
        self._job_lock.acquire()
        if not threading.main_thread().is_alive():  # the interpreter is exiting, and would not wait for a new thread
            run_job()
            return
        try:
            thread.start()
        except RuntimeError:  # no thread can be started
            run_job()

    def wait_for_job(self) -> None:
        with self._job_lock:
            if self._errors:
                raise self._errors.pop()


def _print_errors(errors: list[SurgeryError]) -> None:
    for error in errors:
        print(f"Error: {error}", file=sys.stderr)
