"""Goes through a run in parts, for the commands that read all of it."""

from __future__ import annotations

import concurrent.futures
import contextlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from itertools import groupby
from typing import TypeVar

from tensortap._query.rows import Batch
from tensortap._query.table import (
    LAST_STEP,
    TENSORS_AT_ONCE,
    VALUES_AT_ONCE,
    Query,
    batch_of,
    batched,
    saved_often,
)

T = TypeVar("T")


def groups_in_order(query: Query, workers: int = 1) -> Iterator[list[str]]:
    """Cut the names, in their order, into groups that fit into memory with all their steps."""
    flagged = zip(query.names, saved_often(query).tolist(), strict=True)
    for _, members in groupby(flagged, key=lambda entry: entry[1]):
        for names in batched([name for name, _ in members], 8 * TENSORS_AT_ONCE):
            steps = len(query.of(names).table()._steps) if len(names) > 1 else 1
            yield from batched(names, max(VALUES_AT_ONCE // max(steps * workers, 1), 1))


def batches_of(
    query: Query,
    workers: Sequence[str | None],
    columns: Sequence[str],
    first: int = 0,
    last: int = LAST_STEP,
) -> Iterator[Batch]:
    """Yield all rows of these workers, from step `first` to `last`."""
    for names in groups_in_order(query, len(workers)) if first < last else [query.names]:
        queries = (replace(query, names=names, worker=one) for one in workers)
        yield batch_of([one.table(first, last) for one in queries], columns)


@contextlib.contextmanager
def in_background(function: Callable[[T], object], argument: T) -> Iterator[None]:
    """Call the function in another thread during the block."""
    with contextlib.ExitStack() as stack:
        try:
            thread = stack.enter_context(concurrent.futures.ThreadPoolExecutor(1))
            finish: Callable[[], object] = thread.submit(function, argument).result
        except RuntimeError:  # Python is exiting, as in an atexit handler, and starts no threads.
            finish = partial(function, argument)
        yield
        finish()


def read_ahead(
    read: Callable[[T], object], parts: Iterable[T], in_thread: bool = True
) -> Iterator[T]:
    """Yield each part once it is read. Another thread reads the next one meanwhile.

    For small parts the thread costs more than it saves, so `in_thread` can turn it off.
    """
    ready: list[T] = []
    for part in parts:
        if ready and in_thread:
            with in_background(read, part):
                yield ready.pop()
        else:
            yield from ready
            read(part)
        ready = [part]
    yield from ready
