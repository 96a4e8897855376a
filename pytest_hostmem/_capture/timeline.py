"""A test's samples, thinned so that they stay few and keep every peak."""

from __future__ import annotations

from .._devices.backend import DeviceLevels
from .._host.poller import STEP
from .._model.records import Sample

_WORKING_LENGTH = 512


class Timeline:
    """Only changes are kept, each with the quiet sample before it."""

    __slots__ = ("_began", "_latest", "_samples")

    def __init__(self, began: float, host: int) -> None:
        self._began = began
        self._latest: tuple[int, DeviceLevels | None, int | None] = (host, None, None)
        self._samples: list[Sample] = []

    def add(
        self, time: float, still_until: float, host: int, device: DeviceLevels, children: int | None
    ) -> None:
        earlier_host, earlier_device, earlier_children = self._latest
        earlier_device = earlier_device or device
        if abs(host - earlier_host) < STEP and (device, children) == (earlier_device, earlier_children):
            self._latest = (earlier_host, device, children)
            return
        latest = self._samples[-1][0] if self._samples else -1.0
        if (quiet := max(still_until - self._began, 0.0)) > latest:
            self._samples.append((quiet, earlier_host, *earlier_device, earlier_children))
        self._samples.append((max(time - self._began, latest), host, *device, children))
        self._latest = (host, device, children)
        if len(self._samples) > _WORKING_LENGTH:
            self._samples = _thin(self._samples, _WORKING_LENGTH // 16)

    def end(self, time: float, host: int) -> None:
        """Adds a last sample, at the level where settling left the process."""
        _, device, children = self._latest
        if self._samples and device:
            self.add(time, time, host, device, children)

    def samples(self, duration: float) -> tuple[Sample, ...]:
        if not self._samples:
            return ()
        thinned = _thin(self._samples, 12 if duration < 1 else 48)
        return tuple((round(sample[0], 4), *sample[1:]) for sample in thinned)


def _thin(samples: list[Sample], spans: int) -> list[Sample]:
    """Keeps both ends, and in each span of time the lowest host sample and the highest of each kind."""
    if len(samples) <= 2 * spans:
        return samples
    width = (samples[-1][0] - samples[0][0]) / spans or 1.0
    groups: dict[int, list[int]] = {}
    for index, sample in enumerate(samples):
        groups.setdefault(int((sample[0] - samples[0][0]) / width), []).append(index)
    kept = {0, len(samples) - 1}
    for group in groups.values():
        kept.add(min(group, key=lambda index: samples[index][1]))
        for column in (1, 2, 3, 4):
            if len({samples[index][column] for index in group}) > 1:
                kept.add(max(group, key=lambda index: samples[index][column] or 0))
    return [samples[index] for index in sorted(kept)]
