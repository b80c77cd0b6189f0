"""Linux's control groups, through which a container or a service gets its limits."""

from collections.abc import Iterator
from pathlib import Path
from typing import Literal


def control_groups(controller: str, root: Path) -> Iterator[tuple[Literal[1, 2], Path]]:
    """The version and folder of the process's group and of those above it, whose limits all hold.

    Some may not exist: a container often has its own group mounted at the top, under the host's name for it.
    """
    try:
        memberships = [line.split(":", 2) for line in (root / "proc/self/cgroup").read_text().splitlines()]
    except OSError:
        return
    for _, controllers, path in memberships:
        group = Path(path.lstrip("/"))
        for each in (group, *group.parents):
            if controllers == "":
                yield 2, root / "sys/fs/cgroup" / each
            elif controller in controllers.split(","):
                yield 1, root / "sys/fs/cgroup" / controller / each
