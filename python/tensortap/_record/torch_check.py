"""Makes sure that the compiled recorder is loaded only beside the torch that it was built for."""

import re

from tensortap import _store
from tensortap._errors import DependencyError

_REBUILD = (
    "Rebuild it by running its pip install command again, with "
    "--force-reinstall --no-deps --no-cache-dir."
)


def require_torch() -> None:
    built = _store.TORCH_VERSION
    if not built:
        raise DependencyError(
            f"recording needs torch, and tensortap was built without it. Install torch. {_REBUILD}"
        )
    try:
        import torch
    except ImportError as error:
        raise DependencyError(
            f"recording needs torch, which cannot be imported. Run: pip install torch=={built}"
        ) from error
    if re.findall(r"\d+", torch.__version__)[:3] != built.split("."):
        raise DependencyError(
            f"tensortap was built against torch {built}, but torch {torch.__version__} is "
            f"installed. {_REBUILD}"
        )
    try:
        import tensortap._capture  # noqa: F401
    except ImportError as error:
        raise DependencyError(
            f"tensortap was built against another build of torch {built} than this one "
            f"({torch.__version__}). {_REBUILD}"
        ) from error
