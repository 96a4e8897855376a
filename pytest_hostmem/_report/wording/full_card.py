"""A GPU that ran out: why, who held it, and which blocks pin which segments."""

from __future__ import annotations

from collections.abc import Sequence

from ..._model.full_card import FullCard, LiveBlocks, Refusal
from ..._model.sizes import format_size
from ..._verdicts.full_card import Shortage, shortage_of, to_blame
from ..text import plural
from .remedies import for_holder
from .words import at, case_name

_SMALLEST_ROW = 0.02  # of its table

_BECAUSE = {
    Shortage.FRAGMENTATION: "fragmentation left no room for {}, although that much was free",
    Shortage.ELSEWHERE: "other processes or libraries left no room for {}",
    Shortage.REQUEST: "one request for {} was more than it could ever have had",
    Shortage.LIVE: "live tensors left no room for {}",
}
ASK_FOR_LESS = "Ask for less at once on that line, or drop what the test no longer needs before it."
_SHARE_THE_CARD = (
    "If xdist's workers share the card, have them take turns with --hostmem-fit-gpu=90%. "
    "Otherwise nvidia-smi shows who has it."
)


def because(card: FullCard) -> str | None:
    shortage = shortage_of(card)
    return (
        _BECAUSE[shortage].format(format_size(card.refusal.requested)) if shortage and card.refusal else None
    )


def full_card_lines(card: FullCard) -> list[str]:
    return [*filter(None, [because(card)]), *card_evidence(card)]


def card_evidence(card: FullCard) -> list[str]:
    lines = [_account(card.refusal)] if card.refusal else []
    if shortage_of(card) is Shortage.FRAGMENTATION and card.pins:
        lines.append("  torch cannot give a segment back while one block in it lives:")
        for pin in _telling(card.pins, [pin.holes for pin in card.pins]):
            segments = f"{plural(pin.segments, 'segment')} of {format_size(pin.segment_bytes)}"
            blocks = f"{plural(pin.count, 'block')} of {format_size(pin.bytes)}"
            if pin.count > 1:
                blocks, segments = f"{blocks} in all", segments + " in all" * (pin.segments > 1)
            verb = "pins" if pin.count == 1 else "pin"
            lines += [f"    {blocks} {verb} {segments}, with {format_size(pin.holes)} free", *_origin(pin)]
        return lines
    largest = _telling(card.largest, [each.bytes for each in card.largest])
    for total, is_own, whose in (
        (card.own, True, "this test and the fixtures that it set up"),
        (card.earlier, False, "earlier tests and fixtures"),
    ):
        lines += [f"  {format_size(total)} in tensors from {whose}:"] * bool(total)
        for each in largest:
            if each.is_own == is_own:
                lines += [f"    {format_size(each.bytes)} in {plural(each.count, 'block')}", *_origin(each)]
    return lines


def card_remedy(card: FullCard) -> str:
    shortage = shortage_of(card)
    if shortage is Shortage.ELSEWHERE:
        return _SHARE_THE_CARD
    first = to_blame(card)
    if shortage is Shortage.FRAGMENTATION:
        blocks = f"what {first.holder.group} holds" if first and first.holder else "what lives on"
        cure = f"Drop {blocks}, move it to the CPU, or allocate it before the large tensors."
        return cure + " Or set PYTORCH_CUDA_ALLOC_CONF=expandable_segments:True." * (not card.is_expandable)
    if first and first.holder and not first.is_own:
        return f"What ran earlier holds the most. {for_holder(first.holder)}"
    return ASK_FOR_LESS


def _account(refusal: Refusal) -> str:
    parts = (
        (refusal.live, "in live tensors"),
        (refusal.holes, "free between them"),
        (refusal.elsewhere, "outside torch"),
        (refusal.room, "unused"),
    )
    told = ", ".join(f"{format_size(size)} {where}" for size, where in parts if size)
    return f"  of the {format_size(refusal.limit)} that it may use: {told}"


def _telling(groups: Sequence[LiveBlocks], sizes: Sequence[int]) -> list[LiveBlocks]:
    return [each for each, size in zip(groups, sizes, strict=True) if size >= _SMALLEST_ROW * sum(sizes)]


def _origin(blocks: LiveBlocks) -> list[str]:
    lines = [f"      allocated at {at(blocks.site)}"] if blocks.site else []
    if blocks.earlier_test:
        more = f" and {plural(blocks.earlier_tests - 1, 'later test')}" * (blocks.earlier_tests > 1)
        lines.append(f"      during {case_name(blocks.earlier_test)}{more}")
    return lines + ([f"      held by {blocks.holder.group}"] if blocks.holder else [])
