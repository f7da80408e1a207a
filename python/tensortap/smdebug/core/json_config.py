"""Reads a hook's settings from smdebug's JSON file."""

from __future__ import annotations

import json
import os
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

from tensortap import _arguments as check
from tensortap import _config, _store
from tensortap._errors import warn
from tensortap.smdebug._checks import flat_texts, run_location, translated, whole_number
from tensortap.smdebug.core._json_form import as_dict, comma_list
from tensortap.smdebug.core.collection import Collection
from tensortap.smdebug.core.modes import ModeKeys
from tensortap.smdebug.core.reduction_config import ReductionConfig
from tensortap.smdebug.core.save_config import SaveConfig, SaveConfigMode
from tensortap.smdebug.exceptions import SMDebugValueError

__all__ = ["CONFIG_FILE_PATH_ENV_STR"]

CONFIG_FILE_PATH_ENV_STR = "SMDEBUG_CONFIG_FILE_PATH"
_DEFAULT_FILE = "/opt/ml/input/config/debughookconfig.json"
_DEFAULT_TENSORBOARD_FILE = "/opt/ml/input/config/tensorboardoutputconfig.json"
_DEFAULT_OUT_DIR = "/opt/ml/output/tensors"

Parser = Callable[[str, Any], Any]


def _flag(key: str, value: object) -> bool:
    word = str(value).strip().lower()
    if word not in ("true", "false", "1", "0"):
        raise SMDebugValueError(f"{key} must be true or false, not {value!r}.")
    return word in ("true", "1")


def _interval(key: str, value: object) -> int:
    if (number := whole_number(key, value)) < 1:
        raise SMDebugValueError(f"{key} must be 1 or more, not {number}.")
    return number


def _regexes(key: str, value: object) -> list[str]:
    patterns = flat_texts(key, comma_list(value))
    with translated(f"{key}: "):
        _config.Collection(key, patterns)
    return patterns


def _workers(key: str, value: object) -> str:
    if (word := check.text(key, value).strip().lower()) not in ("one", "all"):
        warn(f"{key} is {value!r}, which is taken as 'one'. Write 'one' or 'all'.")
    return word


_SCHEDULE: dict[str, Parser] = {
    "save_interval": _interval,
    "start_step": whole_number,
    "end_step": whole_number,
    "save_steps": lambda key, value: [whole_number(key, step) for step in comma_list(value)],
}
_PREFIXES = ["", *(f"{mode.name.lower()}." for mode in ModeKeys)]
_SHARED_KEYS: dict[str, Parser] = {
    **{prefix + key: parse for prefix in _PREFIXES for key, parse in _SCHEDULE.items()},
    "include_regex": _regexes,
    "reductions": lambda _, value: value,
    "save_raw_tensor": _flag,
    "save_shape": _flag,
}
_HOOK_KEYS: dict[str, Parser] = _SHARED_KEYS | {
    "save_all": _flag,
    "export_tensorboard": _flag,
    "tensorboard_dir": run_location,
    "include_workers": _workers,
}
_COLLECTION_KEYS: dict[str, Parser] = _SHARED_KEYS | {"save_histogram": _flag}


def _warn_of_unknown(place: str, given: Iterable[str], known: Iterable[str], every: bool) -> None:
    """Warn of `every` unknown key, or else only of likely typos. smdebug accepts all of them."""
    for key in given:
        if key not in known and ((hint := _store.suggestion(ascii(key)[1:-1], [*known])) or every):
            warn(f"the key {key!r} of {place} is ignored.{hint}")


def _parameters(place: str, given: object, parsers: dict[str, Parser]) -> dict[str, Any]:
    written = as_dict(place, {} if given is None else given)
    _warn_of_unknown(place, written, parsers, every=True)
    with translated(f"{place}: "):
        values = {
            key: parsers[key](key, value)
            for key, value in written.items()
            if key in parsers and value is not None and (value != "" or key == "reductions")
        }
        if "reductions" in values:
            values["reduction_config"] = ReductionConfig.from_dict(values)
    for key, default in (("save_raw_tensor", place == "HookParameters"), ("save_shape", False)):
        if values.get(key, default) != default and "reductions" not in values:
            warn(f'{key} of {place} counts only beside "reductions", which may be "". Add that.')
    return values


