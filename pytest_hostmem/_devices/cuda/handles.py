"""Enters the driver's events in an account, and follows its handles for what was freed but not released."""

from __future__ import annotations

import os
from functools import partial

from .account import Account, Handle, Origin
from .events import CallKind, Event
from .pinned_blocks import SCALAR

_readlink = partial(os.readlink)
_SCALAR_SLOTS = 8  # torch, cuDNN and XLA each pin a few bytes at first use
_COPIES = (CallKind.DEVICE_TO_HOST, CallKind.HOST_TO_DEVICE, CallKind.DEVICE_TO_DEVICE)


def _is_open_on_the_driver(descriptor: int) -> bool:
    try:
        return _readlink(f"/proc/self/fd/{descriptor}").startswith("/dev/nvidia")
    except OSError:
        return False


def is_still_kept(handle: Handle) -> bool:
    return bool(handle.retained_by) or any(map(_is_open_on_the_driver, handle.descriptors))


class HandleLedger:
    """Follows allocations across windows, for as long as tracing is unbroken."""

    def __init__(self) -> None:
        self._handles: dict[int, Handle] = {}
        self._mappings: dict[int, int] = {}  # an address, and the handle there
        self._exported: list[Handle] = []  # freed, but a descriptor may still be open
        self._just_retained: tuple[int, Origin] | None = None

    def enter(self, event: Event, origin: Origin, account: Account) -> None:
        kind = CallKind(event.kind)
        if kind in _COPIES:
            on_device = kind is CallKind.DEVICE_TO_DEVICE
            account.count(kind.name.lower(), event, origin, pageable=None if on_device else event.pageable)
            account.transfers += 0 if on_device else event.calls
        elif kind in (CallKind.PINNED_ALLOCATION, CallKind.PINNED_REGISTRATION):
            self._pin(kind.name.lower(), event, origin, account)
        elif kind in (CallKind.DEVICE_ALLOCATION, CallKind.DEVICE_FREE):
            account.count(kind.name.lower(), event, origin)
        else:
            self._enter_handle(kind, event, origin, account)

    def _pin(self, kind: str, event: Event, origin: Origin, account: Account) -> None:
        if event.bytes <= SCALAR and account.scalar_slots < _SCALAR_SLOTS:
            account.scalar_slots += 1
            return
        account.count(kind, event, origin).after_copies += account.transfers > account.transfers_at_pinning
        account.transfers_at_pinning = account.transfers

    def _enter_handle(self, kind: CallKind, event: Event, origin: Origin, account: Account) -> None:
        just_retained, self._just_retained = self._just_retained, None
        if kind is CallKind.HANDLE_UNMAP:  # one call can cover several mappings
            for address in [at for at in self._mappings if 0 <= at - event.address < event.bytes]:
                number = self._mappings.pop(address)
                self._handles[number].mappings -= 1
                self._free_if_unused(number, origin, account)
            return
        if kind in (CallKind.HANDLE_CREATE, CallKind.HOST_HANDLE_CREATE):
            self._create(kind is CallKind.HOST_HANDLE_CREATE, event, origin, account)
            return
        handle = self._handles.get(event.address)
        if handle is None:  # older than the tracing, or another process's
            return
        if kind is CallKind.HANDLE_MAP:
            self._mappings[event.detail] = event.address
            handle.mappings += 1
        elif kind is CallKind.HANDLE_RETAIN:
            handle.retained_by.append(origin)
            self._just_retained = (event.address, origin)
        elif kind is CallKind.HANDLE_EXPORT:
            for other in (*self._handles.values(), *self._exported):
                other.descriptors.pop(event.detail, None)  # a number that comes again was closed meanwhile
            handle.descriptors[event.detail] = origin
        else:
            # A release does not say whose reference it ends: the creator's, unless it undoes a brief look.
            if handle.owned and just_retained != (event.address, origin):
                handle.owned = False
            else:
                del handle.retained_by[-1:]
            self._free_if_unused(event.address, origin, account)

    def _create(self, on_host: bool, event: Event, origin: Origin, account: Account) -> None:
        if on_host:
            self._pin("pinned_allocation", event, origin, account)
        else:
            account.count("device_allocation", event, origin)
        if event.address:
            self._handles[event.address] = Handle(event.bytes, on_host, origin)

    def _free_if_unused(self, number: int, origin: Origin, account: Account) -> None:
        handle = self._handles[number]
        if handle.owned or handle.mappings or handle.retained_by:
            return
        del self._handles[number]  # the driver reuses the number, even while a descriptor keeps the memory
        if handle.on_host:
            return
        account.count("device_free", Event(CallKind.DEVICE_FREE, 1, handle.bytes, False, number, 0), origin)
        if handle.descriptors:
            self._exported.append(handle)

    def newly_unreleased(self) -> list[Handle]:
        """Handles that their creator is done with and something else keeps. Each is reported once."""
        retained = [
            handle
            for handle in self._handles.values()
            if not (handle.owned or handle.mappings or handle.on_host or handle.reported)
        ]
        for handle in retained:
            handle.reported = True
        exported, self._exported = self._exported, []
        return [*retained, *filter(is_still_kept, exported)]
