"""How the library and the layer reach a process that imports TE, and what it then prints."""

import re
import shutil
import sys
from pathlib import Path

import pytest

import te_overlap
from te_overlap import _settings

PACKAGE_DIR = Path(te_overlap.__file__).parent
RUN = ("te-overlap", "run", "--")
REPORT = """
import transformer_engine.pytorch as te
print(te_overlap.active(), te.Linear.forward.__code__.co_filename.endswith("_layer/modules.py"))
"""
# Prints whether TE would have reduced the dgrad of a frozen weight, with nothing of the package's.
FROZEN = """
import stand_in, transformer_engine.pytorch as te
stand_in.state.has_multicast, stand_in.state.rank = True, 1  # TE prints on rank 0.
te.initialize_ub([64, 16], 2)
linear = te.LayerNormLinear("fc1", "column", 16, 16)
linear.weight.requires_grad = False
print("ub_overlap_rs_dgrad" in linear.forward(stand_in.Tensor((32, 16)))[1])
"""
# As typeguard's, it finds TE without asking the finders behind it.
HOOK = """
import sys, importlib.machinery
class Hook:
    def find_spec(self, name, path=None, target=None):
        if name.startswith("transformer_engine"):
            return importlib.machinery.PathFinder.find_spec(name, path)
class Delegating:
    def find_spec(self, name, path=None, target=None):
        specs = (it.find_spec(name, path) for it in sys.meta_path if it is not self)
        return next(filter(None, specs), None)
"""
BARE_PYTHON = Path(sys.base_prefix, "bin/python3")


def is_one_line_about(text, library):
    return re.fullmatch(
        rf"te-overlap: version [\d.]+ is on, from {re.escape(str(library))}\n", text
    )


def test_run_and_enable_install_the_layer_and_say_so_once(te):
    for result in (
        te.python(REPORT, *RUN),
        te.python("te_overlap.enable()" + REPORT + "te_overlap.enable()"),
        te.python("te_overlap.enable()" + REPORT, *RUN),
        te.python(REPORT, TE_OVERLAP_ENABLE=" True "),
        te.python("te_overlap.enable()" + REPORT, LD_BIND_NOW=1),
    ):
        assert result.stdout == "True True\n", result.stderr
        assert is_one_line_about(result.stderr, te.library)


def test_enable_after_the_import_installs_the_layer(te):
    code = "import transformer_engine.pytorch; te_overlap.enable()" + REPORT
    assert te.python(code, LD_PRELOAD=te.library).stdout == "True True\n"


def test_only_the_first_rank_prints(te):
    for variables in (
        {"RANK": 3, "SLURM_PROCID": 0},
        {"SLURM_PROCID": 1},
        {"TE_OVERLAP_LOG": "off"},
        {"TE_OVERLAP_LOG": "ERROR"},
    ):
        assert te.run(*RUN, "true", **variables).stderr == ""
        assert te.python("te_overlap.enable()", **variables).stderr == ""
    assert is_one_line_about(te.run(*RUN, "true", RANK=0, SLURM_PROCID=1).stderr, te.library)


def test_installing_the_package_changes_nothing(te):
    result = te.python(REPORT)
    assert (result.stdout, result.stderr) == ("False False\n", "")


def test_a_worker_whose_launcher_replaces_the_preload_and_the_path(te):
    launcher = ("env", "LD_PRELOAD=libm.so.6", f"PYTHONPATH={te.variables['PYTHONPATH']}")
    assert te.python(REPORT, *RUN, *launcher).stdout == "True True\n"


def test_a_python_without_the_package_gets_it_and_keeps_its_sitecustomize(te):
    (te.te.parent / "sitecustomize.py").write_text("print('theirs')")
    code = "import te_overlap" + REPORT
    result = te.run(*RUN, "env", "-u", "LD_PRELOAD", BARE_PYTHON, "-c", code)
    assert result.stdout == "theirs\nTrue True\n", result.stderr


def test_the_library_alone_brings_the_layer(te):
    result = te.run(BARE_PYTHON, "-c", FROZEN, LD_PRELOAD=te.library, TE_OVERLAP_REPORT="off")
    assert (result.stdout, result.stderr) == ("True\n", "")
    core = te.te / "wheel_lib/libtransformer_engine.so"
    core.unlink()
    core.symlink_to(te.library)
    assert te.run(BARE_PYTHON, "-c", FROZEN).stdout == "True\n"


def test_the_library_runs_its_installer_once(te):
    code = """
import sys, transformer_engine.pytorch, transformer_engine_torch as tex
runs = []
sys.addaudithook(lambda event, it: event == "exec" and runs.append("_Importer" in it[0].co_names))
for _ in range(3):
    tex.ubuf_built_with_mpi()
print(sum(runs))
"""
    result = te.run(BARE_PYTHON, "-c", code, LD_PRELOAD=te.library)
    assert result.stdout == "1\n", result.stderr


def test_a_worker_whose_path_is_built_from_sys_path_gets_the_layer(te):
    launcher = f"""
import os, sys
os.environ["PYTHONPATH"] = os.pathsep.join(sys.path)
del os.environ["LD_PRELOAD"]
os.execv(sys.executable, [sys.executable, "-c", {FROZEN!r}])
"""
    result = te.run(*RUN, BARE_PYTHON, "-c", launcher, TE_OVERLAP_REQUIRE=1)
    assert result.stdout == "True\n", result.stderr


@pytest.mark.parametrize("hook", ["Hook", "Delegating"])
@pytest.mark.parametrize("ahead", [".insert(0, {}())", " = [{}(), *sys.meta_path]"])
def test_another_import_hook_loses_nothing(te, hook, ahead):
    code = HOOK + "sys.meta_path" + ahead.format(hook) + REPORT
    result = te.python(code, TE_OVERLAP_REQUIRE=1)
    assert result.stdout == "True True\n", result.stderr


