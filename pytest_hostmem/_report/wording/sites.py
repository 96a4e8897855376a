"""The table of a peak's sites with what lies beneath them, and the advice for each category."""

from __future__ import annotations

import collections
import re
from collections.abc import Sequence

from ..._model.place import (
    Blocks,
    NativeFunction,
    Part,
    Site,
    is_inside_a_library,
    large_holes_in,
    small_holes_in,
)
from ..._model.sizes import format_size
from ..text import printable, shortened
from .words import native_name

BENEATH = "    - "  # how the lines under a site begin, so that a short summary can leave them out

_MOST_SITES = 6
_SMALLEST_SITE = 0.02  # of the whole
_MOST_PARTS = 5  # in one table
_SMALLEST_PART = 0.08  # of the whole
_MOST_FRAMES = 3
_MOST_SIZES = 2
_SMALLEST_TOP_SITE = 0.1  # of the whole
_SHORTEST_PLACE = 22  # characters; a file's name is cut down to this before its code is

# Python's tag in the name of an extension, and the hash and version that a wheel gives a library that it bundles.
_BUILD_TAG = re.compile(r"\.(cpython-[^.]+|abi3)(?=\.so)|-[0-9a-f]{8}\b.*(?=\.so)")
_NUMPYS_CORE = (
    "_multiarray_umath"  # it makes every array, and its functions say no more than the Python above
)
_TORCH = "libtorch"
# The layers through which torch dispatches an operator. Its profiler calls them all aten::NAME.
_TORCHS_DISPATCH = re.compile(r"^(at::wrapper_[A-Za-z]+_|torch::autograd::(VariableType::|THPVariable_))")

_WITHOUT_A_LINE = {"allocator": "(free heap that stayed resident)", "unattributed": "(no line is known)"}

FRAGMENTATION_REMEDY = (
    "Small blocks that live on lie between large ones that were freed, so the heap cannot reuse or return the holes. "
    "Write results into one preallocated array, or set MALLOC_MMAP_THRESHOLD_=131072."
)
_FEWER_HEAPS = "malloc keeps the small blocks that were freed. If threads made them, set MALLOC_ARENA_MAX=1."
IN_PIECES = "Work in pieces or in place (out=...)."
_LESS_FOR_THE_CALL = (
    "The library's own code takes the memory. Give this call less data or one piece at a time."
)
_FEWER_OBJECTS = (
    "It is many small objects. Make and use them one at a time, or keep their values in one array."
)
_ADVICE = {
    "readback": "Read back one piece at a time, and drop each piece once it is checked.",
    "copy": "Make the data in its final dtype and layout, or `del` the original once it is copied.",
    "input": "Share or shrink the inputs.",
    "allocator": FRAGMENTATION_REMEDY,
}
# By the record's `attribution`.
_UNATTRIBUTED = {
    "tracker": "No tracked block explains it. --hostmem-trace=all sees every allocation, and may place it.",
    "memray": "No allocation explains it: look for shared memory, threads' stacks, or a library's own pool.",
}
_UNSAMPLED = "No tracker ran, and no sample saw it rise. --hostmem-trace=all sees every allocation."


def site_table(sites: Sequence[Site], total: int) -> list[str]:
    shown = [site for site in sites if site.bytes >= _SMALLEST_SITE * total][:_MOST_SITES]
    beneath = [_as_told(site) for site in shown]
    parts = [part for own in beneath for part in own if part.bytes >= _SMALLEST_PART * total]
    telling = {id(part) for part in sorted(parts, key=lambda part: -part.bytes)[:_MOST_PARTS]}
    width = max((len(site.category) for site in shown), default=0)
    rows = []
    for site, own in zip(shown, beneath, strict=True):
        share = f"{site.category:<{width}} {format_size(site.bytes):>8} {site.bytes / max(total, 1):>4.0%}"
        function = site.function and not _already_named(site) and f"in {site.function}"
        cells = (share, site.place, site.code, function, site.approximate and "(approximate)")
        rows.append("  " + "  ".join(str(cell) for cell in cells if cell))
        rows += [_beneath(part) for part in own if id(part) in telling]
    return rows


def first_beneath(site: Site) -> str | None:
    """The function in which most of the site was allocated, if that says more than the site's own row."""
    frames = site.beneath[0].frames if site.beneath else ()
    return frames[0] if frames and not f".{site.function}".endswith(f".{frames[0]}") else None


def top_sites(sites: Sequence[Site], most: int) -> list[Site]:
    least = _SMALLEST_TOP_SITE * sum(site.bytes for site in sites)
    return [*sites[:1], *(site for site in sites[1:most] if site.bytes >= least)]


def site_in_brief(site: Site, room: int) -> str:
    """Its category, line and code in one row. The code is what people know it by, so that is cut last."""
    category = printable(f"{site.category:<10}  ")
    if site.place is None:
        return (category + printable(site.code or _WITHOUT_A_LINE.get(site.category, ""))).rstrip()
    mark = " (approximate)" * site.approximate
    place, code = printable(str(site.place)), printable(site.code or "")
    room -= len(category) + 2 + len(mark)
    if len(place) + len(code) > room:
        place = shortened(place.rpartition("/")[2], max(room - len(code), _SHORTEST_PLACE))
    if site.function and not _already_named(site):
        longer = f"{code}  in {printable(site.function)}"
        code = longer if len(place) + len(longer) <= room else code
    return f"{category}{place}  {shortened(code, max(room - len(place), _SHORTEST_PLACE))}".rstrip() + mark


