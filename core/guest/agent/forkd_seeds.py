"""Gives a child's random generators seeds of their own."""

import os
import random
import sys

TWISTER_WORDS = 624


def reseed() -> None:
    """Draw new seeds from the kernel, which the agent has reseeded already."""
    random.seed()
    numpy_random = sys.modules.get("numpy.random")
    if numpy_random is not None:
        try:
            # Setting the whole state runs a fraction of the code that seed() does.
            key = memoryview(os.urandom(4 * TWISTER_WORDS)).cast("I")
            numpy_random.set_state(("MT19937", key, TWISTER_WORDS, 0, 0.0))
        except (TypeError, ValueError):  # another generator was put in its place
            numpy_random.seed()
    torch = sys.modules.get("torch")
    if torch is not None:
        torch.manual_seed(int.from_bytes(os.urandom(8), "little"))
