"""Where programs written for the Rust forkd import these from."""

from forkd._results import CommandResult
from forkd._sync.sandbox import Sandbox

__all__ = ["CommandResult", "Sandbox"]
