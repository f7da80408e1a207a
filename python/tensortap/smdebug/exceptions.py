"""smdebug's exceptions. Each keeps its arguments as attributes."""

from tensortap._errors import TensortapError
from tensortap.smdebug.core.modes import ModeKeys


class SMDebugError(TensortapError):
    """The base of all of smdebug's exceptions.

    Example:
        >>> try:
        ...     smd.create_trial("runs/a").tensor("absent")
        ... except SMDebugError as error:
        ...     print(error.tname)
        absent
    """


class SMDebugValueError(SMDebugError, ValueError):
    """An argument or a setting has a wrong value."""


class SMDebugTypeError(SMDebugError, TypeError):
    """An argument or a setting has a wrong type."""


class SMDebugRuntimeError(SMDebugError, RuntimeError):
    """Recording or reading failed."""


class SMDebugNotImplementedError(SMDebugError, NotImplementedError):
    """tensortap does not have this feature of smdebug."""


class _ErrorWithFields(SMDebugError):
    """Keeps its constructor's arguments, not its message, in `args`, so that it can be pickled."""

    def __init__(self, text: str, *arguments: object) -> None:
        super().__init__(*arguments)
        self._text = text

    def __str__(self) -> str:
        return self._text


class InvalidCollectionConfiguration(_ErrorWithFields):
    """The collection `c_name` has neither a pattern nor a tensor name."""

    def __init__(self, c_name: str) -> None:
        text = f"the collection {c_name!r} selects nothing. Give it include_regex or tensor_names."
        super().__init__(text, c_name)
        self.c_name = c_name


class MissingCollectionFiles(_ErrorWithFields):
    """The folder holds no run."""

    def __init__(self, message: str = "the folder holds no run.") -> None:
        super().__init__(message, message)


class IndexReaderException(_ErrorWithFields):
    """The run's files are damaged, or cannot be read."""

    def __init__(self, message: str) -> None:
        super().__init__(message, message)
        self.message = message


class TensorUnavailable(_ErrorWithFields):
    """The run has no tensor named `tname`."""

    def __init__(self, tname: str) -> None:
        super().__init__(f"the run has no tensor {tname!r}. tensor_names() lists them all.", tname)
        self.tname = tname


class InvalidWorker(_ErrorWithFields):
    """`worker` did not save the requested value."""

    def __init__(self, worker: str) -> None:
        super().__init__(f"{worker!r} saved no such value. workers() lists those that did.", worker)
        self.worker = worker


class StepUnavailable(_ErrorWithFields):
    """Nothing was saved at `step` of `mode`."""

    def __init__(self, step: int, mode: ModeKeys) -> None:
        text = f"nothing was saved at {mode.name} step {step}. steps() lists the saved ones."
        super().__init__(text, step, mode)
        self.step, self.mode = step, mode


class StepNotYetAvailable(_ErrorWithFields):
    """`step` of `mode` has not ended yet."""

    def __init__(self, step: int, mode: ModeKeys) -> None:
        text = f"{mode.name} step {step} has not ended yet. wait_for_steps() waits for it."
        super().__init__(text, step, mode)
        self.step, self.mode = step, mode


class TensorUnavailableForStep(_ErrorWithFields):
    """The value of `tname` was not saved at `step`. `has_reductions` tells if reductions were."""

    def __init__(
        self, tname: str, step: int, mode: ModeKeys = ModeKeys.GLOBAL, has_reductions: bool = False
    ) -> None:
        hint = " Its reductions were: use reduction_values()." if has_reductions else ""
        text = f"the value of {tname!r} was not saved at {mode.name} step {step}.{hint}"
        super().__init__(text, tname, step, mode, has_reductions)
        self.tname, self.step, self.mode, self.has_reductions = tname, step, mode, has_reductions


class ShapeUnavailableForStep(_ErrorWithFields):
    """The shape of `tname` was not saved at `step` of `mode`."""

    def __init__(self, tname: str, step: int, mode: ModeKeys = ModeKeys.GLOBAL) -> None:
        text = f"the shape of {tname!r} was not saved at {mode.name} step {step}."
        super().__init__(text, tname, step, mode)
        self.tname, self.step, self.mode = tname, step, mode


class NoMoreData(_ErrorWithFields):
    """The run ended before `step` of `mode`. Its last saved step is `last_step`."""

    def __init__(self, step: int, mode: ModeKeys, last_step: int) -> None:
        self.msg = f"the run ended before {mode.name} step {step}. Its last saved is {last_step}."
        super().__init__(self.msg, step, mode, last_step)
        self.step, self.mode, self.last_step = step, mode, last_step


class RuleEvaluationConditionMet(_ErrorWithFields):
    """The rule `rule_name` found its condition at `step`. `end_of_rule` stops `invoke_rule`."""

    def __init__(self, rule_name: str, step: int, end_of_rule: bool = False) -> None:
        text = f"the condition of the rule {rule_name} was met at step {step}."
        super().__init__(text, rule_name, step, end_of_rule)
        self.rule_name, self.step, self.end_of_rule = rule_name, step, end_of_rule
