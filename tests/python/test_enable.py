"""enable() and active(), each case in a process of its own."""

import re


def bound_files(result):
    """Where the dynamic linker's own log says that TE's vtables and destructors were bound."""
    symbol = r"(?:_ZTV\w+CommOverlap\w+|\w+CommOverlap\w+D[012]Ev)"
    binding = rf"binding file \S*libtransformer_engine.so .* to (\S+) .*symbol `{symbol}'"
    return set(re.findall(binding, result.stderr))


def test_te_alone_is_not_active(with_te):
    code = "load_te(); print(te_overlap.active(), te_overlap.calls())"
    result = with_te.python(code, LD_DEBUG="bindings")
    assert result.stdout == "False 0\n"
    assert bound_files(result) == {str(with_te.te / "wheel_lib/libtransformer_engine.so")}


def test_enable_binds_te_to_the_library_that_fits(with_te):
    code = "te_overlap.enable(); load_te(); te_overlap.enable(); print(te_overlap.active())"
    result = with_te.python(code, LD_DEBUG="bindings")
    assert result.stdout == "True\n"
    assert bound_files(result) == {str(with_te.library)}


def test_run_binds_te_and_enable_may_then_come_late(with_te):
    code = "load_te(); te_overlap.enable(); print(te_overlap.active())"
    result = with_te.python(code, "te-overlap", "run", "--", "env", "LD_DEBUG=bindings")
    assert result.stdout == "True\n"
    assert bound_files(result) == {str(with_te.library)}


def test_enable_after_te_is_an_error(with_te):
    result = with_te.python("load_te(); te_overlap.enable()")
    assert "RuntimeError: te_overlap.enable() came too late" in result.stderr
    assert "te-overlap run" in result.stderr


def test_a_library_loaded_behind_te_is_not_active(with_te):
    code = f"load_te(); ctypes.CDLL('{with_te.library}', mode=ctypes.RTLD_GLOBAL)"
    assert with_te.python(code + "; print(te_overlap.active())").stdout == "False\n"


def test_the_other_layout_is_not_active(with_te):
    code = "load_te(); print(te_overlap.active()); te_overlap.enable()"
    result = with_te.python(code, LD_PRELOAD=with_te.other_library)
    assert result.stdout == "False\n"
    assert re.search("RuntimeError: .*class layout.*Rebuild", result.stderr)


def test_enable_refuses_the_other_layout(with_te):
    result = with_te.python("te_overlap.enable()", TE_OVERLAP_LIBRARY=with_te.other_library)
    assert re.search("RuntimeError: .*does not fit", result.stderr)


def test_enable_without_te_says_what_to_install(without_te):
    result = without_te.python("te_overlap.enable()")
    assert "RuntimeError: Transformer Engine is not installed" in result.stderr


def test_enable_refuses_what_is_not_the_library(with_te):
    result = with_te.python("te_overlap.enable('/no/such/library.so')")
    assert re.search("RuntimeError: .*cannot read /no/such/library.so", result.stderr)
