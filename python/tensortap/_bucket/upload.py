"""Copies a run to a bucket while it is written. docs/format.md describes the objects."""

from __future__ import annotations

import contextlib
import os
import re
import threading
import time
import uuid
from collections import defaultdict
from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import IO

from tensortap import _store
from tensortap._arguments import Url
from tensortap._bucket.client import HEARTBEAT_SECONDS, Bucket
from tensortap._errors import BucketError, RunExistsError

_INTERVAL_SECONDS = 10
_PIECE_BYTES = 16 << 20
# A file up to this size ends up as one object.
_WHOLE_FILE_BYTES = 64 << 20
_PIECES_TO_MERGE = 16
_WORKERS_AT_ONCE = 8
# These first bytes of a segment include its header's checksum, so they change when it is sorted.
_HEAD_BYTES = 20
_FILE = re.compile(r"worker_(\d+)\.(\d{6,})\.tensortap(-arrays|-index|-end)?(?:\.(\d+)-(\d+))?")

Sizes = dict[str, int]


@dataclass(frozen=True)
class _Piece:
    begin: int
    end: int
    merges: int = 0


def _by_rank(sizes: Mapping[str, int]) -> dict[int, Sizes]:
    ranks: dict[int, Sizes] = defaultdict(dict)
    for name, size in sizes.items():
        if match := _FILE.fullmatch(name):
            ranks[int(match[1])][name] = size
    return ranks


def _number_of(name: str) -> int:
    return int(name.split(".")[1])


def _segments_in(sizes: Sizes) -> set[int]:
    return {_number_of(name) for name in sizes if name.split(".")[2] == "tensortap"}


class OtherRunError(RunExistsError):
    """The bucket holds a run that has nothing to do with the folder, which could replace it."""


class Uploader:
    """Uploads all workers of a folder.

    With `replaces`, it removes another run that it finds in the bucket. With `empties_folder`, it
    removes each local segment that has ended and is uploaded. `on_progress` gets the size of each
    upload.
    """

    def __init__(
        self,
        folder: Path,
        url: Url,
        bucket: Bucket,
        *,
        replaces: bool,
        empties_folder: bool = False,
        on_progress: Callable[[int], object] = lambda size: None,
    ) -> None:
        self.folder, self.url, self.bucket = folder, url, bucket
        self.replaces, self.empties_folder, self.on_progress = replaces, empties_folder, on_progress
        self._workers: dict[int, _Worker] = {}
        self._next_time = 0.0
        self._has_failed = False
        self._stopped = threading.Event()
        # A thread of its own keeps the heartbeats going during a long upload.
        threading.Thread(target=self._beat, daemon=True).start()

    def stop(self) -> None:
        self._stopped.set()

    def local_files(self) -> dict[int, Sizes]:
        sizes = {}
        for name in os.listdir(self.folder) if self.folder.is_dir() else ():
            with contextlib.suppress(FileNotFoundError):
                sizes[name] = (self.folder / name).stat().st_size
        return _by_rank(sizes)

    def remote_files(self) -> dict[int, Sizes]:
        return _by_rank({entry.name: entry.size for entry in self.bucket.list(self.url)})

    @property
    def is_finished(self) -> bool:
        """Whether all workers have ended, and the bucket has all that they wrote."""
        return bool(self._workers) and all(w.is_finished for w in self._workers.values())

    @property
    def is_live(self) -> bool:
        return any(worker.is_live for worker in self._workers.values())

    def is_refusal(self, error: BucketError) -> bool:
        """Take note of a failed upload, and return whether to give up.

        Only a rejection of the very first write is final. Later, the job is already training, and
        its credentials may just have expired.
        """
        is_first = not (self._has_failed or any(w.has_begun for w in self._workers.values()))
        self._has_failed = True
        return is_first and error.is_rejection

    def is_due(self) -> bool:
        return time.monotonic() >= self._next_time or any(
            rank not in self._workers or self._workers[rank].is_urgent(files)
            for rank, files in self.local_files().items()
        )

    def upload(self) -> None:
        """Upload all that the folder holds. After an error, the next call goes on from there."""
        started = time.monotonic()
        self._next_time = 0
        for rank in self.local_files().keys() - self._workers.keys():
            self._workers[rank] = _Worker(self, rank)
        # Ask for the locks first. If one is free, the files that are listed next are complete.
        for worker in self._workers.values():
            worker.look_at_lock()
        local = self.local_files()
        new = [w for rank, w in self._workers.items() if not w.has_checked_bucket(local[rank])]
        remote = self.remote_files() if new else {}
        with ThreadPoolExecutor(_WORKERS_AT_ONCE) as threads:
            list(threads.map(lambda w: w.check_bucket(local, remote), new))
            list(threads.map(lambda w: w.upload(local[w.rank]), self._workers.values()))
        self._next_time = started + _INTERVAL_SECONDS

    def _beat(self) -> None:
        while not self._stopped.wait(1):
            for worker in list(self._workers.values()):
                with contextlib.suppress(BucketError, RunExistsError):  # `upload` reports these.
                    worker.beat()


