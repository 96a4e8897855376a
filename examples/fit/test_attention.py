"""A sweep in which two large cases at once take more memory than there is, here 512 MiB.

pytest -n2 --hostmem examples/fit             # the fault: see the run's peak
hostmem plan --memory 512MiB                  # what would fit
pytest -n2 --hostmem-fit=512MiB examples/fit  # the fix: large cases take turns
"""

import numpy as np
import pytest

from pytest_hostmem import nbytes


def attention(queries, keys, values):
    scores = queries @ keys.T
    scores -= scores.max(axis=1, keepdims=True)
    np.exp(scores, out=scores)
    scores /= scores.sum(axis=1, keepdims=True)
    return scores @ values


@pytest.mark.hostmem(expected=lambda tokens: nbytes((tokens, tokens), np.float32))
@pytest.mark.parametrize("tokens", [1024, 2048, 8192])
@pytest.mark.parametrize("seed", range(4))
def test_attention(tokens, seed):
    queries, keys = np.random.default_rng(seed).random((2, tokens, 32), dtype=np.float32)
    values = np.ones((tokens, 32), np.float32)
    assert np.allclose(attention(queries, keys, values), 1, atol=1e-3)