def test_an_install_with_target_starts_from_its_startup_directory(te, tmp_path):
    shutil.copytree(PACKAGE_DIR, tmp_path / "target/te_overlap")
    path = f"{tmp_path}/target/te_overlap/_startup:{te.variables['PYTHONPATH']}"
    result = te.run(BARE_PYTHON, "-c", FROZEN, PYTHONPATH=path, TE_OVERLAP_REQUIRE=1)
    assert result.stdout == "True\n", result.stderr


def test_a_job_without_the_layer_stops_before_a_wrong_gradient(te, tmp_path):
    (tmp_path / "source/module").mkdir(parents=True)
    shutil.copy(Path(te.variables["TE_SOURCE"], "module/base.py"), tmp_path / "source/module")
    for variables, remedy in (
        ({"LD_PRELOAD": te.library, "TE_OVERLAP_PYTHON_LAYER": 0}, "Unset TE_OVERLAP_PYTHON_LAYER"),
        ({"LD_PRELOAD": te.library, "TE_SOURCE": tmp_path / "source"}, "does not know this TE"),
        ({"TE_OVERLAP_ENABLE": 1, "TE_OVERLAP_LIBRARY": "/no/such.so"}, "TE's own overlap module"),
    ):
        result = te.run("python3", "-c", FROZEN, **variables)
        assert not result.stdout
        assert re.search(f"RuntimeError: .*dgrad unreduced.*{remedy}", result.stderr)


def test_the_library_carries_every_file_of_the_layer(te):
    code = "import transformer_engine.pytorch, sys; print(*sys.meta_path[-1]._files)"
    carried = {Path(path).name for path in te.python(code, *RUN).stdout.split()}
    assert {file.name for file in PACKAGE_DIR.glob("_layer/*.py")} - carried == {"embedded.py"}


@pytest.mark.parametrize(
    "word",
    ["1", "Y", " yes\r", "TRUE", '"on"', "0", "n", "No", "'off'", "none", "false", "of", "2"],
)
def test_python_and_rust_read_a_switch_alike(without_te, monkeypatch, word):
    monkeypatch.setenv("UB_SKIPMC", word)
    try:
        in_python = _settings.switch("UB_SKIPMC")
    except RuntimeError:
        in_python = None
    result = without_te.run("te-overlap", "doctor", TE_OVERLAP_DEVICE="host", UB_SKIPMC=word)
    said = result.stdout + result.stderr
    assert in_python == (None if "must be one of" in said else "UB_SKIPMC forbids it" in said)


def test_the_layer_can_be_switched_off(te):
    assert te.python(REPORT, *RUN, TE_OVERLAP_PYTHON_LAYER=0).stdout == "True False\n"
    refused = te.python(REPORT, *RUN, TE_OVERLAP_PYTHON_LAYER="of")
    assert "TE_OVERLAP_PYTHON_LAYER must be 1 or 0, not 'of'" in refused.stderr
    assert not refused.stdout


def test_the_layer_stands_aside_on_a_te_that_it_does_not_recognise(te, tmp_path):
    (tmp_path / "source/module").mkdir(parents=True)
    shutil.copy(Path(te.variables["TE_SOURCE"], "module/base.py"), tmp_path / "source/module")
    result = te.python(REPORT + "te_overlap.enable()", *RUN, TE_SOURCE=tmp_path / "source")
    assert result.stdout == "True False\n"
    assert result.stderr.count("stands aside") == 1
    assert "module/_common.py" in result.stderr
    required = te.python(REPORT, TE_SOURCE=tmp_path / "source", TE_OVERLAP_REQUIRE=1)
    assert not required.stdout
    assert "TE_OVERLAP_REQUIRE is set, but: the Python layer stands aside" in required.stderr


def test_a_worker_that_gets_tes_own_module_warns_or_fails(te):
    lost = {"TE_OVERLAP_LIBRARY": "/no/such/library.so", "RANK": 5}
    warned = te.python(REPORT, TE_OVERLAP_ENABLE=1, **lost)
    assert warned.stdout == "False False\n"
    assert re.search("will use TE's own overlap module: .*cannot read", warned.stderr)
    for variables in (lost, {"LD_PRELOAD": te.other_library}):
        failed = te.python(REPORT, TE_OVERLAP_REQUIRE=1, **variables)
        assert not failed.stdout
        assert "RuntimeError: te-overlap: TE_OVERLAP_REQUIRE is set, but" in failed.stderr
    assert te.python(REPORT, TE_OVERLAP_REQUIRE=1).stdout == "True True\n"


def test_a_te_with_te_overlap_inside_gets_the_layer(te):
    core = te.te / "wheel_lib/libtransformer_engine.so"
    core.unlink()
    core.symlink_to(te.library)
    for result in (te.python(REPORT, *RUN), te.python("te_overlap.enable()" + REPORT)):
        assert result.stdout == "True True\n", result.stderr
        assert is_one_line_about(result.stderr, core)


def test_the_layers_declarations_fit_the_library(te):
    code = """
import transformer_engine.pytorch
from _te_overlap._layer import buffers
import torch
from _te_overlap._layer.rules import BufferFacts
print(buffers._scales(1 << 40))
buffers.Shape(1 << 40, BufferFacts(2, 8, 1024, False, False), torch.bfloat16).fit(64, torch.float16)
"""
    result = te.python(code, *RUN)
    assert result.stdout == "None\n"
    assert result.stderr.endswith("no object has this buffer\n")
