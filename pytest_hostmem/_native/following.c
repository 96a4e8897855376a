#include "following.h"

#include <fcntl.h>
#include <limits.h>
#include <link.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/resource.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <time.h>
#include <unistd.h>

#include "cohorts.h"
#include "interpose.h"
#include "last_words.h"
#include "loader.h"
#include "locks.h"
#include "piles.h"
#include "pool_blocks.h"
#include "residency.h"
#include "sampler.h"
#include "tracker.h"
#include "windows.h"

/* A record is written again after so many bytes of news, and a long one after more, which bounds the cost. */
enum { LEAST_NEWS = MiB, NEWS_FOR_A_BYTE = 16, NEWS_IN_A_TOTAL = 32 };
enum { LEAST_KEPT = 256 * KiB };
enum { LONGEST_ROLE = 32, LONGEST_NAME = 48 };
enum { UNFILLED = 2 * MEMORIES, PARTS }; /* after each memory's rows and moments */

/* The next two layouts are read by _children/files.py. The parts follow the head, and then come the
 * host's rows that have fallen since. */
typedef struct {
    uint64_t most_requested, anonymous_at_start, latest_stack, dropped;
    int64_t
        beside_imports; /* what they took without a block, as for libraries' globals; and the interpreter */
    double started, written;
    uint32_t is_forked, is_finished;
    char role[LONGEST_ROLE];
    uint64_t sizes[PARTS];
} Head;

typedef struct {
    uint64_t stack, rest;
} Unfilled;

atomic_bool following_is_on, following_unwinds;

static char folder[PATH_MAX - LONGEST_NAME];
static const _Atomic uint32_t *announced; /* the test's process counts up in this shared page */
static _Atomic uint32_t claimed;
static atomic_bool has_jit;

static struct Record {
    Head head;
    uint32_t turn, pool_window;
    uint64_t requested, most[MEMORIES], news, length;
    uint32_t keeping_turns; /* those that have left LEAST_KEPT behind, and imported nothing */
    int64_t untracked;      /* at the latest news, if that was an import's; or else 0 */
    Map saved;              /* the keys that are in the file of stacks */
    Map largest;            /* by stack, the KiB of its largest block so far */
} record;

static double now(void) {
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return (double)time.tv_sec + (double)time.tv_nsec / 1e9;
}

/* Files are used by system call, since the functions are cancellation points. */
static int open_file(const char *path, int flags) {
    return (int)syscall(SYS_openat, AT_FDCWD, path, flags | O_CLOEXEC, 0600);
}

static uint64_t anonymous_bytes(void) {
    char text[128] = {0}, *rest = text;
    int file = open_file("/proc/self/statm", O_RDONLY);
    if (file < 0)
        return 0;
    syscall(SYS_read, file, text, sizeof text - 1);
    syscall(SYS_close, file);
    strtoull(rest, &rest, 10);
    uint64_t resident = strtoull(rest, &rest, 10);
    return (resident - strtoull(rest, NULL, 10)) * (uint64_t)getpagesize();
}

/* snprintf can call malloc. */
static char *put_hex(char *to, uint32_t number) {
    for (int shift = 28; shift >= 0; shift -= 4)
        *to++ = "0123456789abcdef"[number >> shift & 15];
    return to;
}

static const char *path_in(uint32_t turn, char *path, const char *suffix) {
    char *end = put_hex(stpcpy(stpcpy(path, folder), "/"), turn);
    strcpy(put_hex(stpcpy(end, "-"), (uint32_t)locks_owner()), suffix);
    return path;
}

static const char *path_of(char *path, const char *suffix) { return path_in(record.turn, path, suffix); }

/* Passing that limit is a signal. */
static bool may_write_files(void) {
    struct rlimit limit;
    return getrlimit(RLIMIT_FSIZE, &limit) != 0 || limit.rlim_cur == RLIM_INFINITY;
}

/* Nobody would read that of an ended turn. */
static bool may_write_record(void) { return record.turn == *announced && may_write_files(); }

static bool write_file(const char *path, int flags, const void *content, size_t size) {
    int file = open_file(path, O_WRONLY | flags);
    if (file < 0)
        return false;
    bool is_whole = syscall(SYS_write, file, content, size) == (long)size;
    syscall(SYS_close, file);
    return is_whole;
}

