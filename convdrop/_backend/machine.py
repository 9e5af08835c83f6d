"""What Linux says of this process: its cores, its CPU quota, and whether it is a fork. `root` stands for `/`."""

import math
import os
import re
from collections.abc import Iterable, Iterator
from pathlib import Path, PurePosixPath

ROOT = Path("/")
_FORKED_WITHOUT_EXEC = 0x40  # PF_FORKNOEXEC


def _read(path: Path) -> str:
    """Empty if the file is missing or hidden."""
    try:
        return os.fsdecode(path.read_bytes())
    except OSError:
        return ""


def count_cores(cpus: Iterable[int], root: Path = ROOT) -> int:
    """The hardware threads of one core count once. They share its FMA units, and PyTorch counts them so too."""
    folder = root / "sys/devices/system/cpu"
    return len({_read(folder / f"cpu{cpu}/topology/thread_siblings_list") or cpu for cpu in cpus})


def is_fork(root: Path = ROOT) -> bool | None:
    """Whether this process runs a copy of its parent's memory. None if the system does not say."""
    # The command's name comes before the flags, and may hold spaces and brackets.
    fields = _read(root / "proc/self/stat").rpartition(")")[2].split()
    # A sandbox that emulates Linux may give 0 for every process.
    flags = int(fields[6]) if len(fields) > 6 else 0
    return bool(flags & _FORKED_WITHOUT_EXEC) if flags else None


def cpu_quota(root: Path = ROOT) -> int | None:
    """The CPUs' worth of time that the tightest cgroup around this process allows, rounded up."""
    # A container's own limit lies at the usual mount points, even where /proc is hidden.
    folders = {root / "sys/fs/cgroup", root / "sys/fs/cgroup/cpu", *_enclosing_cgroups(root)}
    return min(filter(None, map(_quota_of, folders)), default=None)


def _quota_of(cgroup: Path) -> int | None:
    v1 = f"{_read(cgroup / 'cpu.cfs_quota_us')} {_read(cgroup / 'cpu.cfs_period_us')}"
    try:
        quota, period = map(int, (_read(cgroup / "cpu.max") or v1).split())
    except ValueError:
        return None
    return math.ceil(quota / period) if quota > 0 and period > 0 else None


def _enclosing_cgroups(root: Path) -> Iterator[Path]:
    """The folders of this process's cgroups and of their visible ancestors, under v2 and under v1's CPU controller."""
    own = {}
    for controllers, path in re.findall(r"^\d+:([^:]*):(.*)$", _read(root / "proc/self/cgroup"), re.MULTILINE):
        if not controllers or "cpu" in controllers.split(","):
            own["cgroup" if controllers else "cgroup2"] = PurePosixPath(path)
    for kind, mounted, mount_point in _cgroup_mounts(root):
        # A mount may show only a subtree, and a path that leaves a cgroup namespace starts with "/..".
        if kind in own and own[kind].is_relative_to(mounted):
            below = own[kind].relative_to(mounted)
            if ".." not in below.parts:
                yield from (root / mount_point.lstrip("/") / level for level in (below, *below.parents))


def _cgroup_mounts(root: Path) -> Iterator[tuple[str, str, str]]:
    """The file system's type, the cgroup that is mounted, and where."""
    pattern = r"^\S+ \S+ \S+ (\S+) (\S+) .* - (cgroup2?) \S* (\S+)$"
    for mounted, mount_point, kind, options in re.findall(pattern, _read(root / "proc/self/mountinfo"), re.MULTILINE):
        if kind == "cgroup2" or "cpu" in options.split(","):
            yield kind, _unescaped(mounted), _unescaped(mount_point)


def _unescaped(path: str) -> str:
    """mountinfo writes spaces and backslashes in octal."""
    return re.sub(r"\\([0-7]{3})", lambda escape: chr(int(escape[1], 8)), path)
