"""Adapts a library to the interpreter when the user imports it, and not before."""

from __future__ import annotations

import sys
from collections.abc import Callable
from types import ModuleType
from typing import Any


class ImportHooks:
    """An entry for sys.meta_path that passes modules to a function once they have run."""

    def __init__(self, hooks: dict[str, Callable[[ModuleType], None]]) -> None:
        self.hooks = hooks

    def install(self) -> None:
        sys.meta_path.insert(0, self)
        for name, hook in self.hooks.items():
            if name in sys.modules:
                hook(sys.modules[name])

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> Any:
        if name not in self.hooks:
            return None
        for finder in sys.meta_path[sys.meta_path.index(self) + 1 :]:
            spec = finder.find_spec(name, path, target) if hasattr(finder, "find_spec") else None
            if spec is not None:
                if hasattr(spec.loader, "exec_module"):
                    self.wrap(spec.loader, name)
                return spec
        return None

    def wrap(self, loader: Any, name: str) -> None:
        execute = loader.exec_module

        def exec_module(module: ModuleType) -> None:
            execute(module)
            if module.__name__ == name:  # a loader may serve others too
                self.hooks[name](module)

        loader.exec_module = exec_module
