"""Passes the recorder's warnings, metrics and alarms on to the user."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from tensortap._errors import NonFiniteError, SpikeError, warn
from tensortap._finding import Finding
from tensortap._record.sources import is_interruption

if TYPE_CHECKING:
    from tensortap._capture import Recorder


class Messenger:
    """The recorder only queues its messages, since it cannot run the user's code under its lock."""

    def __init__(self, options: dict[str, Any]) -> None:
        self._options = options
        self._logger_has_failed = False

    def deliver(self, recorder: Recorder, prepare_next_calls: Callable[[], None]) -> None:
        while True:
            # Taking an alarm may end the step, and acting on it may raise.
            finding = recorder.take_alarm() if recorder.has_pending_messages() else None
            prepare_next_calls()
            if recorder.has_pending_messages():
                recorder.warn()
                while call := recorder.take_log_call():
                    self._log(*call)
            if finding is None:
                return
            self._act(finding)

    def _act(self, finding: Finding) -> None:
        is_spike = finding.rule == "spike"
        action = self._options.get("on_spike" if is_spike else "on_nonfinite")
        if callable(action):
            action(finding)
        elif action == "raise":
            raise (SpikeError if is_spike else NonFiniteError)(finding)
        else:
            warn(finding.message)

    def _log(self, metrics: dict[str, float], step: int) -> None:
        try:
            self._options["log"](metrics, step=step)
        except Exception as error:  # A logger's outage must not end the job.
            if is_interruption(error, error.__traceback__):
                raise
            if not self._logger_has_failed:
                self._logger_has_failed = True
                warn(f"log(metrics, step={step}) has raised {error!r}. Training goes on.")
