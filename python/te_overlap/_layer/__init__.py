"""The layer on TE's Python, which lets a job that trains without overlap train with it.

| module | job |
|---|---|
| `recognition` | says whether a TE's Python is of the kind that the rest expects |
| `rules` | decides which of a module's overlaps a call may use; needs no PyTorch |
| `decisions` | gives the rules TE's state, and warns of and counts what they leave out |
| `buffers` | makes each buffer a capacity, whose shape follows the calls |
| `modules`, `fusible` | apply the rules to TE's modules and to its fusible operations |
| `linear` | runs the passes of TE's modules in the library, where it serves them |
| `block_fp8` | all-gathers block-scaled FP8 |
| `guard` | stops a call that would give wrong gradients, where the rest is not installed |
| `embedded` | imports the copy of these files that the library carries |

TE's files stay as they are. Only names in its imported modules are bound to wrappers.
The library's copy has another package name, so all imports here are relative.
"""

import functools
import sys
from pathlib import Path

from .. import _monitoring, _settings
from . import recognition


@functools.cache
def install() -> None:
    """Wrap the imported `transformer_engine.pytorch`, or else guard it."""
    from . import guard

    _monitoring.summarize_at_exit()
    if _settings.switch("TE_OVERLAP_PYTHON_LAYER") is False:
        return guard.install("te-overlap's Python layer is off. Unset TE_OVERLAP_PYTHON_LAYER")
    folder = Path(sys.modules["transformer_engine.pytorch"].__path__[0])
    if difference := recognition.difference(folder):
        cause = f"the Python layer stands aside, as it does not recognise this TE ({difference})."
        if _settings.switch("TE_OVERLAP_REQUIRE"):
            raise RuntimeError(
                f"te-overlap: TE_OVERLAP_REQUIRE is set, but: {cause} Set "
                "TE_OVERLAP_PYTHON_LAYER=0 to go on without it."
            )
        if _settings.is_first_rank():
            _settings.say(f"{cause} Every overlapped call needs the buffers' exact shape.")
        return guard.install("te-overlap's Python layer does not know this TE. Use 2.9 to 2.21")
    from . import block_fp8, buffers, fusible, modules

    buffers.install()
    block_fp8.install()
    modules.install()
    fusible.install()
    # The linears use private functions of autograd.
    torch_release = tuple(map(int, sys.modules["torch"].__version__.split(".")[:2]))
    if torch_release >= (2, 10) and recognition.has_known_linears(folder):
        from .linear import te

        te.install()
