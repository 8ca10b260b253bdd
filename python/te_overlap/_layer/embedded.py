"""Installs the layer from the source that the library carries, with no package on the path.

rust/bridge/src/layer.rs runs this file, and then calls `install` with that source.
"""

import importlib
import importlib.abc
import importlib.util
import sys
from importlib.machinery import ModuleSpec

_PACKAGE = "_te_overlap"


class _Importer(importlib.abc.SourceLoader):
    def __init__(self, sources: dict[str, str]) -> None:
        self._files = {f"{_PACKAGE}/{path}": text for path, text in sources.items()}
        self._files[f"{_PACKAGE}/__init__.py"] = ""

    def find_spec(self, name: str, *_: object) -> ModuleSpec | None:
        is_ours = self.get_filename(name) in self._files
        return importlib.util.spec_from_loader(name, self) if is_ours else None

    def get_filename(self, name: str) -> str:
        path = name.replace(".", "/")
        return f"{path}.py" if f"{path}.py" in self._files else f"{path}/__init__.py"

    def get_data(self, path: str) -> bytes:
        return self._files[path].encode()


def install(sources: dict[str, str]) -> None:
    """`sources` are by their paths in the package. TE's PyTorch must have been imported."""
    if _PACKAGE not in sys.modules:
        sys.meta_path.append(_Importer(sources))
    importlib.import_module(f"{_PACKAGE}._layer").install()
