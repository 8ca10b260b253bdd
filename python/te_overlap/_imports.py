"""Runs code just before or just after another package's module is imported.

It wraps the function that asks all finders. A finder of ours could be passed over: one that is put
ahead of it, such as typeguard's, may find a module by itself.
"""

import functools
import importlib.util
import sys
from collections import defaultdict
from collections.abc import Callable
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

Action = Callable[[], None]

_before: dict[str, list[Action]] = defaultdict(list)
_after: dict[str, list[Action]] = defaultdict(list)
# These are in sys.modules, but not ready.
_importing: set[str] = set()


def _wrap_loader(loader: Any) -> None:
    """A search is not yet an import, so the actions wait for the loader."""
    execute = loader.exec_module

    def exec_module(module: ModuleType) -> None:
        name = module.__name__
        # A finder that searches by `importlib.util.find_spec` has the loader wrapped twice.
        if name in _importing:
            return execute(module)  # type: ignore[no-any-return]
        _importing.add(name)
        try:
            for action in _before.get(name, ()):
                action()
            execute(module)
        finally:
            _importing.discard(name)
        for action in _after.get(name, ()):
            action()

    loader.exec_module = exec_module


@functools.cache
def _start_watching() -> None:
    bootstrap: Any = sys.modules["importlib._bootstrap"]
    ask_finders = bootstrap._find_spec

    def find_spec(name: str, *arguments: Any, **options: Any) -> ModuleSpec | None:
        spec: ModuleSpec | None = ask_finders(name, *arguments, **options)
        if (name in _before or name in _after) and spec is not None and spec.loader is not None:
            _wrap_loader(spec.loader)
        return spec

    bootstrap._find_spec = vars(importlib.util)["_find_spec"] = find_spec


def _watch(actions: list[Action], action: Action) -> None:
    _start_watching()
    if action not in actions:
        actions.append(action)


def before(module: str, action: Action) -> None:
    """Call `action` when `module` is about to be imported."""
    _watch(_before[module], action)


def after(module: str, action: Action) -> None:
    """Call `action` once `module` has been imported, which may be now."""
    if module in sys.modules and module not in _importing:
        action()
    else:
        _watch(_after[module], action)
