"""The command `sync`."""

from __future__ import annotations

import argparse
import time

from tensortap import _arguments as check
from tensortap._arguments import Url
from tensortap._bucket.client import Bucket
from tensortap._bucket.upload import OtherRunError, Uploader
from tensortap._cli.terminal import Progress, paragraph, print_json
from tensortap._errors import ArgumentError, BucketError, NotFoundError, RunExistsError
from tensortap._text import note

_POLL_SECONDS = 0.5
_RETRY_SECONDS = 2


def sync(options: argparse.Namespace) -> int:
    folder, url = check.path("the run", options.run), check.location("the URL", options.url)
    if not isinstance(url, Url):
        raise ArgumentError(f"{str(url)!r} is no URL. Name a place such as s3://bucket/runs/a.")
    sizes: list[int] = []
    with Progress("uploading") as progress:

        def on_progress(size: int) -> None:
            sizes.append(size)
            if not options.follow:
                progress(sum(sizes), total)

        uploader = Uploader(
            folder, url, Bucket(url), replaces=options.force, on_progress=on_progress
        )
        total = sum(sum(files.values()) for files in uploader.local_files().values())
        if not uploader.local_files():
            if not options.follow:
                raise NotFoundError(
                    f"{str(folder)!r} holds no tensortap run. Give the out_dir that it was"
                    " recorded to."
                )
            note(f"waiting for a run to begin in {folder}. Ctrl-C stops.")
        try:
            _follow(uploader) if options.follow else uploader.upload()
        except OtherRunError as error:
            raise RunExistsError(
                f"{error} Name another URL, or add --force to replace it."
            ) from None
        finally:
            uploader.stop()
    if options.json:
        print_json({"url": url, "uploaded_bytes": sum(sizes), "is_live": uploader.is_live})
    else:
        live = (
            " The run is still being written; --follow keeps up with it."
            if uploader.is_live
            else ""
        )
        if sizes:
            paragraph(f"Uploaded {sum(sizes):,} bytes to {url}.{live}")
        else:
            paragraph(f"{url} is up to date.{live}")
    return 0


def _follow(uploader: Uploader) -> None:
    has_warned = was_live = False
    while not uploader.is_finished:
        try:
            uploader.upload() if uploader.is_due() else time.sleep(_POLL_SECONDS)
            was_live |= uploader.is_live
        except BucketError as error:
            if uploader.is_refusal(error):
                raise
            if not has_warned:
                note(f"warning: {error} The uploads will catch up.")
            has_warned = True
            time.sleep(_RETRY_SECONDS)
    if not was_live:
        note(
            f"the run in {uploader.folder} had already ended. If a job is about to resume it, run"
            " this command again once that job has begun to train."
        )
