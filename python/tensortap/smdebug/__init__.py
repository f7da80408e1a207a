"""smdebug's interface, built on tensortap's recorder and reader. See docs/smdebug.md."""

import tensortap
from tensortap.smdebug.core.collection import CollectionKeys
from tensortap.smdebug.core.modes import ModeKeys as modes
from tensortap.smdebug.core.reduction_config import ReductionConfig
from tensortap.smdebug.core.save_config import SaveConfig, SaveConfigMode

# Scripts compare this with smdebug's releases, so it begins with the release that we imitate.
__version__ = f"1.0.34+tensortap.{tensortap.__version__}"

__all__ = ["CollectionKeys", "ReductionConfig", "SaveConfig", "SaveConfigMode", "modes"]