def _already_named(site: Site) -> bool:
    return f"{(site.function or '').rpartition('.')[2]}(" in (site.code or "")


def _as_told(site: Site) -> list[Part]:
    """The site's parts without what its own row says. Parts that then read alike are merged."""
    alike = collections.defaultdict(list)
    for part in site.beneath:
        alike[tuple(_telling_frames(site, part)), _telling_native(site, part)].append(part)
    parts = [
        Part(sum(part.bytes for part in own), *path, _blocks_together(own)) for path, own in alike.items()
    ]
    telling = [part for part in parts if part.frames or part.native or _blocks_tell(site, part.blocks)]
    return sorted(telling, key=lambda part: -part.bytes)


def _blocks_together(parts: Sequence[Part]) -> tuple[Blocks, ...]:
    counts: collections.Counter[tuple[int, str | None]] = collections.Counter()
    for part in parts:
        counts.update({(each.size, each.explained): each.count for each in part.blocks})
    blocks = (Blocks(count, size, explained) for (size, explained), count in counts.items())
    return tuple(sorted(blocks, key=lambda each: -each.count * each.size))


def _blocks_tell(site: Site, blocks: Sequence[Blocks]) -> bool:
    """Whether the blocks add anything to the row. One block of the site's own size does not."""
    return [blocks_text(each) for each in blocks] not in ([], [f"1 × {format_size(site.bytes)}"])


def _beneath(part: Part) -> str:
    """Such as `4 × 128 MiB (8 bytes × shape)  in GPT2MLP.forward > at::native::gelu (libtorch_cpu.so)`."""
    calls = [*part.frames, native_name(part.native)] if part.native else part.frames
    blocks = part.blocks[:_MOST_SIZES]
    size = ", ".join(map(blocks_text, blocks))
    # Blocks are given as they were requested, and a part's bytes are what was resident.
    requested = sum(each.count * each.size for each in blocks)
    if format_size(requested) != format_size(part.bytes):
        link = " out of " if requested > part.bytes else ", including "
        size = format_size(part.bytes) + (link + size if size else "")
    return BENEATH + size + (f"  in {' > '.join(calls)}" if calls else "")


def _telling_frames(site: Site, part: Part) -> list[str]:
    """The part's frames, without the function that the site's row names, and without `relu` beneath `ReLU.forward`."""
    return [
        frame
        for above, frame in zip(("", *part.frames), part.frames, strict=False)
        if (above or not f".{site.function}".endswith(f".{frame}"))
        and _bare(frame) != _bare(above.removesuffix(".forward"))
    ][-_MOST_FRAMES:]


def _telling_native(site: Site, part: Part) -> NativeFunction | None:
    if part.native is None or part.native.library.startswith(_NUMPYS_CORE):
        return None
    native = plain_native(part.native)
    if native.library.startswith(_TORCH) and (function := native.function):
        is_the_lines_result = not part.frames and len(site.beneath) == 1
        if is_the_lines_result or _bare(function) in map(_bare, (site.function or "", *part.frames[-1:])):
            return None
    return native


def plain_native(native: NativeFunction) -> NativeFunction:
    library, function = _BUILD_TAG.sub("", native.library), native.function
    if library.startswith(_TORCH) and function:
        function = _TORCHS_DISPATCH.sub("aten::", function)
    return NativeFunction(library, function)


def _bare(function: str) -> str:
    return re.split(r"[.:]", function)[-1].replace("_", "").lower()


def blocks_text(blocks: Blocks) -> str:
    explained = f" ({blocks.explained})" if blocks.explained else ""
    return f"{blocks.count:,} × {format_size(blocks.size)}{explained}"


def advice(category: str, sites: Sequence[Site], attribution: str | None) -> str:
    if category == "unattributed":
        return _UNATTRIBUTED.get(attribution or "", _UNSAMPLED)
    if category == "allocator" and small_holes_in(sites) > large_holes_in(sites):
        return _FEWER_HEAPS
    if category in _ADVICE:
        return _ADVICE[category]
    own = [site for site in sites if site.category == category]
    if category != "comparison":
        on_the_line = [site for site in own if (site.file, site.line) == (own[0].file, own[0].line)]
        if _are_small_objects(on_the_line):
            return _FEWER_OBJECTS
        return _LESS_FOR_THE_CALL if own and is_inside_a_library(own[0]) else IN_PIECES
    text = f"{own[0].code} {own[0].function}".lower() if own else ""
    correlates = any(word in text for word in ("pcc", "corr", "pearson"))
    return f"Compare in chunks: pytest_hostmem.compare.{'assert_pcc' if correlates else 'assert_close'}"


def _are_small_objects(sites: Sequence[Site]) -> bool:
    """Whether most of them is neither large blocks nor a native library's. An approximate site shows no blocks."""
    otherwise = sum(
        part.bytes if part.native else sum(each.count * each.size for each in part.blocks)
        for site in sites
        for part in site.beneath
    )
    return 2 * otherwise < sum(site.bytes for site in sites if site.place and not site.approximate)