def _save_config(*levels: dict[str, Any]) -> SaveConfig:
    """Merge the levels key by key. A later level wins, and "eval.key" wins over plain "key"."""
    configs = {}
    for mode in ModeKeys:
        fields = {
            key: level[prefix + key]
            for level in levels
            for prefix in ("", f"{mode.name.lower()}.")
            for key in _SCHEDULE
            if prefix + key in level
        }
        configs[mode] = SaveConfigMode(**fields)
    return SaveConfig(configs)


def _collection(place: str, entry: object, of_hook: dict[str, Any]) -> Collection:
    written = as_dict(place, entry)
    name = written.get("CollectionName")
    if not isinstance(name, str) or not name.strip():
        raise SMDebugValueError(f"{place} needs a CollectionName, as text.")
    _warn_of_unknown(place, written, ["CollectionName", "CollectionParameters"], every=True)
    place = f"CollectionParameters of {name!r}"
    own = _parameters(place, written.get("CollectionParameters"), _COLLECTION_KEYS)
    return Collection(
        name.strip(),
        own.get("include_regex"),
        reduction_config=own.get("reduction_config"),
        save_config=_save_config(of_hook, own),
        save_histogram=own.get("save_histogram", True),
    )


def _load(path: check.PathLike) -> dict[str, Any]:
    data = Path(run_location("the config file", path)).read_bytes()
    try:
        return as_dict("the file", json.loads(data))  # json detects the encoding of bytes.
    except (ValueError, RecursionError) as error:
        raise SMDebugValueError(f"{os.fspath(path)!r} is no JSON config: {error}") from None


def _job_tensorboard_dir() -> object:
    path = os.environ.get("TENSORBOARD_CONFIG_FILE_PATH", _DEFAULT_TENSORBOARD_FILE)
    return _load(path).get("LocalPath") if os.path.isfile(path) else None


def read_config(path: check.PathLike | None) -> tuple[dict[str, Any], list[Collection]]:
    """Return the arguments for a Hook, and the collections that the file lists."""
    path = path or os.environ.get(CONFIG_FILE_PATH_ENV_STR) or _DEFAULT_FILE
    written = _load(path)
    top_keys = ["LocalPath", "HookParameters", "CollectionConfigurations"]
    _warn_of_unknown(repr(os.fspath(path)), written, top_keys, every=False)
    if written.get("S3OutputPath"):
        warn("S3OutputPath is ignored. To record to a bucket, give its URL as LocalPath.")
    given_dir = written.get("LocalPath")
    out_dir = _DEFAULT_OUT_DIR if given_dir is None else run_location("LocalPath", given_dir)
    with translated(f"in {os.fspath(path)!r}, "):
        of_hook = _parameters("HookParameters", written.get("HookParameters"), _HOOK_KEYS)
        listed = written.get("CollectionConfigurations")
        if not isinstance(listed, list | None):
            raise SMDebugValueError("CollectionConfigurations must be a list, as [{...}].")
        collections = [
            _collection(f"CollectionConfigurations[{index}]", entry, of_hook)
            for index, entry in enumerate(listed or [])
        ]
    passed_on = {*_HOOK_KEYS} - {*_SHARED_KEYS} | {"include_regex", "reduction_config"}
    arguments = {key: value for key, value in of_hook.items() if key in passed_on}
    if "TRAINING_JOB_NAME" in os.environ:
        arguments |= {"export_tensorboard": False, "tensorboard_dir": _job_tensorboard_dir()}
    return arguments | {
        "out_dir": out_dir,
        "save_config": _save_config(of_hook),
        "include_collections": [collection.name for collection in collections],
    }, collections
