"""Starts te-overlap in a Python that it is not installed in, and so has no te_overlap.pth.

`te-overlap run` puts this directory on PYTHONPATH. Every Python under that command reads this file,
so it keeps to old syntax, and it hands over to the sitecustomize that it hides.
"""

import os
import sys

_HERE = os.path.dirname(os.path.abspath(__file__))
_OLDEST_PYTHON = (3, 10)


def _start():  # type: () -> None
    import importlib.util

    installed = importlib.util.find_spec("te_overlap")
    if installed is None or installed.origin is None:
        # Loaded by its path, as the directory around it may hold packages for another Python.
        package = os.path.join(os.path.dirname(_HERE), "__init__.py")
        spec = importlib.util.spec_from_file_location("te_overlap", package)
        assert spec is not None and spec.loader is not None
        sys.modules["te_overlap"] = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(sys.modules["te_overlap"])
    from te_overlap import _activation

    _activation.follow_variables()


def _hand_over():  # type: () -> None
    # This directory goes back on sys.path afterwards: launchers build PYTHONPATH from that.
    places = [place for place, entry in enumerate(sys.path) if os.path.abspath(entry) == _HERE]
    sys.path[:] = [entry for entry in sys.path if os.path.abspath(entry) != _HERE]
    this_module = sys.modules.pop("sitecustomize")
    try:
        __import__("sitecustomize")
    except ImportError as error:
        if "sitecustomize" not in str(error):
            raise
    finally:
        sys.modules.setdefault("sitecustomize", this_module)
        sys.path.insert(places[0] if places else 0, _HERE)


try:
    if sys.version_info >= _OLDEST_PYTHON:
        _start()
finally:
    _hand_over()