void *following_share(const char *suffix, const void *content, size_t size) {
    static char path[PATH_MAX];
    int file = may_write_files() ? open_file(path_in(0, path, suffix), O_RDWR | O_CREAT) : -1;
    if (file < 0)
        return NULL;
    bool is_whole = syscall(SYS_write, file, content, size) == (long)size;
    long page = is_whole ? syscall(SYS_mmap, NULL, size, PROT_READ | PROT_WRITE, MAP_SHARED, file, 0L) : -1;
    syscall(SYS_close, file);
    if (page == -1)
        syscall(SYS_unlinkat, AT_FDCWD, path, 0);
    return page == -1 ? NULL : (void *)page;
}

/* Appends an entry of the table of stacks, and gives it if it had not been saved yet. */
static const void *save_entry(Buffer *entries, uint64_t key) {
    size_t size;
    const void *entry = key == 0 || map_get(&record.saved, key) != 0 ? NULL : stacks_stack(key, &size);
    char *room = entry == NULL ? NULL : buffer_extend(entries, 2 * sizeof key + size);
    if (room == NULL)
        return NULL;
    memcpy(mempcpy(room, (uint64_t[]){key, size}, 2 * sizeof key), entry, size);
    map_put(&record.saved, key, 1);
    return entry;
}

static uint64_t key_of_region(uint32_t region) { return region == 0 ? 0 : 2 * (uint64_t)region; }

static void save_stack(Buffer *entries, uint64_t key) {
    const Stack *stack = save_entry(entries, key);
    if (stack == NULL)
        return;
    for (size_t index = 0; index < stack->python; index++)
        save_entry(entries, ENTRIES_OF(stack)[index]);
    save_entry(entries, key_of_region(stack->region));
    save_stack(entries, stack->running);
}

static uint64_t unfilled_in(const Block *block) { return block->size - MIN(block->resident, block->size); }

/* No hook may run between the filling of a block and a kill, so the test's process is told what may come. */
static void list_unfilled(Buffer *into) {
    for (Queue queue = FRESH; queue <= PARTIAL; queue++)
        for (size_t position = 0; position < blocks_queued(queue); position++) {
            const Block *block = blocks_in_queue(queue, position);
            Unfilled entry = {block->stack, unfilled_in(block)};
            if (block->window == windows_current() && block->kind != POOL && entry.rest >= LEAST_NEWS)
                buffer_append(into, &entry, sizeof entry);
        }
}

static bool move_part(Buffer *content, int number, Buffer *part) {
    size_t size = record.head.sizes[number] = part->used;
    part->used = 0;
    return buffer_append(content, part->bytes, size);
}

static bool export(Buffer *content, Buffer *entries) {
    Ledger *ledgers[] = {windows_ledger(windows_current()),
                         pool_blocks_ledger(record.pool_window, GPU_MEMORY),
                         pool_blocks_ledger(record.pool_window, PINNED_MEMORY)};
    Buffer rows = {0}, moments = {0}; /* they serve each memory in turn, since mapping a buffer is slow */
    bool is_whole = buffer_extend(content, sizeof(Head)) != NULL;
    record.head.dropped = 0;
    for (int memory = HOST_MEMORY; memory < MEMORIES; memory++) {
        if (ledgers[memory] != NULL) {
            is_whole &= ledger_export(ledgers[memory], &rows, &moments);
            record.head.dropped += ledgers[memory]->dropped_moments + ledgers[memory]->dropped_blocks;
        }
        for (size_t index = 0; index < COUNT(rows, RowKey); index++)
            save_stack(entries, ITEMS(rows, RowKey)[index].stack);
        is_whole &= move_part(content, 2 * memory, &rows);
        is_whole &= move_part(content, 2 * memory + 1, &moments);
    }
    list_unfilled(&rows);
    is_whole &= move_part(content, UNFILLED, &rows);
    buffer_release(&rows);
    buffer_release(&moments);
    save_stack(entries, record.head.latest_stack);
    record.head.written = now();
    if (is_whole)
        memcpy(content->bytes, &record.head, sizeof(Head));
    return is_whole;
}

