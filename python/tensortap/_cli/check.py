"""The command `check`."""

from __future__ import annotations

import argparse
import contextlib
import dataclasses
import subprocess
import sys
import time
from collections.abc import Hashable
from itertools import groupby
from typing import Any

from tensortap import _store
from tensortap._arguments import Url
from tensortap._cli.terminal import Progress, as_json, paragraph, print_json
from tensortap._errors import ArgumentError, BucketError, NotFoundError
from tensortap._finding import Finding
from tensortap._query.trial import Trial
from tensortap._text import abridged, counted, note
from tensortap.rules import SimilarAcrossRuns
from tensortap.rules._base import Rule
from tensortap.rules._check import Checker, Outcome, default_rules, group, identity, rule_class

_POLL_SECONDS = 1.0
_LONGEST_PAUSE_SECONDS = 5.0


def check(options: argparse.Namespace) -> int:
    rules = _rules(options)
    if options.exec is not None and not options.exec.strip():
        raise ArgumentError("--exec needs a command, as in --exec 'cat >> findings.jsonl'.")
    trial = Trial(options.run)
    if options.follow:
        return _follow(trial, rules, options)
    with Progress("checking") as progress:
        outcome = Checker(trial, rules).run(progress)
    groups = group(outcome.findings)
    if options.json:
        skipped = {name: str(error) for name, error in outcome.skipped.items()}
        numbered = [{**vars(f), "group": i} for i, members in enumerate(groups) for f in members]
        print_json(
            {
                "findings": numbered,
                "ran": outcome.ran,
                "skipped": skipped,
                "without_subject": outcome.without_subject,
            }
        )
    else:
        _print_groups(groups, options.all)
    _execute(options.exec, outcome.findings)
    return _conclude(trial, outcome, options)


def _rules(options: argparse.Namespace) -> list[Rule]:
    wanted, unwanted = ([rule_class(n) for n in names] for names in (options.rule, options.skip))
    rules = default_rules()
    if options.other is not None:
        rules.append(SimilarAcrossRuns(Trial(options.other)))
    elif SimilarAcrossRuns in wanted:
        raise ArgumentError("similar_across_runs needs the other run. Add --other RUN.")
    chosen = {
        r.name: r for r in rules if type(r) in (wanted or [type(r)]) and type(r) not in unwanted
    }
    for setting in options.set:
        target, equals, text = setting.partition("=")
        name, dot, argument = target.partition(".")
        if not (equals and dot):
            raise ArgumentError(f"--set must look like dead_relu.threshold=0.5, not {setting!r}.")
        if rule_class(name).name not in chosen:
            raise ArgumentError(f"--set names {name}, which the other options leave out.")
        chosen[name] = _with_argument(chosen[name], argument, text)
    if not chosen:
        raise ArgumentError("--skip leaves no rule to run.")
    return list(chosen.values())


def _with_argument(rule: Any, argument: str, text: str) -> Any:
    defaults = {f.name: f.default for f in dataclasses.fields(rule) if f.name != "other"}
    if argument not in defaults:
        raise ArgumentError(
            f"{rule.name} has no argument {argument!r}."
            f"{_store.suggestion(argument, list(defaults))} It has {', '.join(defaults)}."
        )
    # A value that does not convert stays text, and the rule then raises an error that names it.
    value: object = text
    if isinstance(defaults[argument], bool):
        value = {"true": True, "false": False}.get(text.lower(), text)
    elif defaults[argument] is not None:
        with contextlib.suppress(ValueError):
            value = float(text)
    return dataclasses.replace(rule, **{argument: value})


