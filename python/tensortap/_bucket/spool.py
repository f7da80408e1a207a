"""The training process's side of Note [Recording to a bucket], in csrc/tensortap/store/spool.h."""

from __future__ import annotations

import shutil
import socket
import subprocess
import sys
import tempfile
from multiprocessing.connection import Connection, Pipe
from pathlib import Path
from typing import Any

from tensortap._arguments import Url
from tensortap._errors import StorageError, TensortapError

_START = (
    "import sys; sys.path[:] = sys.argv[6:];"
    " from tensortap._bucket.process import main; main(*sys.argv[1:6])"
)


class Spool:
    """Makes the spool's folder, and starts the uploader when the recorder first asks the bucket.

    The uploader also makes the recorder's requests. Once obstore has run in a process, it hangs in
    that process's forks, and a DataLoader's workers may be using it.
    """

    def __init__(self, url: Url, replaces: bool) -> None:
        self._url, self._replaces = url, replaces
        self.folder = Path(tempfile.mkdtemp(prefix="tensortap-spool-"))
        self.socket, self._uploaders_socket = socket.socketpair(type=socket.SOCK_SEQPACKET)
        self._requests: Connection | None = None

    def list(self, folder: str) -> Any:
        return self._ask("list", folder)

    def read(self, url: str, start: int, length: int) -> Any:
        return self._ask("read", url, start, length)

    def is_beating(self, url: str, written: float) -> Any:
        return self._ask("is_beating", url, written)

    def __enter__(self) -> Spool:
        return self

    def __exit__(self, error_type: object, *_: object) -> None:
        """The recorder is now open, or has failed to. A rank that writes nothing has not asked."""
        if error_type is None and self._requests is not None:
            self._ask("upload")
        else:
            shutil.rmtree(self.folder, ignore_errors=True)
        for end in (self.socket, self._uploaders_socket, self._requests):
            if end is not None:
                end.close()

    def _ask(self, *request: object) -> Any:
        try:
            if self._requests is None:
                self._requests = self._start_uploader()
            self._requests.send(request)
            answer = self._requests.recv()
        except (OSError, EOFError, subprocess.CalledProcessError) as error:
            raise StorageError(
                f"the process that uploads to {self._url!r} did not start. Record to a local"
                " folder, and upload that with: tensortap sync FOLDER URL --follow"
            ) from error
        if isinstance(answer, TensortapError):
            raise answer
        return answer

    def _start_uploader(self) -> Connection:
        ours, theirs = Pipe()
        with theirs:
            descriptors = theirs.fileno(), self._uploaders_socket.fileno()
            arguments = self.folder, self._url, int(self._replaces), *descriptors, *sys.path
            # In a session of its own it survives Ctrl-C, and it holds none of the job's pipes open.
            subprocess.run(
                [sys.executable, "-c", _START, *map(str, arguments)],
                stdin=subprocess.DEVNULL,
                stdout=subprocess.DEVNULL,
                stderr=subprocess.DEVNULL,
                pass_fds=descriptors,
                start_new_session=True,
                check=True,
            )
        return ours
