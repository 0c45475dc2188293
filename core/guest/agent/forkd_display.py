"""Rich output: turns values and figures into bundles, which map MIME types to data."""

from __future__ import annotations

import binascii
import functools
import io
import json
import sys
from collections.abc import Callable
from typing import Any

import forkd_errors

PLAIN = "text/plain"
BUNDLE_METHOD = "_repr_mimebundle_"
METHODS = {
    "_repr_html_": "text/html",
    "_repr_markdown_": "text/markdown",
    "_repr_latex_": "text/latex",
    "_repr_svg_": "image/svg+xml",
    "_repr_png_": "image/png",
    "_repr_jpeg_": "image/jpeg",
    "_repr_pdf_": "application/pdf",
    "_repr_json_": "application/json",
    "_repr_javascript_": "application/javascript",
}
TEXT_ENDINGS = ("+xml", "json", "javascript")


class Display:
    def __init__(self, send: Callable[[str], bool]) -> None:
        # It reports false where no caller could get the output.
        self.send = send
        self.pyplot: Any = None
        # Figures that this call has shown.
        self.shown: list[Any] = []

    def display(self, *values: object, raw: bool = False, **_: object) -> None:
        """Add each value to the call's outputs, in its richest forms. With raw, it is a bundle."""
        for value in values:
            if not raw:
                self.publish({PLAIN: repr(value), **self.rich_forms(value)})
            elif isinstance(value, dict):
                self.publish(value)
            else:
                raise TypeError("with raw=True, display() takes dicts from MIME types to data")

    def result(self, value: object, text: str) -> None:
        forms = self.rich_forms(value)
        if forms.keys() - {PLAIN}:
            self.publish({PLAIN: text, **forms})

    def publish(self, bundle: dict[Any, Any]) -> None:
        members = []
        for kind, data in bundle.items():
            try:
                encoded = json.dumps(as_json(str(kind), data), allow_nan=False)
                members.append(json.dumps(str(kind)) + ":" + encoded)
            except (TypeError, ValueError) as error:
                warn(f"the form {kind}", error)
        if not self.send("{" + ",".join(members) + "}\n"):
            print(bundle.get(PLAIN, ""))

    def rich_forms(self, value: Any) -> dict[str, Any]:
        if isinstance(value, getattr(sys.modules.get("matplotlib.figure"), "Figure", ())):
            return {"image/png": self.render(value)}
        bundle = ask(value, BUNDLE_METHOD, include=None, exclude=None)
        forms = dict(bundle) if isinstance(bundle, dict) else {}
        for method, kind in METHODS.items():
            # PIL offers both, and one picture is enough.
            if kind not in forms and not (kind == "image/jpeg" and "image/png" in forms):
                data = ask(value, method)
                if data is not None:
                    forms[kind] = data
        return forms

    def render(self, figure: Any) -> bytes:
        picture = io.BytesIO()
        if self.pyplot is not None:
            self.shown.append(figure)
        try:
            figure.savefig(picture, format="png", bbox_inches="tight")
        finally:
            figure.stale = False  # matplotlib sets it again at any change
        return picture.getvalue()

    def show_figures(self, *_: object, **__: object) -> None:
        """Display the open figures, but for those that are empty or were shown as they are."""
        try:
            for number in self.pyplot.get_fignums():
                figure = self.pyplot.figure(number)
                if len(figure.get_children()) > 1 and (figure.stale or figure not in self.shown):
                    self.display(figure)
        finally:
            self.close_figures()

    def close_figures(self) -> None:
        self.shown.clear()
        if self.pyplot is not None:
            self.pyplot.close("all")

    def adapt_pyplot(self, pyplot: Any) -> None:
        """A backend of our own would be lost to the common matplotlib.use("Agg")."""
        self.pyplot = pyplot
        # A function, since pyplot sets attributes on it.
        pyplot.show = functools.wraps(pyplot.show)(lambda *_, **__: self.show_figures())
        pyplot.Figure.show = lambda figure, warn=True: self.display(figure)

    def adapt_ipython(self, module: Any) -> None:
        module.display = self.display


def ask(value: object, method: str, **arguments: object) -> Any:
    # Asking the class passes over classes themselves, and objects that claim every attribute.
    if not hasattr(type(value), method):
        return None
    try:
        answer = getattr(value, method)(**arguments)
    except NotImplementedError:
        return None
    except Exception as error:
        warn(f"{type(value).__name__}.{method}", error)
        return None
    has_metadata = isinstance(answer, tuple) and len(answer) == 2
    return answer[0] if has_metadata else answer


def as_json(kind: str, data: Any) -> Any:
    if not isinstance(data, (bytes, bytearray, memoryview)):
        return data
    if kind.startswith("text/") or kind.endswith(TEXT_ENDINGS):
        return bytes(data).decode("utf-8", "replace")
    return binascii.b2a_base64(data, newline=False).decode()


def warn(what: str, error: BaseException) -> None:
    print(f"forkd: {what} is left out: {forkd_errors.summary(error)}", file=sys.stderr)