def _follow(trial: Trial, rules: list[Rule], options: argparse.Namespace) -> int:
    printed: dict[Hashable, Finding] = {}
    checker, has_warned = Checker(trial, rules), False
    # Each look at a bucket is a request, and its run grows only every few seconds.
    interval = _POLL_SECONDS * (5 if isinstance(trial.path, Url) else 1)
    if trial._run.state() == "live":
        note(f"following {trial.path} until it ends. Ctrl-C stops.")
    while True:
        # Read the state first, so that the last pass sees everything that the run wrote.
        start = time.monotonic()
        try:
            is_live = trial._run.state() == "live"
            with Progress("checking") as progress:
                outcome = checker.run(progress)
        except BucketError as error:
            if error.is_rejection:
                raise
            if not has_warned:
                note(f"warning: {error} This command keeps trying. Ctrl-C stops.")
            # The rules have seen only a part of the new steps, so they start again.
            checker, has_warned = Checker(trial, rules), True
            time.sleep(interval)
            continue
        fresh = [f for f in outcome.findings if identity(f) not in printed]
        printed.update((identity(f), f) for f in fresh)
        if options.json:
            for finding in fresh:
                print_json(finding)
        else:
            _print_groups(group(fresh), options.all)
        _execute(options.exec, fresh)
        if not is_live:
            return _conclude(
                trial, dataclasses.replace(outcome, findings=[*printed.values()]), options
            )
        # After a slow pass, pause for longer, to leave the CPU to the training job.
        time.sleep(min(max(interval, 4 * (time.monotonic() - start)), _LONGEST_PAUSE_SECONDS))


def _execute(command: str | None, findings: list[Finding]) -> None:
    """A finding holds the user's own text, so it goes only to stdin and never into the command."""
    sys.stdout.flush()
    for finding in findings if command else ():
        # The command's output goes to stderr, so that stdout stays valid JSON.
        status = subprocess.run(
            str(command), shell=True, input=f"{as_json(finding)}\n".encode(), stdout=2, check=False
        ).returncode
        if status != 0:
            note(f"warning: the command of --exec exited with {status} for {finding.rule}.")


def _print_groups(groups: list[list[Finding]], in_full: bool) -> None:
    for cause, *rest in groups:
        worker = "" if cause.worker in (None, "worker_0") else f" on {cause.worker}"
        paragraph(f"{cause.rule}{worker}")
        paragraph(cause.message, "  ")
        for rule, members in groupby(rest, lambda finding: finding.rule):
            findings = list(members)
            lead = "Likewise" if rule == cause.rule else f"Likely related, {rule}"
            if in_full:
                for finding in findings:
                    paragraph(f"{lead}: {finding.message}", "  ")
            else:
                paragraph(f"{lead}: {abridged([f.tensor or f.message for f in findings])}", "  ")
        print()


def _describe_extent(trial: Trial) -> str:
    """Say how much the rules had to look at, since little data also gives no findings."""
    mode, names = trial._training_mode(), trial.tensor_names()
    layer = next((one for one in map(trial.tensor, names) if one.layer and not one._is_loss), None)
    steps = counted(trial._run.step_count(mode.value), f"{mode.name.lower()} step")
    layers = (
        f"The layers were saved at {len(layer.steps(mode)):,} of them."
        if layer
        else "No layer was saved."
    )
    return f"The run has {counted(len(names), 'tensor')} and {steps}. {layers}"


def _conclude(trial: Trial, outcome: Outcome, options: argparse.Namespace) -> int:
    findings, groups = len(outcome.findings), len(group(outcome.findings))
    is_empty = not trial._saved_modes()
    if not options.json and (findings or (outcome.ran and not is_empty)):
        grouped = f" in {counted(groups, 'group')}" if findings > groups else ""
        found = counted(findings, "finding") + grouped if findings else "No findings"
        more = " --all prints each." if findings > groups and not options.all else ""
        live = " It is still running." if trial._run.state() == "live" else ""
        rules = counted(len(outcome.ran) - len(outcome.without_subject), "rule")
        paragraph(f"{trial.path}: {found} from {rules}.{more}{live}")
        if not findings:
            paragraph(_describe_extent(trial))
        for error in outcome.skipped.values() if not options.rule else ():
            paragraph(f"Not checked: {error}")
        if outcome.without_subject and not findings:
            paragraph("These rules had nothing to check:")
            for rule, reason in outcome.without_subject.items():
                paragraph(f"{rule}: {reason}", "  ")
    # Do not exit with 0 if the run, or a rule that the user asked for, could not be checked.
    if is_empty and not findings:
        raise NotFoundError("the run has saved no step, so there is nothing to check.")
    if options.rule and outcome.skipped:
        sys.stdout.flush()
        for error in outcome.skipped.values():
            note(f"error: {error}")
        return 1 if findings else 2
    return 1 if findings else 0
