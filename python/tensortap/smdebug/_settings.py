"""Converts an smdebug collection to a tensortap collection with all its settings filled in."""

import re

import tensortap as tt
from tensortap.smdebug._checks import core_mode
from tensortap.smdebug.core.collection import Collection, CollectionKeys
from tensortap.smdebug.core.modes import ModeKeys
from tensortap.smdebug.core.reduction_config import ReductionConfig
from tensortap.smdebug.core.save_config import SaveConfig, SaveConfigMode

# Reductions leave out NaN and Inf. These counts are saved with them, so that a reader can tell.
COUNTS = ["isnan", "isinf"]

_NEVER = SaveConfigMode(end_step=0)


def _schedule(config: SaveConfigMode, by_mode: dict[tt.modes, tt.SaveConfig]) -> tt.SaveConfig:
    steps = [step for step in config.save_steps if step >= 0]
    start, end = max(config.start_step, 0), config.end_step
    if end is not None and end <= start:
        return tt.SaveConfig(save_steps=steps, mode_save_configs=by_mode)
    return tt.SaveConfig(
        save_interval=config.save_interval,
        start_step=start,
        end_step=end,
        save_steps=steps,
        mode_save_configs=by_mode,
    )


def _schedules(collection: Collection, inherited: SaveConfig) -> tt.SaveConfig:
    own = collection.save_config.mode_save_configs if collection.save_config else {}
    configs = {mode: own.get(mode) or inherited.get_save_config(mode) for mode in ModeKeys}
    if collection.name == CollectionKeys.GRADIENTS:
        configs |= {ModeKeys.EVAL: _NEVER, ModeKeys.PREDICT: _NEVER}
    # Every other mode gets its own schedule, so the outer one applies only to GLOBAL.
    outer = configs.pop(ModeKeys.GLOBAL)
    return _schedule(outer, {core_mode(mode): _schedule(one, {}) for mode, one in configs.items()})


def _reductions(config: ReductionConfig, with_histogram: bool) -> tt.ReductionConfig | None:
    names = [*config.reductions, *config.norms]
    names += [f"abs_{name}" for name in (*config.abs_reductions, *config.abs_norms)]
    if names:
        names += [*COUNTS, "histogram"] if with_histogram else COUNTS
    elif not (config.save_raw_tensor or config.save_shape):
        return None
    return tt.ReductionConfig(
        names, save_raw_tensor=config.save_raw_tensor, save_shape=config.save_shape
    )


def to_core(
    collection: Collection,
    *,
    enabled: bool,
    save_config: SaveConfig,
    reduction_config: ReductionConfig | None,
    has_tensorboard: bool,
) -> tt.Collection:
    """Fall back on the hook's two configs. A disabled collection gets a schedule with no steps."""
    config = collection.reduction_config or reduction_config
    if config is None or collection.name == CollectionKeys.LOSSES:
        config = ReductionConfig(save_raw_tensor=True)
    reductions = _reductions(config, has_tensorboard and collection.save_histogram)
    exact = [f"^{re.escape(name)}$" for name in sorted(collection.tensor_names)]
    return tt.Collection(
        collection.name,
        [*collection.include_regex, *exact],
        reductions,
        _schedules(collection, save_config) if enabled and reductions else _schedule(_NEVER, {}),
    )
