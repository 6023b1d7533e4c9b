"""What this machine offers: its instruction set and the cores that the process may use."""

import math
import os
import platform
import subprocess
from functools import cache
from pathlib import Path

from iree import _runtime_libs

from turbine_te.errors import ArtifactError
from turbine_te.runtime.manifest import Manifest


def architecture() -> str:
    name = platform.machine().lower()
    return {"amd64": "x86_64", "arm64": "aarch64"}.get(name, name)


@cache
def cpu_features() -> dict[str, bool]:
    """Each feature that IREE can detect, by its LLVM name, and whether this CPU has it."""
    tool = Path(_runtime_libs.__file__).with_name("iree-cpuinfo")
    report = subprocess.run([tool], capture_output=True, text=True, check=True).stdout
    return {name: present == "1" for name, present in (line.split() for line in report.splitlines())}


def check_fit(manifest: Manifest) -> None:
    remedy = 'compile it again for this machine, with target="host" here or the name of this CPU'
    if manifest.architecture not in (None, architecture()):
        raise ArtifactError(
            f"the module was built for {manifest.architecture}, and this machine is {architecture()}", remedy=remedy
        )
    if missing := [name for name in manifest.cpu_features if not cpu_features().get(name, True)]:
        raise ArtifactError(
            f"the module needs CPU features that this machine lacks: {', '.join(missing)}", remedy=remedy
        )


def allowed_cores() -> int:
    """The physical cores in the process's affinity mask, capped by a container's CPU quota."""
    if not hasattr(os, "sched_getaffinity"):
        return os.cpu_count() or 1
    # Hyperthreads share one set of vector units, which a single thread of our kernels already fills.
    cores = {
        _read(f"/sys/devices/system/cpu/cpu{cpu}/topology/thread_siblings_list") or cpu
        for cpu in os.sched_getaffinity(0)
    }
    version_1 = " ".join(_read(f"/sys/fs/cgroup/cpu/cpu.cfs_{name}_us") for name in ("quota", "period"))
    quota, _, period = (_read("/sys/fs/cgroup/cpu.max") or version_1).partition(" ")
    return min(len(cores), math.ceil(int(quota) / int(period))) if quota.isdigit() else len(cores)


def _read(path: str) -> str:
    return Path(path).read_text().strip() if os.access(path, os.R_OK) else ""
