"""Fixtures for the installed package, with the two releases of TE that the wheel is built on."""

import os
import shutil
import subprocess
import sys
import zipfile
from dataclasses import dataclass
from pathlib import Path

import pytest

import te_overlap

DEPS = Path(__file__).resolve().parents[2] / ".deps"
PACKAGE = Path(te_overlap.__file__).resolve().parent

# `import transformer_engine` needs a framework, so this loads TE's library as that import does.
PRELUDE = """
import ctypes, importlib.util, os, te_overlap

def load_te():
    package = os.path.dirname(importlib.util.find_spec("transformer_engine").origin)
    for library in ("libnvrtc.so.13", f"{package}/wheel_lib/libtransformer_engine.so"):
        ctypes.CDLL(library, mode=ctypes.RTLD_GLOBAL)
"""
# The package loads TE's library, as the real one does, and its `pytorch` is stand_in.py.
TE_PACKAGE = """
import ctypes, os
for library in ("libnvrtc.so.13", f"{__path__[0]}/wheel_lib/libtransformer_engine.so"):
    ctypes.CDLL(library, mode=ctypes.RTLD_GLOBAL | os.RTLD_LAZY)
"""


@dataclass
class Environment:
    """The virtual environment, with one release of TE on its path or with none."""

    variables: dict[str, str]
    te: Path | None = None
    library: Path | None = None
    other_library: Path | None = None

    def run(self, *command, **variables):
        settings = self.variables | {name: str(value) for name, value in variables.items()}
        return subprocess.run(command, env=settings, capture_output=True, text=True, timeout=120)

    def python(self, code, *launcher, **variables):
        return self.run(*launcher, "python3", "-c", PRELUDE + code, **variables)


@pytest.fixture
def without_te():
    return Environment({"PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.defpath}"})


@pytest.fixture(scope="session", params=[f"2.{n}.{2 * (n == 20)}" for n in range(9, 23)])
def te_python(request, tmp_path_factory):
    """The `pytorch` directory of each release that the layer serves."""
    wheel = DEPS / f"te-python/transformer_engine-{request.param}-py3-none-any.whl"
    if not wheel.exists():
        pytest.skip(f"needs {wheel}, which tests/python/run downloads")
    folder = tmp_path_factory.mktemp(request.param)
    with zipfile.ZipFile(wheel) as archive:
        prefix = "transformer_engine/pytorch/"
        archive.extractall(folder, [name for name in archive.namelist() if name.startswith(prefix)])
    return folder / prefix


@pytest.fixture(params=[("2.9.0", "a", "b"), ("2.21.0", "b", "a")], ids=lambda case: case[0])
def with_te(request, without_te):
    release, *layouts = request.param
    site = DEPS / f"te-{release}"
    if not (site / ".placeholders").exists():
        pytest.skip(f"needs `cpp/fetch-te {release}`, without --gpu")
    search_path = os.pathsep.join(map(str, site.glob("nvidia/*/lib")))
    return Environment(
        without_te.variables | {"PYTHONPATH": str(site), "LD_LIBRARY_PATH": search_path},
        site / "transformer_engine",
        *(PACKAGE / f"lib/layout-{layout}/libte_overlap.so" for layout in layouts),
    )


@pytest.fixture
def te(with_te, tmp_path):
    """An environment whose TE can be imported."""
    package = tmp_path / "transformer_engine"
    (package / "wheel_lib").mkdir(parents=True)
    for name in ("common", "wheel_lib/libtransformer_engine.so"):
        (package / name).symlink_to(with_te.te / name)
    (package / "__init__.py").write_text(TE_PACKAGE)
    (package / "pytorch.py").write_text(
        "import os, pathlib, stand_in\nstand_in.install(pathlib.Path(os.environ['TE_SOURCE']))"
    )
    shutil.copy(Path(__file__).with_name("stand_in.py"), tmp_path)
    with_te.variables |= {"PYTHONPATH": str(tmp_path), "TE_SOURCE": str(with_te.te / "pytorch")}
    with_te.te = package
    return with_te
