"""Builds what the wheel carries: the `te-overlap` program, and a library for each layout of TE.

The libraries are compiled against the headers of the releases below, which cpp/fetch-te downloads.
TE_OVERLAP_WHEEL_TE may instead list `transformer_engine` directories, separated by colons.
"""

import os
import re
import shutil
import subprocess
import sysconfig
import tempfile
from pathlib import Path
from typing import Any

from hatchling.builders.hooks.plugin.interface import BuildHookInterface

RELEASES = ("2.9.0", "2.21.0")


def run(*command: str | Path) -> None:
    subprocess.run(command, check=True)


class NativeBuild(BuildHookInterface):
    def initialize(self, version: str, build_data: dict[str, Any]) -> None:
        if version == "editable":
            raise RuntimeError("te-overlap has no editable install. Leave out -e.")
        if not shutil.which("cargo"):
            raise RuntimeError("te-overlap: cargo was not found. Install Rust 1.88 or later.")
        root = Path(self.root)
        target = Path(os.environ.get("CARGO_TARGET_DIR", root / "target")).absolute()
        self.scratch = tempfile.TemporaryDirectory(prefix="te-overlap-wheel-")
        scratch = Path(self.scratch.name)

        files = {"bin/te-overlap": build_program(root, target)}
        for number, te in enumerate(te_directories(root)):
            layout, library = build_library(root, target, te, scratch / f"build-{number}")
            files[f"lib/layout-{layout.lower()}/libte_overlap.so"] = library
        for name, built in files.items():
            stripped = scratch / name.replace("/", "-")
            run("strip", "--strip-unneeded", "-o", stripped, built)
            build_data["force_include"][str(stripped)] = f"te_overlap/{name}"

        platform = re.sub(r"\W", "_", sysconfig.get_platform())
        build_data.update(pure_python=False, tag=f"py3-none-{platform}")

    def finalize(self, version: str, build_data: dict[str, Any], artifact_path: str) -> None:
        self.scratch.cleanup()


def te_directories(root: Path) -> list[Path]:
    if listed := os.environ.get("TE_OVERLAP_WHEEL_TE"):
        return [Path(directory).absolute() for directory in listed.split(":")]
    for release in RELEASES:
        run(root / "cpp/fetch-te", release)
    return [root / f".deps/te-{release}/transformer_engine" for release in RELEASES]


def build_program(root: Path, target: Path) -> Path:
    places = (f"--manifest-path={root / 'Cargo.toml'}", f"--target-dir={target}")
    run("cargo", "build", "--release", "--locked", "--package=te-overlap-cli", *places)
    return target / "release/te-overlap"


def build_library(root: Path, target: Path, te: Path, build: Path) -> tuple[str, Path]:
    """The layout of `te`, and a library for it."""
    options = (f"-DTE_OVERLAP_TE_DIR={te}", f"-DTE_OVERLAP_CARGO_TARGET_DIR={target}")
    run("cmake", "-S", root, "-B", build, "-GNinja", "-DCMAKE_SKIP_RPATH=ON", *options)
    run("cmake", "--build", build, "--target", "te_overlap")
    cache = (build / "CMakeCache.txt").read_text()
    (layout,) = re.findall(r"^TE_OVERLAP_LAYOUT:INTERNAL=(\w+)$", cache, re.MULTILINE)
    return layout, build / "libte_overlap.so"
