"""Runs code just before or just after another package's module is imported."""

import sys
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

Action = Callable[[], None]


class _Watcher:
    """A finder that leaves the finding to those behind it, and wraps the loader that they give."""

    def __init__(self) -> None:
        self.before: dict[str, list[Action]] = defaultdict(list)
        self.after: dict[str, list[Action]] = defaultdict(list)
        self.importing: set[str] = set()  # These are in sys.modules, but not ready.

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        if name not in self.before and name not in self.after:
            return None
        finders = list(sys.meta_path)
        behind = finders[finders.index(self) + 1 :]
        specs = (
            each.find_spec(name, path, target) for each in behind if hasattr(each, "find_spec")
        )
        spec = next(filter(None, specs), None)
        if spec is None or spec.loader is None:
            return spec
        execute = spec.loader.exec_module

        # A search is not yet an import, so the actions wait for the loader.
        def exec_module(module: ModuleType) -> None:
            self.importing.add(module.__name__)
            try:
                for action in self.before.get(module.__name__, ()):
                    action()
                execute(module)
            finally:
                self.importing.discard(module.__name__)
            for action in self.after.get(module.__name__, ()):
                action()

        spec.loader.exec_module = exec_module  # type: ignore[method-assign]
        return spec


_watcher = _Watcher()


class _Finders(list[Any]):
    """A `sys.meta_path` on which the watcher is asked first. A finder that is put ahead of it, such
    as typeguard's, may find a module without asking the others."""

    def __iter__(self) -> Iterator[Any]:
        return iter(sorted(super().__iter__(), key=lambda finder: finder is not _watcher))

    def __radd__(self, ahead: list[Any]) -> "_Finders":
        return _Finders([*ahead, *self])


def _watch(actions: list[Action], action: Action) -> None:
    if _watcher not in sys.meta_path:
        sys.meta_path.insert(0, _watcher)
    if action not in actions:
        actions.append(action)


def before(module: str, action: Action) -> None:
    """Call `action` when `module` is about to be imported. It is for Python's start, when nothing
    else refers to `sys.meta_path`."""
    _watch(_watcher.before[module], action)
    sys.meta_path = _Finders(sys.meta_path)


def after(module: str, action: Action) -> None:
    """Call `action` once `module` has been imported, which may be now."""
    if module in sys.modules and module not in _watcher.importing:
        action()
    else:
        _watch(_watcher.after[module], action)
