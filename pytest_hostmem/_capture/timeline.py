"""A test's samples, thinned so that they stay few and keep every peak."""

from __future__ import annotations

from .._model.records import Sample

_WORKING_LENGTH = 512


class Timeline:
    def __init__(self) -> None:
        self._samples: list[Sample] = []

    def add(self, sample: Sample) -> None:
        self._samples.append(sample)
        if len(self._samples) > _WORKING_LENGTH:
            self._samples = _thin(self._samples, _WORKING_LENGTH // 16)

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
