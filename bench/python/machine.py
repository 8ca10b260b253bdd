"""Tells the benchmark what it must know before real layers start, in one reply like a worker's.

It imports neither PyTorch nor TE, which takes half a minute.

    machine.py [--find-library] [--ub-cfgs=FILE]
"""

import argparse
import ctypes
import importlib.util
import json
import sys
from typing import Any

# Each module that the workers import, and its name for pip.
_PACKAGES = {
    "torch": "torch",
    "transformer_engine": "transformer-engine[pytorch]",
    "megatron.core": "megatron-core",
    "te_overlap": "te-overlap",
}
# The driver's numbers for these attributes of a GPU.
_COMPUTE_MODE, _MAJOR, _MINOR = 20, 75, 76


def _is_installed(module: str) -> bool:
    try:
        return importlib.util.find_spec(module) is not None
    except ModuleNotFoundError:  # Its parent is missing.
        return False


def _require(packages: dict[str, str]) -> None:
    if missing := [name for module, name in packages.items() if not _is_installed(module)]:
        raise RuntimeError(
            f"{sys.executable} lacks {', '.join(missing)}. Install what is missing with pip, or "
            "name the Python that you train with in --python"
        )


def _library() -> str:
    from te_overlap import _command

    if library := _command.checked_library(None):
        return library
    raise RuntimeError("te-overlap is built into this TE, and the comparison needs a stock TE")


def _ub_cfgs(path: str) -> Any:
    """Read as Megatron reads it."""
    _require({"yaml": "pyyaml"})
    yaml = importlib.import_module("yaml")
    try:
        with open(path, "rb") as file:
            return json.loads(json.dumps(yaml.safe_load(file), allow_nan=False))
    except (OSError, TypeError, ValueError, yaml.YAMLError) as error:
        raise RuntimeError(f"cannot read {path}: {error}") from None


def _gpus() -> dict[str, Any]:
    try:
        driver = ctypes.CDLL("libcuda.so.1")
    except OSError as error:
        raise RuntimeError(f"NVIDIA's driver is missing: {error}") from None

    def ask(function: str, *arguments: int) -> int:
        answer = ctypes.c_int()
        if status := driver.cuInit(0) or driver[function](ctypes.byref(answer), *arguments):
            raise RuntimeError(f"no GPU answers (CUDA error {status}); run `te-overlap doctor`")
        return answer.value

    gpus = [ask("cuDeviceGet", index) for index in range(ask("cuDeviceGetCount"))]
    modes, majors, minors = (
        [ask("cuDeviceGetAttribute", attribute, gpu) for gpu in gpus]
        for attribute in (_COMPUTE_MODE, _MAJOR, _MINOR)
    )
    lacks_fp8 = any(capability < (8, 9) for capability in zip(majors, minors, strict=True))
    return {"gpus": len(gpus), "is_exclusive": any(modes), "lacks_fp8": lacks_fp8}


def _examine(finds_library: bool, ub_cfgs: str | None) -> dict[str, Any]:
    _require(_PACKAGES)
    reply = {"ub_cfgs": _ub_cfgs(ub_cfgs)} if ub_cfgs else {}
    return reply | ({"library": _library()} if finds_library else {}) | _gpus()


def main() -> None:
    parser = argparse.ArgumentParser()
    parser.add_argument("--find-library", action="store_true")
    parser.add_argument("--ub-cfgs")
    args = parser.parse_args()
    try:
        reply = _examine(args.find_library, args.ub_cfgs)
    except RuntimeError as error:
        reply = {"problem": str(error).removeprefix("te-overlap: ")}
    print(json.dumps(reply))


if __name__ == "__main__":
    main()
