#include "piles.h"

#include "locks.h"
#include "map.h"
#include "windows.h"

enum { PILES = 4096, PROBES = 8 };
/* A value that replaces the one before it makes two blocks, and no pile. Each resize of a buffer counts as
 * one. */
enum { FEWEST_BLOCKS = 3, SMALLEST_RISE = 256 * KiB, RISE_DIVISOR = 8 };
enum { FEWEST_TO_BEGIN = 5 }; /* fewer are a few large values */

atomic_bool piles_are_due, piles_is_collecting;

static Pile piles[PILES];
static Pile small; /* one loop's small blocks can come by hundreds of stacks */
static uint32_t slice;
static int64_t least;
static void (*wake_python)(bool is_own);

void piles_watch(void (*wake)(bool is_own)) {
    wake_python = wake;
    least = 0;
}

int64_t piles_ignore_below(int64_t bytes) {
    int64_t before = least;
    least = bytes;
    return before;
}

void piles_ask(void) {
    piles_are_due = wake_python != NULL;
    if (piles_are_due)
        wake_python(true);
}
uint32_t piles_slice(void) { return slice; }
void piles_cut(void) { slice++; }

/* How much would be lost with it. */
static int64_t worth(const Pile *pile, uint32_t epoch) {
    return pile->epoch != epoch ? INT64_MIN : pile->rises > 0 ? INT64_MAX : pile->bytes + pile->blocks;
}

/* With `may_add`, it takes the place that is worth the least, since one compile can fill them all. NULL if
 * there is none. */
static Pile *pile_of(uint64_t stack, uint32_t epoch, bool may_add) {
    Pile *least_worth = NULL;
    for (uint64_t probe = 0, first = mix(0, stack); probe < PROBES; probe++) {
        Pile *pile = &piles[(first + probe) % PILES];
        if (pile->stack == stack && pile->epoch == epoch)
            return pile;
        if (may_add && worth(pile, epoch) < (least_worth == NULL ? INT64_MAX : worth(least_worth, epoch)))
            least_worth = pile;
    }
    if (least_worth != NULL)
        *least_worth = (Pile){.stack = stack, .epoch = epoch};
    return least_worth;
}

Pile piles_find(uint64_t stack, uint32_t epoch) {
    const Pile *pile = pile_of(stack, epoch, false);
    return pile == NULL ? (Pile){0} : *pile;
}

/* Each returns whether a slice is due. Both steps grow, so an hour's loop takes a few hundred slices. */
static bool reach(Pile *pile, int64_t blocks, int64_t bytes) {
    if (blocks < FEWEST_BLOCKS || bytes < MAX(pile->next_rise, SMALLEST_RISE))
        return false;
    pile->next_rise = bytes + MAX(bytes / RISE_DIVISOR, SMALLEST_RISE);
    pile->rises++;
    pile->falls = 0;
    return true;
}

static bool rise(Pile *pile) {
    pile->highest = MAX(pile->highest, pile->bytes);
    pile->is_refilled |= pile->was_emptied && 2 * pile->bytes > pile->highest;
    return reach(pile, pile->blocks + (piles_only_grows(pile) ? pile->resizes : 0), pile->bytes);
}

static bool fall(Pile *pile, const Block *block, int64_t bytes) {
    pile->collected += piles_is_collecting ? bytes : 0;
    if (pile->rises < FEWEST_BLOCKS || block->birth.slice == slice)
        return false;
    pile->was_emptied |= 4 * pile->bytes < pile->highest;
    pile->falls++;
    return (pile->falls & (pile->falls - 1)) == 0;
}

static bool add(Pile *pile, const Block *block, int blocks, int64_t bytes) {
    if (pile == NULL)
        return false;
    pile->blocks += blocks;
    pile->deaths += blocks < 0 && block->size >= LARGE;
    pile->bytes += bytes;
    bool is_due = bytes < 0 ? fall(pile, block, -bytes) : rise(pile);
    if (is_due && bytes >= 0 && is_sample(block)) {
        /* A loop's stacks of small blocks rise together, so the slice that one asks for serves them all. */
        is_due = pile->rises == 1 || slice <= pile->served_until;
        pile->served_until = slice + is_due;
    }
    if (is_due && pile != &small && pile->bytes >= least && pile->blocks >= FEWEST_TO_BEGIN)
        least = 0;
    return is_due && least == 0;
}

void piles_note(const Block *block, int blocks, int64_t bytes) {
    uint32_t epoch = block->birth.epoch;
    if (wake_python == NULL || epoch != windows_epoch() || windows_current() == 0 || block->kind == POOL)
        return;
    Pile *pile = pile_of(block->birth.stack, epoch, blocks > 0);
    bool is_own = add(pile, block, blocks, bytes), is_due = is_own;
    if (is_own && bytes >= 0 && block->memory == HOST_MEMORY && block->thread != locks_holder()) {
        pile->is_unheard = true; /* in a slow loop, the poller measures every block */
        is_own = false;
    }
    if (is_sample(block)) {
        small = small.epoch == epoch ? small : (Pile){.epoch = epoch};
        is_due |= add(&small, block, blocks, bytes);
    }
    if (is_due)
        piles_are_due = true;
    if (piles_are_due)
        wake_python(is_own);
}

void piles_note_new(const Block *block) {
    bool is_resized = wake_python != NULL && block->birth.epoch == windows_epoch();
    Pile *earlier = is_resized ? pile_of(block->birth.stack, block->birth.epoch, false) : NULL;
    if (earlier != NULL)
        earlier->resizes++;
    Pile *pile = wake_python == NULL ? NULL : pile_of(block->stack, windows_epoch(), false);
    if (pile == NULL)
        return;
    /* It is taken to be filled as the earlier ones were. Its own measurement would come a turn too late. */
    if (least == 0 && pile->blocks > 0 && block->size >= LARGE && block->kind != POOL &&
        reach(pile, pile->blocks + 1, pile->bytes + MIN((int64_t)block->size, pile->bytes / pile->blocks)))
        piles_are_due = pile->is_unheard = true;
    if (pile->is_unheard) {
        pile->is_unheard = false;
        wake_python(true);
    }
}
