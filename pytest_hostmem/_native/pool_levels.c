#include "pool_levels.h"

#include <stdatomic.h>

static struct {
    _Atomic uint64_t live, reserved;
    _Atomic uint64_t past_peak; /* the peak plus one, so that 0 can mean that nothing was noted */
} levels[UINT8_MAX + 1];

void pool_levels_note(uint8_t device, uint64_t live, uint64_t reserved) {
    atomic_store_explicit(&levels[device].live, live, memory_order_relaxed);
    atomic_store_explicit(&levels[device].reserved, reserved, memory_order_relaxed);
    uint64_t seen = levels[device].past_peak;
    while (seen <= live && !atomic_compare_exchange_weak(&levels[device].past_peak, &seen, live + 1))
        continue;
}

bool pool_levels_take(uint8_t device, PoolLevel *level) {
    uint64_t past_peak = atomic_exchange(&levels[device].past_peak, 0);
    *level = (PoolLevel){levels[device].live, levels[device].reserved, past_peak - 1};
    return past_peak != 0;
}
