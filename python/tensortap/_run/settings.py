"""What `tensortap run` passes to the script's processes."""

from __future__ import annotations

import json
import os
from dataclasses import dataclass
from typing import Any

from tensortap import _arguments as check

VARIABLE = "TENSORTAP_RUN"  # startup/sitecustomize.py has this name too.
MOST_TRAININGS = 10


@dataclass
class Settings:
    out_dir: str
    options: dict[str, Any]
    first_process: int
    """The id of the process that prints the findings when it ends."""
    working_folder: str
    """The folder in which the command was started. The script may change to another."""
    earlier_writes: list[float | None]
    """When each of `folders` was last written to before the script began."""

    @classmethod
    def read(cls) -> Settings:
        return cls(**json.loads(os.environ[VARIABLE]))

    def as_variable(self) -> dict[str, str]:
        return {VARIABLE: json.dumps(vars(self))}

    def folders(self) -> list[check.Location]:
        """The run of each model that the script trains, one after the other."""
        folder = check.location("-o", self.out_dir)
        # A job that is restarted must not fail on its own earlier run, or replace it.
        for variable in ("SLURM_RESTART_COUNT", "TORCHELASTIC_RESTART_COUNT"):
            if os.environ.get(variable, "0") != "0" and "resume_from_step" not in self.options:
                folder = folder / f"restart-{os.environ[variable]}"
        return [folder, *(folder / f"training-{i + 1}" for i in range(1, MOST_TRAININGS))]
