#include <stdbool.h>
#include <stdint.h>

typedef struct {
    int64_t held;
    uint64_t own, own_peak, missed_frees;
    int64_t tables;
} Figures;

#pragma GCC visibility push(default)
void check_tables(void);
void start_tracking(void);
void stop_polling(void);
void stop_tracking(void);
Figures figures(void);
void next_window(void);
void inner_window(void);
int64_t older_blocks_growth(void); /* in this window, since it was last asked */
bool was_allocated_by(void *address, void *function);
#pragma GCC visibility pop
