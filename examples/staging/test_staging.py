"""A channel that regrows its staging buffer for each larger message. Nothing leaks, and still it thrashes.

pytest --hostmem examples/staging          # the fault
FIX=1 pytest --hostmem examples/staging    # the fix
"""

import os

import numpy as np
import pytest

MiB = 2**20


class Channel:
    def __init__(self, capacity):
        self.staging = np.empty(capacity, dtype=np.uint8)

    def echo(self, message):
        if self.staging.size < message.size:
            self.staging = np.empty(message.size, dtype=np.uint8)
        self.staging[: message.size] = message
        return self.staging[: message.size]


@pytest.mark.hostmem(reallocations=2)
@pytest.mark.parametrize("largest", [16 * MiB, 24 * MiB], ids=["16MiB", "24MiB"])
def test_echo(largest):
    payload = np.full(largest, 7, dtype=np.uint8)
    channel = Channel(largest if os.environ.get("FIX") else 0)
    for size in range(MiB, largest + 1, MiB):
        assert channel.echo(payload[:size])[-1] == 7
