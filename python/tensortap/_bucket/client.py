"""Makes the requests to a bucket, and turns their failures into messages without credentials."""

from __future__ import annotations

import os
import re
import time
from collections.abc import Callable, Sequence
from datetime import timedelta
from functools import partial
from typing import IO, Any, NamedTuple, TypeVar

from tensortap._arguments import Url
from tensortap._errors import BucketError, DependencyError, TensortapError

T = TypeVar("T")

HEARTBEAT_SECONDS = 10
# A reader takes a worker for dead after this long. It allows for clocks that differ a little.
_SILENCE_SECONDS = 60
_VARIABLES = {
    "s3": "AWS_ACCESS_KEY_ID, AWS_SECRET_ACCESS_KEY, AWS_PROFILE, AWS_REGION and AWS_ENDPOINT_URL",
    "gs": "GOOGLE_APPLICATION_CREDENTIALS",
    "az": "AZURE_STORAGE_ACCOUNT_NAME, and AZURE_STORAGE_ACCOUNT_KEY or AZURE_STORAGE_SAS_TOKEN",
}
# obstore panics if one of these is no URL.
_ENDPOINTS = {
    "s3": ("AWS_ENDPOINT", "AWS_ENDPOINT_URL", "AWS_ENDPOINT_URL_S3"),
    "gs": ("GOOGLE_BASE_URL",),
    "az": ("AZURE_ENDPOINT", "AZURE_STORAGE_ENDPOINT"),
}
_RETRY_SECONDS = 20
_SETTINGS: dict[str, Any] = {
    "client_options": {"allow_http": True, "timeout": timedelta(seconds=60)},
    "retry_config": {
        "max_retries": 10,
        "retry_timeout": timedelta(seconds=_RETRY_SECONDS),
        "backoff": {
            "init_backoff": timedelta(seconds=0.05),
            "max_backoff": timedelta(seconds=1),
            "base": 2,
        },
    },
}
_TRIES_OF_A_CUT_ANSWER = 5

# obstore's threads do not survive a fork, and it then hangs. This process has started them.
_owner: int | None = None


class Entry(NamedTuple):
    name: str
    size: int
    modified: float
    is_folder: bool


