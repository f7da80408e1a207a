"""Has the API reference show each docstring's "Example:" as code, as it does "Examples:"."""

import griffe


class Examples(griffe.Extension):
    def on_instance(self, *, obj: griffe.Object, **_: object) -> None:
        if obj.docstring:
            obj.docstring.value = obj.docstring.value.replace("Example:\n", "Examples:\n")