/* Stacks are appended, each once. The ledgers are replaced in one step, since a kill can come at any time. */
static void write_record(void) {
    static char path[PATH_MAX], draft[PATH_MAX];
    Buffer content = {0}, entries = {0};
    record.news = 0;
    if (!may_write_record())
        return;
    int mode = O_CREAT | (record.saved.count == 0 ? O_TRUNC : O_APPEND);
    bool is_whole = export(&content, &entries);
    if (entries.used > 0 && !write_file(path_of(path, ".stacks"), mode, entries.bytes, entries.used))
        map_clear(&record.saved);
    else if (is_whole &&
             write_file(path_of(draft, ".draft"), O_CREAT | O_TRUNC, content.bytes, content.used)) {
        /* ext4 flushes a file to the disk if it replaces another. It does not for an exchange. */
        if (syscall(SYS_renameat2, AT_FDCWD, draft, AT_FDCWD, path_of(path, ".ledger"), RENAME_EXCHANGE) != 0)
            syscall(SYS_renameat2, AT_FDCWD, draft, AT_FDCWD, path, 0);
        syscall(SYS_unlinkat, AT_FDCWD, draft, 0);
    }
    record.length = content.used;
    buffer_release(&content);
    buffer_release(&entries);
}

static void note_level(uint64_t *most, uint64_t level) {
    record.news += level - MIN(level, *most);
    *most = MAX(level, *most);
}

/* A block below the peak is news too, the first time: it may be the peak of its category. */
static void note_size(uint64_t key, uint64_t size) {
    if (size < LEAST_NEWS || key == 0)
        return;
    if (size - size / NEWS_IN_A_TOTAL > (uint64_t)map_get(&record.largest, key) * KiB) {
        map_put(&record.largest, key, (uint32_t)(size / KiB));
        record.news += size;
    }
}

static uint64_t least_news(void) {
    uint64_t share = MIN(record.most[HOST_MEMORY] / NEWS_IN_A_TOTAL, NOTABLE_REQUEST);
    return MAX(MAX(share, LEAST_NEWS), NEWS_FOR_A_BYTE * record.length);
}

static bool is_due(void) { return record.news >= least_news(); }

static bool is_own(const Block *block) {
    return block->window == windows_current() && block->kind != POOL && block->kind != ARENA;
}

static void note_if_importing(uint64_t key) {
    const Ledger *ledger = windows_ledger(windows_current());
    int64_t before = record.untracked;
    record.untracked =
        ledger != NULL && stacks_is_import(key) ? (int64_t)(anonymous_bytes() - ledger->total) : 0;
    if (before != 0 && record.untracked != 0)
        record.head.beside_imports += record.untracked - before;
}

static void ask_for_the_holder(void) {
    piles_ignore_below(0);
    piles_ask();
}

void following_note_added(const Block *block) {
    bool is_on_host = block->memory == HOST_MEMORY;
    const Ledger *pools = is_on_host ? NULL : pool_blocks_ledger(record.pool_window, block->memory);
    if (pools != NULL) {
        note_level(&record.most[block->memory], pools->total);
    } else if (is_on_host && is_own(block)) {
        note_level(&record.head.most_requested, record.requested += block->weight);
        note_size(block->stack, block->size);
    }
    if (is_due()) {
        record.head.latest_stack = block->stack;
        upkeep_measure(AFFORDABLE);
        note_if_importing(block->stack);
        write_record();
        if (record.head.is_forked)
            return;
        if (record.keeping_turns > 1) /* a turn begins in the pool's code, where Python does not look */
            ask_for_the_holder();
        else if (record.head.role[0] == '\0') /* it may have been told its role since */
            piles_ask();
    }
}

void following_note_falling(const Block *block) {
    const Ledger *ledger = windows_ledger(windows_current());
    if (ledger == NULL || !is_own(block))
        return;
    record.requested -= MIN(block->weight, record.requested);
    note_level(&record.most[HOST_MEMORY], ledger->total);
    note_size(~block->stack, block->resident); /* a key of its own, since only now is it known to be filled */
    if (is_due())
        write_record();
}

/* Or a job's temporaries would seem to have stayed. A loop pays once for each block that the file has. */
void following_note_fallen(const Block *block) {
    static char path[PATH_MAX];
    Ledger *ledger = windows_ledger(windows_current());
    RowChange change;
    bool has_row = ledger != NULL && is_own(block) && block->queue != YOUNG;
    if (!has_row || ledger->total >= ledger->exported || !ledger_export_fall(ledger, block->row, &change))
        return;
    /* The file may lack what has replaced the block, or list it as one that may yet be filled. */
    if (ledger->total >= ledger->exported + least_news() || unfilled_in(block) >= least_news())
        write_record();
    else if (may_write_record())
        write_file(path_of(path, ".ledger"), O_APPEND, &change, sizeof change);
}

void following_forget(bool is_intact) {
    following_is_on = following_unwinds = false;
    if (is_intact) {
        map_release(&record.saved);
        map_release(&record.largest);
    }
    record = (struct Record){0};
}

