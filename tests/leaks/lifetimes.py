"""Runs made of births and deaths."""

from harness import MiB
from records import case

from pytest_hostmem._leaks.final import with_final_figures
from pytest_hostmem._model.holder import Holder
from pytest_hostmem._model.lifetimes import AllocationSite, Cohort, Death, Lifetimes
from pytest_hostmem._model.place import NativeFunction, Part, Site
from pytest_hostmem._model.records import Kept, Policy, Run, ScopeRecord
from pytest_hostmem._report.judging import judge


class Story:
    """What one process does, window by window. Sizes are MiB."""

    def __init__(self, worker=None):
        self.worker = worker
        self.epoch = 0
        self._tests, self._scopes, self._sites, self._cohorts, self._deaths = [], [], [], [], []
        self._level = 100 * MiB

    def site(self, holder=None, *, native=None, owner="user", **fields):
        number = len(self._sites)
        beneath = (Part(1, native=NativeFunction(*native)),) if native else ()
        defaults = {
            "call": number,
            "path": number,
            "origin": Site("compute", 1, "t.py", number + 1, "make()", beneath=beneath),
            "cause": "live" if holder else "native",
            "holders": (Holder(f"{holder}[0]", holder, 1, owner=owner),) if holder else (),
        }
        self._sites.append(AllocationSite(number, **defaults | fields))
        return number

    def test(self, name, **fields):
        self.epoch += 2
        defaults = {"kept": Kept(), "epoch": self.epoch, "worker": self.worker, "host_start": self._level}
        self._tests.append(case(name, **defaults | fields))

    def cases(self, count, name="t", **fields):
        for n in range(count):
            self.test(f"{name}[{n}]", **fields)
            yield n

    def setup(self, name, scope="module"):
        """For the latest test."""
        self.epoch += 2
        asker = (self._tests[-1].nodeid,)
        self._scopes.append(ScopeRecord(name, scope, self.worker, requested_by=asker, epoch=self.epoch))

    def keep(self, site, size, **fields):
        self._cohorts.append(Cohort(site, self.epoch, round(size * MiB), **fields))
        self._level += self._cohorts[-1].bytes
        return self._cohorts[-1]

    def free(self, cohort, by="program", share=1):
        died_in = self.epoch + (by == "teardown")
        self._deaths.append(Death(cohort.site, cohort.born_in, died_in, round(cohort.bytes * share), by))
        self._level -= self._deaths[-1].bytes

    def run(self):
        lifetimes = Lifetimes(self.worker, tuple(self._sites), tuple(self._cohorts), tuple(self._deaths))
        return Run(tests=tuple(self._tests), scopes=tuple(self._scopes), lifetimes=(lifetimes,))


def told(*stories, strict=True):
    runs = [story.run() for story in stories]
    parts = {name: sum((getattr(run, name) for run in runs), ()) for name in ("tests", "scopes", "lifetimes")}
    return judge(with_final_figures(Run(policy=Policy(strict=strict), **parts)))


def verdicts(*stories):
    """For each finding its subject without the file, its MiB in all, and whether it fails a strict run."""
    run = told(*stories)
    assert run.warnings == ()
    return [(f.subject.rpartition("::")[2], round(f.total / MiB, 1), f.failed) for f in run.findings]
