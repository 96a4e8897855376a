"""A card's memory in the host's terms, so that the same history, models and ledger serve it."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace

from .._model.records import Run, TestRecord
from .policy import HEADROOM

RAN_OUT = "ran_out"  # the source of a prediction that is only a lower bound


def on_gpu(test: TestRecord) -> TestRecord:
    """The test with its GPU's peak as its peak. If NVML cannot find the process, only its tensors' peak is known."""
    peak = max(test.gpu_peak or 0, test.device.gpu_live_peak if test.device else 0)
    return replace(test, peak=peak, peak_warmup=0, children_peak=None, expected=None)


def runs_on_gpu(runs: Mapping[str, Run]) -> dict[str, Run]:
    """The runs in the GPU's terms. Tests that ran out are a separate source, since their full need is unknown."""
    ran_out = {
        test.nodeid: replace(own, peak=(own.peak or 0) + max(_refused(test), 2 * HEADROOM))
        for run in runs.values()
        for test in run.tests
        if test.ran_out_of == "gpu" and (own := on_gpu(test))
    }
    return {RAN_OUT: Run(tests=tuple(ran_out.values()))} | {
        name: _run_on_gpu(run) for name, run in runs.items()
    }


def _refused(test: TestRecord) -> int:
    return test.full_card.refusal.requested if test.full_card and test.full_card.refusal else 0


def _run_on_gpu(run: Run) -> Run:
    stopped = (
        replace(each, source="journal", predicted=max(each.predicted, each.room + HEADROOM))
        if each.source == RAN_OUT and each.room is not None
        else each
        for each in run.admissions
        if each.memory == "gpu"
    )
    return Run(
        tests=tuple(on_gpu(test) for test in run.tests if test.ran_out_of != "gpu"),
        scopes=tuple(replace(s, peak=s.gpu_peak, retained=s.gpu_peak, warmup=0) for s in run.scopes),
        admissions=tuple(replace(each, memory="host") for each in stopped),
        policy=run.policy,
    )
