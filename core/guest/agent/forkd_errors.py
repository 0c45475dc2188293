"""Words an exception for the user, without the frames of the interpreter or its event loop."""

from __future__ import annotations

import os
import traceback

LIBRARY = os.path.dirname(traceback.__file__)
HIDDEN = (
    os.path.join(os.path.dirname(__file__), ""),
    os.path.join(LIBRARY, "asyncio", ""),
    os.path.join(LIBRARY, "selectors.py"),
    "<frozen importlib.",
)


def summary(error: BaseException) -> str:
    try:
        message = str(error)
    except BaseException:
        message = "<its str() failed>"
    return type(error).__name__ + (": " + message if message else "")


def trace(error: BaseException) -> str:
    try:
        report = traceback.TracebackException(type(error), error, error.__traceback__)
        pending = [report]
        while pending:
            part = pending.pop()
            part.stack[:] = [frame for frame in part.stack if not frame.filename.startswith(HIDDEN)]
            group = getattr(part, "exceptions", None) or ()
            linked = (part.__cause__, part.__context__, *group)
            pending.extend(other for other in linked if other is not None)
        return "".join(report.format())
    except Exception:  # an endless chain or a hostile attribute must not cost the variables
        return summary(error) + "\n"