static void begin_turn(uint32_t turn) {
    uint32_t pool_window = pool_blocks_open();
    if (!tables_lock())
        return;
    upkeep_measure(AFFORDABLE); /* no hook may have run since a job filled its last block */
    const Ledger *ended = windows_ledger(windows_current());
    bool has_kept = ended != NULL && ended->total >= LEAST_KEPT && record.head.beside_imports == 0;
    uint32_t keeping_turns = record.keeping_turns + has_kept;
    if (keeping_turns > MAX(record.keeping_turns, 1))
        ask_for_the_holder();
    struct Record last = record;
    record = (struct Record){{.anonymous_at_start = anonymous_bytes(), .started = now()},
                             turn,
                             pool_window,
                             .saved = last.saved,
                             .largest = last.largest};
    record.keeping_turns = keeping_turns;
    record.head.is_forked = last.head.is_forked;
    memcpy(record.head.role, last.head.role, LONGEST_ROLE);
    map_clear(&record.saved);
    map_clear(&record.largest);
    windows_close(windows_current());
    cohorts_reset(true);
    upkeep_renew_credit();
    windows_open(false);
    tables_unlock();
    pool_blocks_close(last.pool_window);
    sampler_restart();
}

void following_keep_up(void) {
    if (!following_is_on || claimed == *announced || tables_are_held())
        return;
    uint32_t turn = *announced;
    if (atomic_exchange(&claimed, turn) != turn)
        begin_turn(turn);
}

static bool map_turn(void) {
    char path[PATH_MAX];
    struct stat about;
    strcpy(stpcpy(path, folder), "/turn");
    int file = open_file(path, O_RDONLY);
    if (file < 0)
        return false;
    bool is_whole = fstat(file, &about) == 0 && about.st_size >= (off_t)sizeof *announced;
    long page = is_whole ? syscall(SYS_mmap, NULL, sizeof *announced, PROT_READ, MAP_SHARED, file, 0L) : -1;
    syscall(SYS_close, file);
    announced = page == -1 ? NULL : (const _Atomic uint32_t *)page;
    return announced != NULL;
}

/* A forked process has the hooks already, and must not wait for a lock of the loader's. */
bool following_start(const char *path, bool is_forked) {
    if (tracker_is_on || strlen(path) >= sizeof folder || interpose_has_rival() ||
        (is_forked && !tracker_was_on_at_fork()))
        return false;
    strcpy(folder, path);
    if (!map_turn() || (!is_forked && interpose_start() != NULL))
        return false;
    tracker_reset(PAGEMAP_ON_DEMAND);
    last_words_use(-1, -1); /* that file is the parent's */
    sampler_set_interval(LARGE, false);
    record.head.is_forked = is_forked;
    begin_turn(claimed = *announced);
    if (!is_forked) { /* the interpreter is new memory too, and counts with the imports */
        record.head.beside_imports = (int64_t)record.head.anonymous_at_start;
        record.head.anonymous_at_start = 0;
    }
    tracker_is_on = following_is_on = true;
    return true;
}

void following_name_role(const char *role) {
    if (following_is_on && tables_lock()) {
        bool is_news = record.length > 0 && strcmp(record.head.role, role) != 0;
        strncpy(record.head.role, role, LONGEST_ROLE - 1);
        if (is_news)
            write_record();
        tables_unlock();
    }
}

void following_name_region(uint32_t region, const char *names, size_t size) {
    if (following_is_on && region != 0 && tables_lock()) {
        if (stacks_frame(key_of_region(region), NULL) == NULL)
            stacks_add_frame(key_of_region(region), (const void *)names, size);
        tables_unlock();
    }
}

void following_note_jit(void) { has_jit = true; }

/* What another thread was doing at a fork is never finished. It may have been loading a library. Once a JIT
 * has registered code, it may also have held the unwinder's own lock, which cannot be tried. */
bool following_start_unwinding(void) {
    bool may_be_stuck = _r_debug.r_state != RT_CONSISTENT || (record.head.is_forked && has_jit);
    if (following_is_on && !may_be_stuck && loader_lock(false)) {
        loader_unlock();
        following_unwinds = true;
    }
    return following_unwinds;
}

/* A process that never had news to write leaves no file. */
void following_finish(void) {
    if (following_is_on && tables_lock()) {
        record.head.is_finished = true;
        if (record.length > 0) {
            upkeep_measure(OPEN_WINDOWS);
            write_record();
        }
        tables_unlock();
    }
}
