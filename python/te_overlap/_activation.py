"""Puts the library ahead of TE and the layer on top of it, on request or as the variables say."""

import ctypes
import functools
import os

from te_overlap import _imports, _library, _linker, _monitoring, _settings

_TE = "transformer_engine"


def enable(library: str | os.PathLike[str] | None) -> None:
    if _library.bound_file() is None:
        _load(library)
    if _library.bound_file() is None:
        _imports.after(_TE, _announce)  # te-overlap is inside TE, and comes with it.
    elif reason := _library.mismatch():
        raise RuntimeError(reason)
    elif _library.is_inside_te():
        _announce()
    _imports.after(f"{_TE}.pytorch", _install_layer)
    _monitoring.summarize_at_exit()


def follow_variables() -> None:
    """Called as Python starts. Nothing more happens in a process that never imports TE."""
    _imports.before(_TE, _enable_if_asked)
    _imports.after(_TE, _check_if_required)


def _load(library: str | os.PathLike[str] | None) -> None:
    from te_overlap import _command  # Imported late, to keep every Python's start-up quick.

    if taken_by := _library.file_with_classes():
        raise RuntimeError(
            f"te_overlap.enable() came too late: {taken_by} is already loaded. Call it before "
            "anything imports transformer_engine, or start the program with "
            "`te-overlap run -- COMMAND`."
        )
    path = _command.checked_library(library)
    if path is None:
        return
    _linker.load_globally(path)
    if _library.bound_file() is None:
        raise RuntimeError(f"{path} does not define TE's overlap classes")
    _announce()


@functools.cache
def _announce() -> None:
    """Prints that te-overlap is on. For a preloaded library, `te-overlap run` has printed it."""
    if (path := _library.bound_file()) and _settings.is_first_rank():
        _settings.say(f"version {_library.version()} is on, from {path}")


@functools.cache
def _install_layer() -> None:
    """Runs the library's copy of the layer. Without a library that fits, only guards TE."""
    if _library.bound_file() is not None and _library.mismatch() is None:
        exec(_library.function("private_layer", ctypes.c_char_p)(), {})
    else:
        from te_overlap._layer import guard

        guard.install("This process runs TE's own overlap module. Mend what keeps te-overlap out")


def _refuse_if_required(cause: object) -> None:
    if _settings.switch("TE_OVERLAP_REQUIRE"):
        raise RuntimeError(f"te-overlap: TE_OVERLAP_REQUIRE is set, but: {cause}") from None


def _enable_if_asked() -> None:
    if not (_settings.switch("TE_OVERLAP_REQUIRE") or _settings.switch("TE_OVERLAP_ENABLE")):
        return
    _settings.switch("TE_OVERLAP_PYTHON_LAYER")  # A bad value is an error, not a reason to go on.
    try:
        enable(None)
    except RuntimeError as error:
        _refuse_if_required(error)
        _imports.after(f"{_TE}.pytorch", _install_layer)
        _settings.say(f"this process will use TE's own overlap module: {error}")


def _check_if_required() -> None:
    """Only a loaded TE shows whether a preloaded library fits it."""
    if _library.bound_file() is None:
        _refuse_if_required(f"the overlap classes come from {_library.file_with_classes()}")
    elif reason := _library.mismatch():
        _refuse_if_required(reason)
