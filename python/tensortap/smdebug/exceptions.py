"""smdebug's exceptions. Each keeps its arguments as attributes."""

from tensortap._errors import TensortapError
from tensortap.smdebug.core.modes import ModeKeys


class SMDebugError(TensortapError):
    """The base of them all."""


class SMDebugValueError(SMDebugError, ValueError):
    pass


class SMDebugTypeError(SMDebugError, TypeError):
    pass


class SMDebugRuntimeError(SMDebugError, RuntimeError):
    pass


class SMDebugNotImplementedError(SMDebugError, NotImplementedError):
    pass


class _Explained(SMDebugError):
    """Its `args` are those of its constructor, not the message, so that it can be pickled."""

    def __init__(self, text: str, *arguments: object) -> None:
        super().__init__(*arguments)
        self._text = text

    def __str__(self) -> str:
        return self._text


class InvalidCollectionConfiguration(_Explained):
    def __init__(self, c_name: str) -> None:
        text = f"the collection {c_name!r} selects nothing. Give it include_regex or tensor_names."
        super().__init__(text, c_name)
        self.c_name = c_name


class MissingCollectionFiles(_Explained):
    def __init__(self, message: str = "the folder holds no run.") -> None:
        super().__init__(message, message)


class IndexReaderException(_Explained):
    def __init__(self, message: str) -> None:
        super().__init__(message, message)
        self.message = message


class TensorUnavailable(_Explained):
    def __init__(self, tname: str) -> None:
        super().__init__(f"the run has no tensor {tname!r}. tensor_names() lists them all.", tname)
        self.tname = tname


class InvalidWorker(_Explained):
    def __init__(self, worker: str) -> None:
        super().__init__(f"{worker!r} saved no such value. workers() lists those that did.", worker)
        self.worker = worker


class StepUnavailable(_Explained):
    def __init__(self, step: int, mode: ModeKeys) -> None:
        text = f"nothing was saved at {mode.name} step {step}. steps() lists the saved ones."
        super().__init__(text, step, mode)
        self.step, self.mode = step, mode


class StepNotYetAvailable(_Explained):
    def __init__(self, step: int, mode: ModeKeys) -> None:
        text = f"{mode.name} step {step} has not ended yet. wait_for_steps() waits for it."
        super().__init__(text, step, mode)
        self.step, self.mode = step, mode


class TensorUnavailableForStep(_Explained):
    def __init__(
        self, tname: str, step: int, mode: ModeKeys = ModeKeys.GLOBAL, has_reductions: bool = False
    ) -> None:
        hint = " Its reductions were: use reduction_values()." if has_reductions else ""
        text = f"the value of {tname!r} was not saved at {mode.name} step {step}.{hint}"
        super().__init__(text, tname, step, mode, has_reductions)
        self.tname, self.step, self.mode, self.has_reductions = tname, step, mode, has_reductions


class ShapeUnavailableForStep(_Explained):
    def __init__(self, tname: str, step: int, mode: ModeKeys = ModeKeys.GLOBAL) -> None:
        text = f"the shape of {tname!r} was not saved at {mode.name} step {step}."
        super().__init__(text, tname, step, mode)
        self.tname, self.step, self.mode = tname, step, mode


class NoMoreData(_Explained):
    def __init__(self, step: int, mode: ModeKeys, last_step: int) -> None:
        self.msg = f"the run ended before {mode.name} step {step}. Its last saved is {last_step}."
        super().__init__(self.msg, step, mode, last_step)
        self.step, self.mode, self.last_step = step, mode, last_step


class RuleEvaluationConditionMet(_Explained):
    def __init__(self, rule_name: str, step: int, end_of_rule: bool = False) -> None:
        text = f"the condition of the rule {rule_name} was met at step {step}."
        super().__init__(text, rule_name, step, end_of_rule)
        self.rule_name, self.step, self.end_of_rule = rule_name, step, end_of_rule