class Bucket:
    """The bucket of a URL. Its methods take URLs in that bucket, and raise BucketError."""

    def __init__(self, url: Url) -> None:
        self._scheme, _, rest = url.partition("://")
        self._root = f"{self._scheme}://{rest.partition('/')[0]}"
        try:
            from obstore.store import from_url
        except ImportError as error:
            raise DependencyError(
                f"{self._scheme}:// needs obstore. Run: pip install 'tensortap[cloud]'"
            ) from error
        for name in _ENDPOINTS[self._scheme]:
            if not re.fullmatch(r"https?://\S+", os.environ.get(name, "https://unset")):
                raise BucketError(
                    f"{name} must look like https://host or http://host:port. Correct or unset it."
                )
        self._store: Any = self._request(
            "open", url, lambda _: from_url(self._root, **_SETTINGS, **self._credentials())
        )

    def list(self, folder: str) -> Sequence[Entry]:
        found = self._request("list", folder, self._store.list_with_delimiter)
        entries = [Entry(path, 0, 0, True) for path in found["common_prefixes"]]
        entries += [
            Entry(one["path"], one["size"], one["last_modified"].timestamp(), False)
            for one in found["objects"]
        ]
        # Some tools make an empty object for each folder, which is listed within that folder.
        own = self._key(folder)
        return [e._replace(name=e.name.rpartition("/")[2]) for e in entries if e.name != own]

    def read(self, url: str, start: int, length: int) -> bytes | None:
        """Return None if the object is gone, or ends before `start`."""
        try:
            get = partial(self._store.get_range, start=start, length=length)
            return bytes(self._request("read", url, get))
        except BucketError as error:
            if error.status in (404, 412, 416):
                return None
            raise

    def write(self, url: str, data: bytes | IO[bytes]) -> None:
        def put(key: str) -> None:
            if not isinstance(data, bytes):
                data.seek(0)
            self._store.put(key, data, chunk_size=16 << 20, max_concurrency=4)

        self._request("upload to", url, put)

    def remove(self, urls: Sequence[str]) -> None:
        if urls:
            self._request("remove", urls[0], lambda _: self._store.delete([*map(self._key, urls)]))

    def is_beating(self, url: str, written: float) -> bool:
        """Return whether the heartbeat that was last written at this time is a live one."""
        return time.time() - written < _SILENCE_SECONDS

    def _key(self, url: str) -> str:
        return url[len(self._root) + 1 :]

    def _credentials(self) -> dict[str, Any]:
        """obstore reads the environment and asks the machine's role, but knows no AWS profiles."""
        file = os.environ.get("AWS_SHARED_CREDENTIALS_FILE", "~/.aws/credentials")
        has_profile = os.environ.get("AWS_PROFILE") or os.path.exists(os.path.expanduser(file))
        has_other = os.environ.get("AWS_ACCESS_KEY_ID") or os.environ.get("AWS_SKIP_SIGNATURE")
        if self._scheme != "s3" or has_other or not has_profile:
            return {}
        try:
            from obstore.auth.boto3 import Boto3CredentialProvider
        except ImportError as error:
            raise DependencyError(
                "an AWS profile needs boto3. Run: pip install 'tensortap[cloud]'"
            ) from error
        return {"credential_provider": Boto3CredentialProvider()}

    def _request(self, action: str, url: str, send: Callable[[str], T]) -> T:
        global _owner
        if (_owner := _owner or os.getpid()) != os.getpid():
            raise BucketError(
                f"cannot {action} {url!r} in a process that was forked after its parent had read a"
                " bucket. Start the process with multiprocessing's 'spawn' or 'forkserver'."
            )
        deadline = time.monotonic() + _RETRY_SECONDS
        for _ in range(_TRIES_OF_A_CUT_ANSWER):
            try:
                return send(self._key(url))
            except TensortapError:
                raise
            except BaseException as error:
                # A panic of Rust's is no Exception, and its class cannot be imported.
                if not isinstance(error, Exception) and type(error).__name__ != "PanicException":
                    raise
                text = str(error).partition("Debug source")[0]
            # obstore repeats a request that fails, but not one whose answer breaks off.
            if "HTTP error" not in text or "max_retries" in text or time.monotonic() > deadline:
                break
        # This is raised out here, since the original error may quote a key or a signature.
        raise self._explain(f"cannot {action} {url!r}", text)

    def _explain(self, failure: str, text: str) -> BucketError:
        status = re.search(r"status code: (\d+)([A-Za-z ]*)", text)
        advice = f"Check the bucket's name, and {_VARIABLES[self._scheme]}."
        if re.search(r"169\.254\.169\.254|metadata\.google", text):
            cause = "no credentials were found"
        elif status:
            code = re.search(r"<Code>([A-Za-z]+)</Code>", text)
            cause = f"the server answered {status[1]}{status[2]}" + (
                f" ({code[1]})" if code else ""
            )
            advice = "Try again later." if int(status[1]) >= 429 else advice
        elif "HTTP error" in text:
            cause, advice = "the server cannot be reached", "Check the network and the endpoint."
        else:
            cause = _without_secrets(text)
        error = BucketError(f"{failure}: {cause}. {advice}")
        error.status = int(status[1]) if status else None
        return error


def _without_secrets(text: str) -> str:
    for name, value in os.environ.items():
        if re.match(r"(AWS|AZURE|GOOGLE)_.*(KEY|SECRET|TOKEN)", name) and len(value) > 3:
            text = text.replace(value, "...")
    line = text.strip().partition("\n")[0]
    return re.sub(r'\w+://\S+|".*"|`.*`', "...", line).rstrip(".")
