"""The one thread that uses the engine, and the bounded queue before it."""

import asyncio
import logging
import threading
from collections import deque
from collections.abc import AsyncIterator

from qnn_llama.errors import QnnLlamaError
from qnn_llama.memory import release_freed_memory
from qnn_llama.server.caches import Caches
from qnn_llama.server.errors import ApiError
from qnn_llama.server.tasks import Event, Task


class Job:
    """One request, on its way through the queue."""

    def __init__(self, task: Task) -> None:
        self.task = task
        self.abandoned = False
        self._loop = asyncio.get_running_loop()
        self._events: asyncio.Queue[Event | ApiError | None] = asyncio.Queue()

    def send(self, event: Event | ApiError | None) -> None:
        """None says that the job is done."""
        self._loop.call_soon_threadsafe(self._events.put_nowait, event)

    async def events(self) -> AsyncIterator[Event]:
        while event := await self._events.get():
            if isinstance(event, ApiError):
                raise event
            yield event


class Worker:
    def __init__(self, caches: Caches, queue_size: int) -> None:
        self._caches, self._queue_size = caches, queue_size
        self._jobs: deque[Job] = deque()  # the first is the one that runs
        self._changed = threading.Condition()
        self._closing = False
        self._thread = threading.Thread(target=self._work, name="engine", daemon=True)
        self._thread.start()

    def submit(self, job: Job) -> None:
        with self._changed:
            if sum(not other.abandoned for other in self._jobs) > self._queue_size:
                raise ApiError(429, "The queue is full. Try again shortly.", "rate_limit_exceeded")
            self._jobs.append(job)
            self._changed.notify()

    def abandon(self, job: Job) -> None:
        """Stop working for a client that has gone. A finished job is left alone."""
        with self._changed:
            if job in self._jobs:
                job.abandoned = True
                job.send(ApiError(503, "The request was cancelled."))
                if job is self._jobs[0]:
                    self._caches.cancel()
                else:
                    self._jobs.remove(job)

    def close(self) -> None:
        with self._changed:
            self._closing = True
            for job in list(self._jobs):
                self.abandon(job)
            self._changed.notify()
        self._thread.join()

    def _work(self) -> None:
        while True:
            with self._changed:
                self._changed.wait_for(lambda: self._jobs or self._closing)
                if self._closing:
                    return
                job = self._jobs[0]
            last = self._run(job)
            release_freed_memory()  # decoding one large image takes a gigabyte
            # Leave the queue first, or a client's next request could find it full of its own last one.
            with self._changed:
                self._jobs.popleft()
            job.send(last)

    def _run(self, job: Job) -> ApiError | None:
        try:
            # Starting a reply clears its session's cancel flag, so the job's own is read after that.
            for event in job.task(self._caches):
                if job.abandoned:
                    break
                job.send(event)
            return None
        except Exception as error:
            failure = ApiError.of(error)
            if failure.status == 500:
                logging.getLogger(__name__).error("%s", error, exc_info=not isinstance(error, QnnLlamaError))
            return failure
