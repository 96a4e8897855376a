import os

import pytest

from pytest_hostmem._host import launcher

BATCH = {"SLURM_JOB_ID": "7", "SLURM_NTASKS": "4", "SLURM_PROCID": "0"}
STEP = BATCH | {"SLURM_STEP_ID": "1", "SLURM_STEP_NUM_TASKS": "4"}


@pytest.mark.parametrize(
    ("environment", "rank"),
    [
        ({}, None),
        (BATCH, None),
        (STEP, 0),
        (STEP | {"SLURM_PROCID": "3"}, 3),
        (STEP | {"SLURM_STEP_NUM_TASKS": "1"}, None),
        (STEP | {"SLURM_PTY_PORT": "40000"}, None),
        (STEP | {"SLURM_STEP_ID": "4294967290"}, None),
        (STEP | {"RANK": "9", "WORLD_SIZE": "16"}, 9),
        (BATCH | {"PMI_RANK": "1", "PMI_SIZE": "2"}, 1),
        ({"PMIX_RANK": "2"}, 2),
        ({"RANK": "²", "WORLD_SIZE": "4"}, None),
    ],
)
def test_only_one_of_several_processes_has_a_rank(monkeypatch, environment, rank):
    monkeypatch.setattr(os, "environ", environment)
    assert launcher.rank() == rank


def test_the_ranks_of_a_step_share_an_id_also_under_torchrun(monkeypatch):
    def launch_id(**variables):
        monkeypatch.setattr(os, "environ", STEP | variables)
        return launcher.launch_id()

    assert launch_id() == launch_id(SLURM_PROCID="3", TORCHELASTIC_RUN_ID="none") == "slurm-7-1"
    assert launch_id(SLURM_STEP_ID="2") == "slurm-7-2"
