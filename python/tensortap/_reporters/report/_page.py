"""Puts together the page that the report and the viewer share."""

from __future__ import annotations

import html
import importlib
import re
from importlib import resources

from tensortap._errors import DependencyError
from tensortap._reporters.report._charts import Json, as_json

_SCRIPTS = "charts data blocks heat_map tensor findings curves keys page"


def plotting_library(extra: str) -> str:
    try:
        plotly = importlib.import_module("plotly.offline")
    except ImportError as error:
        raise DependencyError(
            f"the {extra} needs plotly. Run: pip install 'tensortap[{extra}]'"
        ) from error
    return str(plotly.get_plotlyjs())


def page(title: str, library: str, contents: Json) -> str:
    def read(name: str) -> str:
        return resources.files("tensortap._reporters.report").joinpath(name).read_text("utf-8")

    parts = {
        "title": html.escape(title),
        "connections": "'self'" if contents["is_served"] else "'none'",
        "style": read("page.css"),
        "library": library,
        # Escape "<", so that no name can close the script element.
        "contents": as_json(contents).replace("<", "\\u003c"),
        "script": "\n".join(read(f"{name}.js") for name in _SCRIPTS.split()),
    }
    # Fill all placeholders in one pass, so that a name such as "{{title}}" stays as it is.
    return re.sub(r"\{\{(\w+)\}\}", lambda match: parts[match[1]], read("page.html"))
