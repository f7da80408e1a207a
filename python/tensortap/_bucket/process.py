"""The uploader's side of Note [Recording to a bucket], in csrc/tensortap/store/spool.h."""

from __future__ import annotations

import contextlib
import os
import select
import shutil
import signal
import socket
import time
from multiprocessing.connection import Connection
from pathlib import Path

from tensortap._arguments import Url
from tensortap._bucket.client import HEARTBEAT_SECONDS, Bucket
from tensortap._bucket.upload import Uploader
from tensortap._errors import BucketError, RunExistsError, TensortapError

_POLL_SECONDS = 0.2
_RETRY_SECONDS = 2
# After the job has ended, failing uploads are tried for this long. writer.cpp tells the user so.
_PATIENCE_SECONDS = 600
_EVERYTHING = 2**64 - 1


def main(folder: str, url: str, replaces: str, requests: str, writer: str) -> None:
    if os.fork():  # The job waits for the parent, and so has no child that it does not know of.
        os._exit(0)
    # A scheduler sends these to all of a job's processes, and this one has yet to upload its end.
    for number in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP, signal.SIGUSR1, signal.SIGUSR2):
        signal.signal(number, signal.SIG_IGN)
    with Connection(int(requests)) as connection:
        bucket = _answer_requests(connection, Url(url))
    if bucket is None:
        shutil.rmtree(folder, ignore_errors=True)
    else:
        _Session(
            Path(folder), Url(url), bucket, replaces == "1", socket.socket(fileno=int(writer))
        ).run()


def _answer_requests(connection: Connection, url: Url) -> Bucket | None:
    """Return None if the recorder has not opened."""
    bucket = None
    with contextlib.suppress(EOFError, ConnectionError):
        while (request := connection.recv())[0] != "upload":
            try:
                bucket = bucket or Bucket(url)
                if request[0] == "is_beating":
                    connection.send(_is_still_beating(bucket, *request[1:]))
                else:
                    connection.send(getattr(bucket, request[0])(*request[1:]))
            except TensortapError as error:
                connection.send(error)
        connection.send(None)
        return bucket
    return None


def _is_still_beating(bucket: Bucket, url: str, written: float) -> bool:
    """A job that restarts finds the heartbeat of a lost machine, so wait for the next beat."""
    folder, _, name = url.rpartition("/")
    deadline = time.monotonic() + 1.5 * HEARTBEAT_SECONDS
    while bucket.is_beating(url, written) and time.monotonic() < deadline:
        time.sleep(0.5)
        entry = next((entry for entry in bucket.list(folder) if entry.name == name), None)
        if entry is None or entry.size == 0:
            return False
        if entry.modified > written + 0.5:
            # The uploader of a killed job may beat once more before it has uploaded the rest.
            time.sleep(1)
            return bucket.read(url, 0, 1) is not None
    return False


class _Session:
    """Uploads the spool until the writer has ended."""

    def __init__(
        self, folder: Path, url: Url, bucket: Bucket, replaces: bool, writer: socket.socket
    ) -> None:
        self._writer, self._has_writer = writer, True
        self._requested = self._answered = 0
        self._uploader = Uploader(
            folder,
            url,
            bucket,
            replaces=replaces,
            empties_folder=True,
            on_progress=lambda _: self._send("progress", 0),
        )

    def run(self) -> None:
        uploader, deadline = self._uploader, None
        while not uploader.is_finished and (self._has_writer or uploader.local_files()):
            if self._requested == self._answered and not uploader.is_due():
                self._wait_for_requests(_POLL_SECONDS)
                continue
            request = self._requested
            try:
                uploader.upload()
            except BucketError as error:
                if uploader.is_refusal(error):
                    return self._send("refused", 0, str(error))
                self._send("failed", request, str(error))
                if not (self._has_writer and uploader.is_live):
                    deadline = deadline or time.monotonic() + _PATIENCE_SECONDS
                    if time.monotonic() > deadline:
                        return None
                self._wait_for_requests(_RETRY_SECONDS)
            except (RunExistsError, OSError) as error:
                return self._send("refused", 0, str(error))
            else:
                if not uploader.is_finished:
                    self._send("uploaded", request)
                self._answered = request
        shutil.rmtree(uploader.folder, ignore_errors=True)
        return self._send("uploaded", _EVERYTHING)

    def _wait_for_requests(self, seconds: float) -> None:
        watched = select.poll()  # Unlike select(), it takes a descriptor of any number.
        if self._has_writer:
            watched.register(self._writer, select.POLLIN)
        while watched.poll(1000 * seconds):
            try:
                message = self._writer.recv(64)
            except ConnectionError:
                message = b""
            if not message:
                self._has_writer = False
                return
            self._requested, seconds = max(self._requested, int(message)), 0

    def _send(self, kind: str, number: int, cause: str = "") -> None:
        # The writer may be gone, and then nobody needs the message.
        with contextlib.suppress(OSError):
            message = f"{kind} {number} {cause}".encode(errors="replace")
            self._writer.send(message, socket.MSG_DONTWAIT)
