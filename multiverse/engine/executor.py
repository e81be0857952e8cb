"""Ordered execution of tasks with joblib, with results that do not depend on the number of workers."""

import os
import threading
import time
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from dataclasses import dataclass
from functools import cache, partial
from pickle import PicklingError

import scipy.linalg  # noqa: F401  (its BLAS must be loaded before it can be limited)
from joblib import Parallel, delayed, effective_n_jobs
from threadpoolctl import ThreadpoolController
lazy import psutil

from multiverse.core.errors import MultiverseError, MultiverseWarning
from multiverse.core.progress import ProgressCallback, ignore_progress
from multiverse.engine.checkpoints import CheckpointStore
from multiverse.engine.cluster import Cluster

_MIN_THREAD_SECONDS = 0.05
_MIN_PROCESS_SECONDS = 3.0
"""Seconds of work. Processes take a second or two to start."""
_PARENT_POLL_SECONDS = 0.5
_get_thread_controller = cache(ThreadpoolController)
_is_blas_limited = ContextVar("is_blas_limited", default=False)


@contextmanager
def limit_blas_threads() -> Iterator[None]:
    """Let BLAS use one thread, so that rounding is reproducible."""
    if _is_blas_limited.get():
        yield
        return
    with _get_thread_controller().limit(limits=1, user_api="blas"), _is_blas_limited.set(True):
        yield


@dataclass(frozen=True)
class TaskExecutor:
    """The workers, progress callback and checkpoint store of a run."""

    jobs: int | None = None
    progress: ProgressCallback = ignore_progress
    checkpoints: CheckpointStore | None = None
    cluster: Cluster | None = None

    def __post_init__(self) -> None:
        if self.jobs is not None and (not hasattr(self.jobs, "__index__") or self.jobs == 0 or self.jobs > 1_024):
            raise MultiverseError(
                f"jobs is {self.jobs!r}. Give a number of workers from 1 to 1,024, or -1 for every core."
            )

    def map_tasks[Task, Result](
        self,
        function: Callable[[Task], Result],
        tasks: Sequence[Task],
        seconds: float,
        title: str,
        sizes: Sequence[int],
        processes: bool = False,
        is_duration_known: bool = True,
    ) -> Iterator[Result]:
        """Yield each task's result; set `processes` for work that holds the GIL."""
        completed, total = 0, sum(sizes)
        self.progress(title, completed, total)
        # Threads that each silence a library's warnings can leave them silenced, so the filters are restored here.
        with limit_blas_threads(), warnings.catch_warnings():
            if self.cluster and tasks:
                results = self.cluster.map_tasks(
                    [partial(_call_with_blas_limit, task=task) for task in tasks], function
                )
            elif not processes:
                # Threads gain nothing on short tasks, which mostly hold the GIL.
                is_worthwhile = seconds > _MIN_THREAD_SECONDS * max(len(tasks) / 8, 1)
                thread_count = self._count_workers(len(tasks)) if is_worthwhile else 1
                results = map(function, tasks)
                if thread_count > 1:
                    parallel = Parallel(thread_count, prefer="threads", return_as="generator")
                    results = parallel(delayed(function)(task) for task in tasks)
            elif self.jobs is not None or seconds > _MIN_PROCESS_SECONDS:
                results = self._map_in_processes(function, tasks)
            elif is_duration_known:
                results = map(function, tasks)
            else:
                results = self._map_adaptively(function, tasks)
            for size, result in zip(sizes, results, strict=True):
                completed += size
                self.progress(title, completed, total)
                yield result

    def _count_workers(self, task_count: int) -> int:
        return max(min(int(effective_n_jobs(self.jobs or -1)), task_count), 1)

    def _map_adaptively[Task, Result](
        self, function: Callable[[Task], Result], tasks: Sequence[Task]
    ) -> Iterator[Result]:
        """Run tasks in this process until they have taken as long as starting processes would."""
        deadline = time.monotonic() + _MIN_PROCESS_SECONDS
        for index, task in enumerate(tasks):
            yield function(task)
            if time.monotonic() > deadline:
                yield from self._map_in_processes(function, tasks[index + 1 :])
                return

    def _map_in_processes[Task, Result](
        self, function: Callable[[Task], Result], tasks: Sequence[Task]
    ) -> Iterator[Result]:
        parallel = Parallel(
            self._count_workers(len(tasks)),
            prefer="processes",
            return_as="generator",
            initializer=_start_parent_monitor,
            initargs=(os.getpid(),),
        )
        finished_count = 0
        try:
            for result in parallel(delayed(_call_with_blas_limit)(function, task) for task in tasks):
                finished_count += 1
                yield result
        except PicklingError:
            warnings.warn(
                "A custom estimator cannot be pickled, so it runs in one process. "
                "Create its locks, files and connections inside the function, or pass jobs=1.",
                MultiverseWarning,
                stacklevel=2,
            )
            yield from map(function, tasks[finished_count:])


def _call_with_blas_limit[Task, Result](function: Callable[[Task], Result], task: Task) -> Result:
    with limit_blas_threads():
        return function(task)


def _start_parent_monitor(parent_pid: int) -> None:
    threading.Thread(target=_exit_with_parent, args=(parent_pid,), daemon=True).start()


def _exit_with_parent(parent_pid: int) -> None:
    """Kill this worker when its parent exits, since a killed parent cannot shut it down."""
    with suppress(psutil.NoSuchProcess):
        parent = psutil.Process(parent_pid)
        while parent.is_running() and parent.status() != psutil.STATUS_ZOMBIE:
            time.sleep(_PARENT_POLL_SECONDS)
    psutil.Process().kill()
