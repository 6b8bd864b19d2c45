"""Compile the optional kernel, once for each instruction set. Without it eqopt is pure Python.

`CXX` and `CXXFLAGS` are honoured. With `EQOPT_REQUIRE_KERNEL=1`, a failure is an error.
"""

import os
import platform
import shlex
import subprocess
import sysconfig
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from hatchling.builders.hooks.plugin.interface import BuildHookInterface

FOLDER = Path(__file__).parent / "src" / "eqopt" / "_kernel"
FLAGS = "-std=c++17 -O2 -shared -fPIC -fvisibility=hidden -Wall -Wextra"
FLAGS += " -fno-math-errno -ffp-contract=off"
X86 = {"sse2": "", "avx2": "-mavx2", "avx512": "-mavx512f -mavx512bw -mavx512dq"}
INSTRUCTION_SETS = {"x86_64": X86}  # on any other processor it is not known to beat XLA


def build(folder: Path) -> list[Path]:
    def library(name: str, flags: str) -> Path:
        path = folder / f"kernel-{name}.so"
        # A running program may have the old file mapped, so it is replaced, not rewritten.
        draft = folder / f"draft-{os.getpid()}-{name}.so"
        command = f"{os.environ.get('CXX', 'c++')} {FLAGS} {flags} {os.environ.get('CXXFLAGS', '')}"
        subprocess.run([*shlex.split(command), FOLDER / "kernel.cc", "-o", draft], check=True)
        return draft.replace(path)

    sets = INSTRUCTION_SETS[platform.machine()]
    with ThreadPoolExecutor() as pool:
        return list(pool.map(library, sets, sets.values()))


class KernelHook(BuildHookInterface):
    def initialize(self, version: str, build_data: dict) -> None:
        self._scratch = tempfile.TemporaryDirectory()
        try:
            libraries = build(FOLDER if version == "editable" else Path(self._scratch.name))
        except (KeyError, OSError, subprocess.CalledProcessError) as error:
            if os.environ.get("EQOPT_REQUIRE_KERNEL") == "1":
                raise
            self.app.display_warning(f"Building eqopt without its kernel: {error!r}")
            return
        if version != "editable":
            build_data["force_include"] |= {str(x): f"eqopt/_kernel/{x.name}" for x in libraries}
            # The kernel knows nothing of Python, so one wheel serves every version.
            system = sysconfig.get_platform().replace("-", "_").replace(".", "_")
            build_data |= {"pure_python": False, "tag": f"py3-none-{system}"}

    def finalize(self, version: str, build_data: dict, artifact_path: str) -> None:
        self._scratch.cleanup()