class _Worker:
    """Knows which of one worker's bytes the bucket has."""

    def __init__(self, uploader: Uploader, rank: int) -> None:
        self.rank, self._uploader = rank, uploader
        self._folder, self._url, self._bucket = uploader.folder, uploader.url, uploader.bucket
        self._lock = f"worker_{rank}.tensortap-lock"
        self._lock_state = False, -1
        self.is_finished = self.has_begun = False
        self._first_segment: tuple[int, int] | None = None  # Its number and its id.
        self._remote: Sizes = {}
        self._pieces: dict[str, list[_Piece]] = defaultdict(list)
        self._heads: dict[str, bytes] = {}
        self._token = uuid.uuid4().hex.encode()
        self._beating = threading.Lock()
        self._last_beat: float | None = None

    def _read_lock(self) -> tuple[bool, int]:
        path = self._folder / self._lock
        return _store.is_locked(path), path.stat().st_mtime_ns if path.exists() else 0

    def look_at_lock(self) -> None:
        self._lock_state = self._read_lock()

    @property
    def is_live(self) -> bool:
        return self._lock_state[0]

    def is_urgent(self, local: Sizes) -> bool:
        """The writer touches its lock after a finding, and releases it when it ends."""
        waiting = sum(max(size - self._uploaded(name), 0) for name, size in local.items())
        has_ended_segment = any(n.endswith("-end") and n not in self._remote for n in local)
        return self._read_lock() != self._lock_state or waiting >= _PIECE_BYTES or has_ended_segment

    def _uploaded(self, name: str) -> int:
        pieces = self._pieces.get(name)
        return self._remote.get(name, pieces[-1].end if pieces else 0)

    def _local_header(self, number: int) -> _store.SegmentHeader | None:
        return _store.segment_header(self._folder, self.rank, number, None)

    def _local_id(self, number: int) -> int:
        header = self._local_header(number)
        return header.id if header else 0

    def _remote_id(self, number: int) -> int:
        header = _store.segment_header(self._url, self.rank, number, self._bucket)
        return header.id if header else 0

    def has_checked_bucket(self, local: Sizes) -> bool:
        """This becomes False again if a job overwrites the local run."""
        if self._first_segment is None:
            return False
        number, known = self._first_segment
        return number not in _segments_in(local) or self._local_id(number) == known

    def _is_same_run(self, ours: set[int], theirs: set[int], first: _store.SegmentHeader) -> bool:
        """Return False if the bucket holds a run that is to be replaced, and raise if it is not."""
        shared = sorted(ours & theirs)
        if shared and self._local_id(shared[-1]) == self._remote_id(shared[-1]):
            return True
        # A spool lacks the segments that it has uploaded, and those of earlier attempts.
        earlier = sorted((number for number in theirs if number < min(ours)), reverse=True)
        is_related = any(self._remote_id(number) == first.previous_id for number in earlier) or (
            len(shared) > 1 and self._local_id(shared[0]) == self._remote_id(shared[0])
        )
        if not theirs or (is_related and not shared):
            return True
        if 0 in ours and self._uploader.replaces:
            return False
        if is_related:
            raise RunExistsError(
                f"another job has continued worker_{self.rank} in {self._url!r}, so the steps in"
                " this folder no longer belong to that run. Upload them to another URL."
            )
        problem = f"{self._url!r} holds another run of worker_{self.rank}."
        if 0 in ours:
            raise OtherRunError(problem)
        raise RunExistsError(
            f"{problem} This folder has only the end of a run. Name that run's URL."
        )

    def check_bucket(self, all_local: dict[int, Sizes], all_remote: dict[int, Sizes]) -> None:
        """Make sure that the bucket holds no other run of this worker, and note what it has."""
        remote = all_remote.get(self.rank, {})
        ours, theirs = _segments_in(all_local.get(self.rank, {})), _segments_in(remote)
        self._first_segment = None
        if not ours or (first := self._local_header(min(ours))) is None:
            return  # The writer has only just created the file.
        is_same = self._is_same_run(ours, theirs, first)
        if not is_same and self.rank == 0:  # Remove the old run's ranks that the new one lacks.
            for rank, files in all_remote.items():
                if rank >= first.writers and rank not in all_local:
                    self._bucket.remove([self._url / name for name in files])
        # A job that was lost may have uploaded arrays without their segment.
        kept = theirs if is_same else set()
        obsolete = [name for name in remote if _number_of(name) not in kept]
        self._bucket.remove([self._url / name for name in obsolete])
        self._remote = {name: size for name, size in remote.items() if name not in obsolete}
        self._pieces.clear()
        self._heads.clear()
        for match in sorted(
            filter(None, map(_FILE.fullmatch, self._remote)), key=lambda m: int(m[4] or 0)
        ):
            if match[3] == "-arrays" and match[4]:
                pieces = self._pieces[match[0].rpartition(".")[0]]
                if int(match[4]) <= (pieces[-1].end if pieces else 0) < int(match[5]):
                    pieces.append(_Piece(int(match[4]), int(match[5])))
        self._first_segment, self.is_finished = (min(ours), first.id), False

    def beat(self, begins: bool = False) -> None:
        """Renew the heartbeat if that is due. Raises if another job has taken this worker over."""
        with self._beating:
            if self._last_beat is not None:
                if time.monotonic() - self._last_beat < HEARTBEAT_SECONDS - 1:
                    return
                if self._bucket.read(self._url / self._lock, 0, len(self._token)) != self._token:
                    raise RunExistsError(
                        f"worker_{self.rank} in {self._url!r} was removed, or another job has"
                        " taken it over."
                    )
            elif not begins:
                return
            self._bucket.write(self._url / self._lock, self._token)
            self._last_beat, self.has_begun = time.monotonic(), True

    def _end_heartbeat(self) -> None:
        with self._beating:
            # A job that resumes may have begun its own heartbeat, which must stay.
            lock = self._url / self._lock
            if self._last_beat and self._bucket.read(lock, 0, len(self._token)) == self._token:
                self._bucket.write(lock, b"")
            self._last_beat = None

    def upload(self, local: Sizes) -> None:
        is_live = self.is_live
        if self._first_segment is None:
            self.is_finished = not is_live
            return
        if self.is_finished and not is_live and all(self._uploaded(n) >= local[n] for n in local):
            return
        self.is_finished = False
        self.beat(begins=is_live)
        numbers = sorted({_number_of(name) for name in local})
        for number in numbers:
            names = sorted(name for name in local if _number_of(name) == number)
            segment = f"worker_{self.rank}.{number:06}.tensortap"
            has_ended = not is_live or number != numbers[-1] or f"{segment}-end" in local
            if segment in local:
                self._upload_segment(segment, has_ended)
            for name in names:
                if name not in (segment, f"{segment}-arrays", *self._remote):
                    self._write(name, (self._folder / name).read_bytes())
            for name in names if has_ended and self._uploader.empties_folder else ():
                (self._folder / name).unlink()
        if not is_live:
            self._end_heartbeat()
            self.is_finished = True

    def _upload_segment(self, name: str, has_ended: bool) -> None:
        if f"{name}-end" in self._remote:  # The folder may be an older copy of the run.
            return
        with (self._folder / name).open("rb") as file:
            # The segment's size is taken first, so that the bucket gets all its values' arrays.
            size = os.fstat(file.fileno()).st_size
            with (
                contextlib.suppress(FileNotFoundError),
                (self._folder / f"{name}-arrays").open("rb") as arrays,
            ):
                length = os.fstat(arrays.fileno()).st_size
                self._upload(
                    f"{name}-arrays", arrays, length, has_ended and length <= _WHOLE_FILE_BYTES
                )
            head = file.read(_HEAD_BYTES)
            self._upload(name, file, size, has_ended or self._heads.setdefault(name, head) != head)

    def _upload(self, name: str, file: IO[bytes], size: int, as_whole: bool) -> None:
        # Only sorting makes a file shorter. Any other short file is an older copy.
        if size < self._size_in_bucket(name) and not self._is_sorted_segment(name):
            return
        pieces = self._pieces[name]
        if as_whole or name in self._remote:
            if self._remote.get(name) != size:
                self._bucket.write(self._url / name, file)
                self._remote[name] = size
                self._uploader.on_progress(size)
                pieces.clear()
                self._remove_other_pieces(name)
            return
        while (begin := pieces[-1].end if pieces else 0) < size:
            piece, kept = _Piece(begin, min(size, begin + _PIECE_BYTES)), len(pieces)
            # Upload many small pieces again as one, so that a reader needs few requests.
            while (
                len(last := pieces[max(kept - _PIECES_TO_MERGE + 1, 0) : kept])
                == _PIECES_TO_MERGE - 1
            ):
                if piece.end - last[0].begin > _PIECE_BYTES or last[0].merges != piece.merges:
                    break
                piece, kept = _Piece(last[0].begin, piece.end, piece.merges + 1), kept - len(last)
            data = os.pread(file.fileno(), piece.end - piece.begin, piece.begin)
            self._write(f"{name}.{piece.begin}-{piece.end}", data)
            pieces[kept:] = [piece]
            self._remove_other_pieces(name)

    def _size_in_bucket(self, name: str) -> int:
        ends = [int(n.rpartition("-")[2]) for n in self._remote if n.startswith(f"{name}.")]
        return self._remote.get(name, max(ends, default=0))

    def _is_sorted_segment(self, name: str) -> bool:
        header = None if name.endswith("-arrays") else self._local_header(_number_of(name))
        return header is not None and header.is_sorted

    def _write(self, name: str, data: bytes) -> None:
        self._bucket.write(self._url / name, data)
        self._remote[name] = len(data)
        self._uploader.on_progress(len(data))

    def _remove_other_pieces(self, name: str) -> None:
        """Remove the pieces whose bytes another object has too. Readers ignore any that stay."""
        current = {f"{name}.{piece.begin}-{piece.end}" for piece in self._pieces[name]}
        obsolete = [
            other
            for other in self._remote
            if other.startswith(f"{name}.")
            and other not in current
            and (name in self._remote or int(other.rpartition("-")[2]) <= self._uploaded(name))
        ]
        for other in obsolete:
            del self._remote[other]
        with contextlib.suppress(BucketError):
            self._bucket.remove([self._url / other for other in obsolete])
