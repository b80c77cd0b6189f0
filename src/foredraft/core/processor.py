"""Which processor this is."""

import platform
from contextlib import suppress
from pathlib import Path


def processor_name() -> str:
    """Virtual machines often hide the product name, so the family and model numbers come with it."""
    with suppress(OSError, KeyError):
        lines = (line.partition(":") for line in Path("/proc/cpuinfo").read_text().splitlines())
        facts = {key.strip(): value.strip() for key, _, value in lines}
        return f"{facts['model name']} (family {facts['cpu family']}, model {facts['model']})"
    return platform.processor() or platform.machine()
