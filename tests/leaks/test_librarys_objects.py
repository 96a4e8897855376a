"""Loops that fill an object of a library's."""

import pytest

METRICS = """
    class Metric:
        def __init__(self): self.reset()
        def reset(self): self.predictions, self.targets = [], []
        def update(self, prediction, target):
            self.predictions.append(prediction * 2)
            self.targets.append(target * 2)
"""

TRANSFORMERS = """
    import numpy as np

    class Layer:
        def __init__(self): self.keys = np.ones(0)
        def update(self, keys): self.keys = np.concatenate([self.keys, keys])

    class Cache:
        def __init__(self): self.layers = [Layer() for _ in range(8)]
        def update(self, keys):
            for layer in self.layers:
                layer.update(keys)
"""


@pytest.fixture
def measure(suite):
    suite.write(METRICS, "site-packages/metrics.py")
    suite.write(TRANSFORMERS, "site-packages/transformers.py")
    return lambda: suite.measure(env={"PYTHONPATH": str(suite.path / "site-packages")})


def test_two_lists_of_one_object_are_one_finding(suite, measure):
    suite.write("""
        import metrics
        def test_it():
            metric = metrics.Metric()
            for _ in range(40):
                metric.update(np.ones(MiB, np.uint8), np.ones(MiB // 2, np.uint8))
    """)
    finding = measure().finding("accumulation")
    assert [each.partition("[")[0] for each in finding["holders"]] == [
        "local metric.predictions",
        "local metric.targets",
    ]
    assert finding["bytes"] == finding["frees"] and "metric.reset()" in finding["remedy"]


def test_a_kv_cache_is_a_fault_only_if_it_outlives_the_test(suite, measure):
    suite.write("""
        import transformers
        SHARED = transformers.Cache()
        def decode(cache):
            for _ in range(60):
                cache.update(np.ones(5_000))
        def test_own(): decode(transformers.Cache())
        def test_shared(): decode(SHARED)
    """)
    finding = measure().finding("accumulation")
    assert finding["subject"].endswith("test_shared") and "KV cache" in finding["remedy"]
