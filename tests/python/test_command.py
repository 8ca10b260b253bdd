"""The `te-overlap` command that pip installs."""

import re
import shutil
import signal
import subprocess
import sys

import pytest

HEADER = "common/include/transformer_engine/comm_gemm_overlap.h"
RUN = ("te-overlap", "run")


@pytest.fixture
def altered_te(with_te, tmp_path):
    """A TE package whose files a test may replace."""
    te = tmp_path / "transformer_engine"
    (te / HEADER).parent.mkdir(parents=True)
    shutil.copy(with_te.te / HEADER, te / HEADER)
    (te / "libtransformer_engine.so").symlink_to(with_te.te / "wheel_lib/libtransformer_engine.so")
    return te


def test_selftest_passes_on_the_host(without_te):
    result = without_te.run("te-overlap", "selftest", TE_OVERLAP_DEVICE="host")
    assert result.returncode == 0, result.stdout + result.stderr


def test_real_layers_need_no_cmake_and_name_the_packages_that_are_missing(without_te):
    result = without_te.run("te-overlap", "bench", "--real", "--whole-layers")
    assert (result.returncode, result.stdout) == (1, "")
    assert "lacks torch, transformer-engine[pytorch], megatron-core. " in result.stderr


def test_only_the_interface_is_exported(with_te):
    listing = ["nm", "--dynamic", "--defined-only", "--demangle", with_te.library]
    symbols = subprocess.check_output(listing, text=True).splitlines()
    assert 0 < len(symbols) < 200
    assert not [s for s in symbols if not any(n in s for n in ("CommOverlap", "nvte_", "ubuf_"))]


def test_the_package_is_self_contained(with_te):
    package = with_te.library.parents[2]
    assert (package / "include/te_overlap/te_overlap.h").is_file()
    for binary in (with_te.library, package / "bin/te-overlap"):
        entries = subprocess.check_output(["readelf", "--dynamic", binary], text=True)
        assert "libc.so.6" in entries
        assert not re.findall(r"RPATH|RUNPATH|lib(?:cu|nv|nccl|transformer)\S*", entries)


def test_a_process_without_te_is_unharmed(without_te):
    script = 'grep -c libte_overlap.so /proc/self/maps >/dev/null && echo "$@"; exit 7'
    result = without_te.run(*RUN, "sh", "-c", script, "sh", "--te", "a b")
    assert (result.returncode, result.stdout) == (7, "--te a b\n")
    assert "Transformer Engine was not found" in result.stderr


def test_binding_everything_at_once_harms_nothing(with_te):
    assert with_te.run(*RUN, "true", LD_BIND_NOW=1).returncode == 0
    listing = ["nm", "--dynamic", "--undefined-only", with_te.library]
    undefined = subprocess.check_output(listing, text=True).split()
    needed_from_te = [name for name in undefined if "nvte_" in name or "transformer_engine" in name]
    assert not needed_from_te, "add these to cpp/preload/te_functions.cpp"


def test_the_command_ends_as_it_would_alone(without_te):
    assert without_te.run(*RUN, "sh", "-c", "kill -PIPE $$").returncode == -signal.SIGPIPE
    missing = without_te.run(*RUN, "no-such-command")
    assert missing.returncode == 127
    assert "cannot run no-such-command" in missing.stderr


def test_other_preloads_are_kept(with_te):
    result = with_te.run(*RUN, "printenv", "LD_PRELOAD", LD_PRELOAD="libm.so.6", RANK=1)
    assert (result.stdout, result.stderr) == (f"{with_te.library}:libm.so.6\n", "")


def test_a_script_is_matched_with_its_own_pythons_te(with_te, without_te, tmp_path):
    python, script = tmp_path / "python", tmp_path / "torchrun"
    python.write_text(f'#!/bin/sh\nPYTHONPATH={with_te.te.parent} exec {sys.executable} "$@"\n')
    script.write_text(f"#!/usr/bin/env {python}\nimport os; print(os.environ['LD_PRELOAD'])\n")
    python.chmod(0o755)
    script.chmod(0o755)
    path = f"{without_te.variables['PATH']}:{tmp_path}"
    result = without_te.run(*RUN, "torchrun", PATH=path, RANK=1)
    assert (result.stdout, result.stderr) == (f"{with_te.library}\n", "")


def refusal(environment, *options):
    result = environment.run(*RUN, *options, "--", "echo", "it ran")
    assert result.returncode != 0
    assert not result.stdout
    return result.stderr


def test_the_other_layout_is_refused(with_te):
    message = refusal(with_te, "--library", with_te.other_library)
    assert "another release" in message
    assert f"-DTE_OVERLAP_TE_DIR={with_te.te}" in message


def test_a_te_with_other_members_is_refused(with_te, altered_te):
    header = (altered_te / HEADER).read_text()
    (altered_te / HEADER).write_text(f"// A comment changes nothing.\n{header}")
    chosen = with_te.run(*RUN, "--print-library", "--te", altered_te).stdout
    assert chosen == f"{with_te.library}\n"
    (altered_te / HEADER).write_text(header.replace("int _tp_id;", "int _new, _tp_id;"))
    assert "no library under" in refusal(with_te, "--te", altered_te)


def test_a_te_built_with_mpi_is_refused(with_te, altered_te):
    source = """
        #include <functional>
        struct ompi_communicator_t;
        namespace transformer_engine {
        struct CommOverlapCore { CommOverlapCore(std::function<void(ompi_communicator_t *)>); };
        CommOverlapCore::CommOverlapCore(std::function<void(ompi_communicator_t *)>) {}
        }"""
    core = altered_te / "libtransformer_engine.so"
    core.unlink()
    compiler = ["c++", "-shared", "-fPIC", "-xc++", "-", "-o", core]
    subprocess.run(compiler, input=source, text=True, check=True)
    assert "-DTE_OVERLAP_MPI=ON" in refusal(with_te, "--te", altered_te)


def test_nothing_is_preloaded_if_te_has_te_overlap_inside(with_te, altered_te):
    (altered_te / "libtransformer_engine.so").unlink()
    (altered_te / "libtransformer_engine.so").symlink_to(with_te.library)
    result = with_te.run(*RUN, "--te", altered_te, "sh", "-c", 'echo "[$LD_PRELOAD]"')
    assert result.stdout == "[]\n"


def test_bad_paths_are_refused(with_te, tmp_path):
    assert "is not an installed Transformer Engine" in refusal(with_te, "--te", tmp_path)
    assert "cannot read" in refusal(with_te, "--library", __file__)
    assert "is not te-overlap's library" in refusal(with_te, "--library", sys.executable)
    (tmp_path / "a b.so").symlink_to(with_te.library)
    assert "a space or a colon" in refusal(with_te, "--library", tmp_path / "a b.so")


def test_a_sanitizer_stays_ahead_of_the_library(with_te):
    found = with_te.run("cc", "-print-file-name=libasan.so").stdout.strip()
    if not found.startswith("/"):
        pytest.skip("the C compiler has no libasan.so")
    command = ("te-overlap", "run", "--", "printenv", "LD_PRELOAD")
    result = with_te.run(*command, LD_PRELOAD=f"{found} libm.so.6", ASAN_OPTIONS="detect_leaks=0")
    assert result.stdout == f"{found}:{with_te.library}:libm.so.6\n", result.stderr
