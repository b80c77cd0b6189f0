"""What code costs, without a clock, and how hard to fuzz it."""

import os
import sys
import tracemalloc

from hypothesis import settings


def fuzzing(examples):
    """FOREDRAFT_FUZZ=100 runs 100 times the examples, and new ones each time."""
    factor = int(os.environ.get("FOREDRAFT_FUZZ", "0"))
    return settings(max_examples=examples * factor, derandomize=False) if factor else settings(max_examples=examples)


def peak_bytes(action):
    tracemalloc.start()
    try:
        action()
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


def work(action):
    """The bytes taken between one call or return and the next, summed, with one more for each of those events.

    So it grows with loops in Python, and with the copies and masks that a single call makes.
    """
    total = held = 0

    def count(frame, event, argument):
        nonlocal total, held
        now, peak = tracemalloc.get_traced_memory()
        total, held = total + 1 + max(0, peak - held), now
        tracemalloc.reset_peak()

    def profiled():
        sys.setprofile(count)
        try:
            action()
        finally:
            sys.setprofile(None)

    peak_bytes(profiled)
    return total
