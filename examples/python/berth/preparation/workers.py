"""Maps a function over a stream on several processes, with the results and errors of `map`."""

import multiprocessing
import os
import signal
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import BrokenExecutor, Future, ProcessPoolExecutor
from typing import Any, TypeVar

from .report import refuse

Item = TypeVar("Item")
Result = TypeVar("Result")

# The first items stay in this process for so long. That spares a short file the workers' start,
# and sizes the chunks by time, so that those of long documents stay small in memory.
SERIAL_SECONDS = 0.2
CHUNKS_PER_SERIAL_RUN = 4
# This process reads and writes for all workers, and cannot keep more of them busy.
MAX_WORKERS = 8

inherited: Callable[[Any], Any]  # a worker's function, which is too large to send


def worker_count() -> int:
    if not hasattr(os, "sched_getaffinity"):  # only Linux forks safely
        return 1
    return min(len(os.sched_getaffinity(0)), MAX_WORKERS)


def start_worker(function: Callable[[Any], Any]) -> None:
    global inherited
    inherited = function
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the parent answers Ctrl-C

    def end_with_parent() -> None:
        if parent := multiprocessing.parent_process():
            parent.join()
            os._exit(1)

    threading.Thread(target=end_with_parent, daemon=True).start()


def map_chunk(chunk: list[Any]) -> list[Any]:
    return list(map(inherited, chunk))


def parallel_map(function: Callable[[Item], Result], items: Iterator[Item]) -> Iterator[Result]:
    """The workers are forks, so what `function` changes is lost unless it returns it."""
    workers, count, seconds = worker_count(), 0, 0.0
    for item in items:
        begin = time.perf_counter()
        result = function(item)
        count, seconds = count + 1, seconds + time.perf_counter() - begin
        yield result
        if workers > 1 and seconds >= SERIAL_SECONDS:
            break
    else:
        return
    try:
        fork = multiprocessing.get_context("fork")
        pool = ProcessPoolExecutor(workers, fork, start_worker, (function,))
    except (OSError, NotImplementedError):  # some sandboxes have no semaphores
        yield from map(function, items)
        return
    try:
        yield from map_on(
            pool, function, items, max(count // CHUNKS_PER_SERIAL_RUN, 1), 2 * workers
        )
    except BrokenExecutor:
        refuse("a worker process was killed, perhaps for lack of memory")
    finally:
        pool.shutdown(cancel_futures=True)


def map_on(
    pool: ProcessPoolExecutor,
    function: Callable[[Item], Result],
    items: Iterator[Item],
    size: int,
    ahead: int,
) -> Iterator[Result]:
    """Reads at most `ahead` chunks of `size` items beyond the results that were taken."""
    pending: deque[tuple[list[Item], Future[list[Result]]]] = deque()
    ended, unreadable = False, None
    while pending or not ended:
        while len(pending) < ahead and not ended:
            chunk: list[Item] = []
            try:
                while len(chunk) < size:
                    chunk.append(next(items))
            except StopIteration:
                ended = True
            except Exception as error:  # an earlier item may fail, and that error comes first
                ended, unreadable = True, error
            if chunk:
                pending.append((chunk, pool.submit(map_chunk, chunk)))
        if pending:
            chunk, future = pending.popleft()
            # A chunk that failed, if only to be pickled, is done again here, up to its error.
            failed = future.exception() and not isinstance(future.exception(), BrokenExecutor)
            yield from map(function, chunk) if failed else future.result()
    if unreadable:
        raise unreadable
