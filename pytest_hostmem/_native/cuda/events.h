/* A bounded buffer of driver events. Any thread may write to it, with or without the GIL. */
#ifndef HOSTMEM_EVENTS_H
#define HOSTMEM_EVENTS_H

#include <stdbool.h>
#include <stdint.h>

/* In the order of `Kind` in events.py. Copies come last. */
typedef enum {
    PINNED_ALLOCATION,
    PINNED_REGISTRATION,
    DEVICE_ALLOCATION,
    DEVICE_FREE,
    HOST_HANDLE_CREATE,
    HANDLE_CREATE,
    HANDLE_RETAIN,
    HANDLE_RELEASE,
    HANDLE_EXPORT,
    HANDLE_MAP,
    HANDLE_UNMAP,
    DEVICE_TO_HOST,
    HOST_TO_DEVICE,
    DEVICE_TO_DEVICE,
    KINDS
} Kind;

typedef struct {
    Kind kind;
    bool pageable;
    uint64_t bytes;
    uint64_t address; /* or a handle of the virtual memory API */
    int64_t detail;   /* where a handle was mapped, or the descriptor it was exported as */
} Call;

void events_record(Call call);
void events_note_destination(uint64_t address, uint64_t bytes); /* before a copy from the device */

/* driver_calls.c */
void driver_callback(void *user_data, int domain, uint32_t id, const void *data);
uint32_t driver_callback_id(unsigned index); /* 0 after the last */

#endif
