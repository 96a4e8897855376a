"""The function names that decide a category. A name matches whichever library defines it."""

from __future__ import annotations

import fnmatch
import functools
import re
from collections.abc import Mapping, Sequence

# A name falls into the first category that has it.
_NAMES = {
    "readback": {
        "torch": "cpu numpy",
        "jax": "device_get copy_to_host_async",
        "cupy": "asnumpy",
        "onnxruntime": "copy_outputs_to_cpu",
        "ttnn": "to_torch from_device read_from_device copy_device_to_host_tensor",
        "helpers": """to_numpy to_host to_cpu copy_to_host readback read_back *_to_torch *_to_numpy *_to_host
            *_to_cpu *_from_device *_readback readback_* to_torch_* to_numpy_* from_device_* memcpy_dtoh*""",
    },
    "comparison": {
        "torch": "equal allclose isclose eq ne cosine_similarity gradcheck",
        "numpy": "array_equal array_equiv not_equal corrcoef",
        "scipy": "pearsonr",
        "pytest": "approx",
        "unittest": "assert*Equal* assertTrue assertFalse assert*Close*",
        "helpers": """assert_* comp_* check_* compare compare_* verify verify_* pcc *_pcc *_allclose all_close
            is_close""",
    },
    "copy": {
        "torch": """clone contiguous to type type_as float double half bfloat16 int long short char byte bool
            cuda pin_memory copy_ cat concat stack repeat repeat_interleave reshape flatten as_tensor tensor
            to_dense share_memory_""",
        "numpy": """copy copyto astype array asarray asanyarray ascontiguousarray asfortranarray concatenate vstack
            hstack dstack column_stack tile pad ravel tobytes tolist""",
        "jax": "device_put",
        "onnxruntime": "ortvalue_from_numpy bind_cpu_input",
        "ttnn": "from_torch to_device to_layout to_dtype to_memory_config typecast tilize untilize",
        "helpers": "deepcopy upload to_gpu *_to_device memcpy_htod*",
    },
    "input": {
        "torch": "rand randn randint randperm rand_like randn_like randint_like normal_ uniform_ random_ fill_",
        "numpy": """ones zeros empty full ones_like zeros_like empty_like full_like arange linspace eye identity
            random normal uniform standard_normal integers random_sample fromfile loadtxt""",
        "helpers": "bytearray urandom randbytes make_tensor make_input* gen_input* generate_input* create_input*",
    },
}

# A helper with such a name may run the whole test, so the copies and inputs in it keep their own category.
_CHECKS = "assert_* check_* compare compare_* verify verify_*"
_MEASURES = "*_pcc *_allclose"
_RUNS_THE_WORK = "assert_no_leak"  # and compares nothing

# Functions that only a readback runs, wherever they stand in a library's frames.
READBACK_FRAMES = {("jax", "__array__"), ("jax", "_value")}

# A layer's constructor makes its weights.
INPUT_FRAMES = {("torch", "__init__")}

# In an assert these belong to the check. Any other call there is the work under test, and keeps its own category.
ARITHMETIC = frozenset(
    """abs absolute fabs add sub subtract mul multiply div divide true_divide neg negative pow power square sqrt exp log
    max min amax amin nanmax nanmin maximum minimum sum nansum mean nanmean median std var prod norm dist round sign
    all any isnan isinf isfinite isin less less_equal greater greater_equal lt le gt ge logical_and logical_or
    logical_not logical_xor count_nonzero nonzero argmax argmin where diff unique sorted list set tuple""".split()  # noqa: SIM905
)


class Rules:
    def __init__(self, extra: Mapping[str, Sequence[str]]) -> None:
        """`extra` has the user's globs by category, which win over the built-in ones."""
        self._extra = {category: _compile(globs) for category, globs in extra.items() if globs}
        self.category = functools.lru_cache(maxsize=4096)(self._category)

    def configured(self, name: str) -> str | None:
        return _first_match(self._extra, name) if self._extra else None

    def only_checks(self, name: str) -> bool:
        """Whether the name says that something is checked, and not by which measure."""
        return not self.configured(name) and _is_a_check(name.rpartition(".")[2].lstrip("_"))

    def _category(self, name: str) -> str | None:
        """`name` may be dotted: globs are tried on all of it and on its last part."""
        last = name.rpartition(".")[2].lstrip("_")
        return self.configured(name) or (None if last == _RUNS_THE_WORK else _first_match(_built_in(), last))


def _is_a_check(name: str) -> bool:
    return bool(_compile(_CHECKS.split()).match(name)) and not _compile(_MEASURES.split()).match(name)


@functools.cache
def _built_in() -> dict[str, re.Pattern[str]]:
    return {category: _compile(" ".join(names.values()).split()) for category, names in _NAMES.items()}


def _compile(globs: Sequence[str]) -> re.Pattern[str]:
    return re.compile("|".join(map(fnmatch.translate, globs)))


def _first_match(patterns: dict[str, re.Pattern[str]], name: str) -> str | None:
    last = name.rpartition(".")[2]
    return next(
        (key for key, pattern in patterns.items() if pattern.match(name) or pattern.match(last)), None
    )
