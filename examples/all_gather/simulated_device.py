"""A stand-in for an accelerator. Its memory is a temporary file, and so lies outside this process."""

import tempfile

import numpy as np


class DeviceTensor:
    def __init__(self, memory, shape, dtype):
        self._memory = memory
        self._shape = shape
        self._dtype = dtype

    def to_numpy(self):
        self._memory.seek(0)
        return np.fromfile(self._memory, self._dtype).reshape(self._shape)


class Mesh:
    def __init__(self, num_devices):
        self.num_devices = num_devices
        self._memories = []

    def all_gather(self, host, *, lossy=False):
        """Gives each device one shard of `host`, and leaves the whole tensor on every device."""
        shards = np.array_split(host, self.num_devices)
        return [self._gather(shards, host.shape, lossy) for _ in range(self.num_devices)]

    def _gather(self, shards, shape, lossy):
        memory = tempfile.TemporaryFile()  # noqa: SIM115 (it lives until the mesh is closed)
        self._memories.append(memory)
        for shard in shards:
            for rows in np.array_split(shard, 16):
                # A lossy link drops the lowest bits of each value.
                memory.write((rows.view(np.uint16) & 0xFFFC).data if lossy else rows.data)
        memory.flush()
        return DeviceTensor(memory, shape, shards[0].dtype)

    def close(self):
        for memory in self._memories:
            memory.close()
