/* An ordinary program with the tracker inside its malloc. The argument names the scenario. */
#include <dlfcn.h>
#include <errno.h>
#include <limits.h>
#include <link.h>
#include <malloc.h>
#include <pthread.h>
#include <signal.h>
#include <stdatomic.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/resource.h>
#include <sys/time.h>
#include <sys/wait.h>
#include <unistd.h>

#include "check.h"
#include "controls.h"

enum { KiB = 1024, MiB = 1024 * KiB, THREADS = 6 };

static atomic_bool is_over;

static bool near(int64_t found, int64_t wanted, int64_t within) { return llabs(found - wanted) <= within; }
static void *filled(size_t size) { return memset(malloc(size), 1, size); }
static char *mapped(size_t size) {
    return mmap(NULL, size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
}

__attribute__((noinline)) static void *first_maker(void) { return filled(MiB); }

static void family(void) {
    void *aligned = NULL;
    Figures before = figures();
    CHECK(posix_memalign(&aligned, 64, 2 * MiB) == 0);
    void *blocks[] = {malloc(2 * MiB), calloc(2, MiB), realloc(filled(MiB), 2 * MiB),
                      aligned_alloc(4096, 2 * MiB), aligned};
    for (int index = 0; index < 5; index++)
        memset(blocks[index], 1, 2 * MiB);
    CHECK(near(figures().held - before.held, 10 * MiB, 4 * KiB));
    for (int index = 0; index < 5; index++)
        free(blocks[index]);
    CHECK(near(figures().held - before.held, 0, 4 * KiB) &&
          near((int64_t)figures().own_peak, 10 * MiB, 64 * KiB));
    CHECK(was_allocated_by(first_maker(), (void *)filled));
}

static void small_blocks(void) {
    int64_t before = figures().held;
    for (int count = 0; count < 20000; count++)
        filled(192);
    CHECK(near(figures().held - before, 3840000, 3840000 / 20) &&
          near((int64_t)figures().own, 3840000, 3840000 / 10));
}

static void mappings(void) {
    char *area = mapped(64 * MiB);
    CHECK(figures().own == 0);
    memset(area, 1, 8 * MiB);
    CHECK(near((int64_t)figures().own, 8 * MiB, 2 * MiB)); /* a huge page */
    memset(area, 1, 64 * MiB);
    CHECK(munmap(area + 8 * MiB, 16 * MiB) == 0 && figures().own == 48 * MiB &&
          figures().own_peak == 64 * MiB);
    CHECK(madvise(area, 4 * MiB, MADV_DONTNEED) == 0 && figures().own == 44 * MiB);
    area = mremap(area + 24 * MiB, 40 * MiB, 100 * MiB, MREMAP_MAYMOVE);
    CHECK(area != MAP_FAILED && near((int64_t)figures().own, 44 * MiB, 2 * MiB));
    CHECK(mmap(area, 100 * MiB, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_FIXED, -1, 0) == area &&
          figures().own == 4 * MiB);
}

static char *mapped_at(char *address, size_t size, int protection) {
    return mmap(address, size, protection, MAP_PRIVATE | MAP_ANONYMOUS | MAP_FIXED, -1, 0);
}

/* An allocator commits pieces of its reservation, and drops several at once. */
static void neighbouring_mappings(void) {
    char *area = mmap(NULL, 16 * MiB, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    for (int piece = 0; piece < 4; piece++)
        memset(mapped_at(area + piece * 4 * MiB, 4 * MiB, PROT_READ | PROT_WRITE), 1, 4 * MiB);
    CHECK(madvise(area + 2 * MiB, 8 * MiB, MADV_DONTNEED) == 0 && figures().own == 8 * MiB);
    memset(area, 1, 16 * MiB);
    CHECK(figures().own == 16 * MiB);
    char *untracked = mmap(NULL, 4 * MiB, PROT_READ, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    CHECK(mremap(untracked, 4 * MiB, 4 * MiB, MREMAP_MAYMOVE | MREMAP_FIXED, area) == area);
    CHECK(figures().own == 12 * MiB);
}

/* No poll sees these pages, so the hooks must look before they go. */
static void replaced_mappings(void) {
    stop_polling();
    char *area = memset(mapped(8 * MiB), 1, 8 * MiB);
    CHECK(mapped_at(area, 8 * MiB, PROT_NONE) == area && figures().own == 0 && figures().own_peak == 8 * MiB);
    memset(mapped_at(area, 4 * MiB, PROT_READ | PROT_WRITE), 1, 4 * MiB);
    CHECK(mmap(area, 8 * MiB, PROT_READ, MAP_PRIVATE | MAP_FIXED, -1, 0) == MAP_FAILED && errno == EBADF);
    CHECK(mprotect(area + 4 * MiB, 4 * MiB, PROT_READ | PROT_WRITE) == 0);
    memset(area + 4 * MiB, 1, 4 * MiB);
    CHECK(figures().own == 4 * MiB); /* what stood is tracked again, and no more */
}

/* A window answers only for what it adds to an older block. */
static void older_blocks(void) {
    char *block = filled(8 * MiB), *area = memset(mapped(8 * MiB), 1, 8 * MiB);
    (void)figures(), next_window();
    for (size_t size = 10 * MiB; size <= 12 * MiB; size += 2 * MiB)
        block = memset(realloc(block, size), 1, size);
    CHECK(figures().own == 4 * MiB);
    area = memset(mremap(area, 8 * MiB, 16 * MiB, MREMAP_MAYMOVE), 1, 16 * MiB);
    CHECK(figures().own == 12 * MiB && munmap(area, 4 * MiB) == 0 && figures().own == 12 * MiB);
    free(block);
    CHECK(figures().own == 8 * MiB && figures().own_peak == 12 * MiB);

    area += 4 * MiB;
    CHECK(madvise(area, 4 * MiB, MADV_DONTNEED) == 0);
    (void)figures(), next_window();
    CHECK(madvise(memset(area, 1, 4 * MiB), 4 * MiB, MADV_DONTNEED) == 0 && older_blocks_growth() == 0);
    CHECK(memset(area, 1, 4 * MiB) && older_blocks_growth() == 4 * MiB);
}

/* Filled or not, a block counts as far as its pages are there, wherever the allocator got them. */
static void reused_blocks(void) {
    mallopt(M_MMAP_THRESHOLD, 512 * KiB);
    for (size_t size = 256 * KiB; size <= MiB; size *= 4) {
        for (int round = 0; round < 8; round++)
            free(filled(size));
        char *block = malloc(size);
        unsigned char present[MiB / (4 * KiB)];
        size_t page = (size_t)getpagesize(), resident = 0;
        uint64_t own = figures().own;
        CHECK(mincore(block - (uintptr_t)block % page, size, present) == 0);
        for (size_t index = 0; index < size / page; index++)
            resident += page * (present[index] & 1);
        CHECK(near((int64_t)own, (int64_t)resident, 2 * (int64_t)page));
        free(block);
    }

    /* A block that fills up beside a loop's temporary is at the peak with it. */
    next_window();
    char *area = mapped(8 * MiB);
    for (int round = 0; round < 8; round++) {
        void *temporary = filled(256 * KiB);
        if (round == 7)
            memset(area, 1, 8 * MiB);
        free(temporary);
    }
    CHECK(figures().own_peak == 8 * MiB + 256 * KiB);
}

static void *measure_often(void *unused) {
    while (!is_over)
        (void)figures();
    return unused;
}

static void pages_dropped_beside_a_reader(void) {
    pthread_t reader;
    char *area = mapped(8 * MiB);
    CHECK(pthread_create(&reader, NULL, measure_often, NULL) == 0);
    for (int round = 0; round < 100; round++) {
        memset(area, 1, 8 * MiB);
        CHECK(madvise(area, 8 * MiB, MADV_DONTNEED) == 0 && figures().own < MiB);
    }
    is_over = true;
    pthread_join(reader, NULL);
}

static void *allocate_while_cancelled(void *has_finished) {
    pthread_cancel(pthread_self());
    for (int round = 0; round < 50; round++)
        free(filled(round % 2 ? 9 * MiB : 9 * KiB));
    munmap(mmap(NULL, MiB, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0), MiB);
    *(bool *)has_finished = true;
    return NULL;
}

/* On the smallest stack that there is. */
static void cancellation(void) {
    pthread_t thread;
    pthread_attr_t small;
    bool has_finished = false;
    CHECK(pthread_attr_init(&small) == 0 &&
          pthread_attr_setstacksize(&small, (size_t)PTHREAD_STACK_MIN) == 0);
    CHECK(pthread_create(&thread, &small, allocate_while_cancelled, &has_finished) == 0);
    CHECK(pthread_join(thread, NULL) == 0 && has_finished && figures().own_peak >= 9 * MiB);
}

/* The tracker's tables cannot grow either. */
static void no_address_space(void) {
    struct rlimit before;
    CHECK(getrlimit(RLIMIT_AS, &before) == 0);
    void *large = filled(MiB);
    inner_window();
    CHECK(setrlimit(RLIMIT_AS, &(struct rlimit){0, before.rlim_max}) == 0);
    for (int round = 0; round < 100; round++)
        free(malloc(30 * KiB));
    CHECK(setrlimit(RLIMIT_AS, &before) == 0 && figures().own == 0);
    free(large);
}

static void failures(void) {
    volatile size_t too_much = (size_t)1 << 60;
    char *block = filled(MiB);
    void *unchanged = block;
    CHECK((errno = 0, malloc(too_much) == NULL) && errno == ENOMEM);
    CHECK(calloc(too_much, too_much) == NULL && posix_memalign(&unchanged, 64, too_much) == ENOMEM &&
          unchanged == block);
    CHECK(realloc(block, too_much) == NULL && figures().own == MiB);
    CHECK((errno = 0, munmap(block + 1, MiB) == -1) && errno == EINVAL && figures().own == MiB);
    for (int round = 0; round < 5000; round++) {
        errno = EDOM;
        free(filled(round % 2 ? 100 * KiB : 900));
        CHECK(errno == EDOM);
    }
}

static void *churn(void *seed) {
    void *blocks[32] = {0};
    unsigned state = (unsigned)(uintptr_t)seed;
    for (int round = 0; round < 3000 || !is_over; round++) {
        size_t size = rand_r(&state) % 8 ? 1 + (size_t)rand_r(&state) % 3000
                                         : 60 * KiB + (size_t)rand_r(&state) % (200 * KiB);
        void **block = &blocks[rand_r(&state) % 32];
        *block = memset(round % 3 ? (free(*block), malloc(size)) : realloc(*block, size), 1, size);
    }
    for (int index = 0; index < 32; index++)
        free(blocks[index]);
    return NULL;
}

static void beside_threads(void (*work)(void)) {
    pthread_t threads[THREADS];
    int64_t before = figures().held;
    for (uintptr_t index = 0; index < THREADS; index++)
        CHECK(pthread_create(&threads[index], NULL, churn, (void *)index) == 0);
    work();
    is_over = true;
    for (int index = 0; index < THREADS; index++)
        pthread_join(threads[index], NULL);
    CHECK(near(figures().held - before, 0, 64 * KiB) && figures().missed_frees == 0);
}

static void change_windows(void) {
    for (int round = 0; round < 200; round++)
        (void)figures(), next_window();
}

static void fork_often(void) {
    for (int round = 0, status; round < 40; round++) {
        pid_t child = fork();
        if (child == 0) {
            free(filled(MiB));
            _exit(7);
        }
        CHECK(waitpid(child, &status, 0) == child && WIFEXITED(status) && WEXITSTATUS(status) == 7);
    }
}

static void load_and_unload(void) {
    for (int round = 0; round < 40; round++) {
        void *library = dlopen("./loaded.so", round % 2 ? RTLD_NOW : RTLD_LAZY);
        CHECK(library != NULL);
        void *(*take)(size_t) = dlsym(library, "take");
        void (*give_back)(void *) = dlsym(library, "give_back");
        void *block = take(MiB);
        CHECK(was_allocated_by(block, (void *)take));
        give_back(block);
        CHECK(dlclose(library) == 0);
    }
}

static void callers_of_the_loader(void) {
    void *(*load)(const char *) = dlsym(dlopen("./loaded.so", RTLD_NOW), "load_by_runpath");
    CHECK(dlopen("hidden.so", RTLD_LAZY) == NULL && dlerror() != NULL);
    CHECK(load("hidden.so") != NULL);
    CHECK(dlsym(RTLD_NEXT, "start_tracking") !=
          NULL); /* it comes after the program, and not after the core */
}

/* The constructor's block is its own allocator's, which counts the frees. */
static void own_allocator(void) {
    void *library = dlopen("./own_allocator.so", RTLD_LAZY | RTLD_DEEPBIND);
    CHECK(library != NULL);
    int (*free_early_block)(void) = dlsym(library, "free_early_block");
    CHECK(free_early_block() == 1);
}

static atomic_bool is_listing;

static int stay_inside(struct dl_phdr_info *info, size_t size, void *unused) {
    (void)info, (void)size, (void)unused;
    for (is_listing = true; !is_over;)
        free(filled(100 * KiB));
    return 1;
}

static void *list_libraries(void *unused) { return dl_iterate_phdr(stay_inside, NULL), unused; }

/* The other thread holds the loader's lock until this one is done. */
static void beside_a_listing(void) {
    pthread_t lister;
    void *library = dlopen("./loaded.so", RTLD_LAZY);
    CHECK(pthread_create(&lister, NULL, list_libraries, NULL) == 0);
    while (!is_listing)
        sched_yield();
    void *(*take)(size_t) = dlsym(library, "take");
    free(filled(8 * MiB));
    is_over = true;
    CHECK(pthread_join(lister, NULL) == 0 && figures().own_peak >= 8 * MiB);
    CHECK(dlsym(library, "take") == take && was_allocated_by(take(MiB), (void *)take));
}

static void on_signal(int number) {
    (void)number;
    int error = errno;
    char *area = mapped(MiB);
    area[0] = 1;
    munmap(area, MiB);
    errno = error;
}

static void signals(void) {
    sigaction(SIGALRM, &(struct sigaction){.sa_handler = on_signal, .sa_flags = SA_RESTART}, NULL);
    setitimer(ITIMER_REAL, &(struct itimerval){{0, 2000}, {0, 2000}}, NULL);
    for (int round = 0; round < 3000; round++)
        free(filled(80 * KiB));
    setitimer(ITIMER_REAL, &(struct itimerval){0}, NULL);
}

static void bounded(void) {
    for (size_t round = 0; round < 60000; round++) { /* no two moments are alike */
        void *block = malloc(64 * KiB + round);
        ((char *)block)[round % (32 * KiB)] = 1;
        free(block);
        free(malloc(500));
    }
    CHECK(figures().tables < 4 * MiB);
}

static void threads(void) { beside_threads(change_windows); }
static void forks(void) { beside_threads(fork_often); }
static void libraries(void) { beside_threads(load_and_unload); }

int main(int count, char **arguments) {
#define SCENARIO(name) \
    { \
        #name, name \
    }
    static const struct {
        const char *name;
        void (*run)(void);
    } scenarios[] = {
        SCENARIO(family),
        SCENARIO(small_blocks),
        SCENARIO(mappings),
        SCENARIO(failures),
        SCENARIO(threads),
        SCENARIO(forks),
        SCENARIO(libraries),
        SCENARIO(callers_of_the_loader),
        SCENARIO(own_allocator),
        SCENARIO(beside_a_listing),
        SCENARIO(signals),
        SCENARIO(bounded),
        SCENARIO(neighbouring_mappings),
        SCENARIO(replaced_mappings),
        SCENARIO(pages_dropped_beside_a_reader),
        SCENARIO(older_blocks),
        SCENARIO(reused_blocks),
        SCENARIO(cancellation),
        SCENARIO(no_address_space),
    };
    CHECK(count == 2);
    if (strcmp(arguments[1], "tables") == 0)
        return check_tables(), 0;
    for (size_t index = 0; index < sizeof scenarios / sizeof *scenarios; index++) {
        if (strcmp(arguments[1], scenarios[index].name) == 0) {
            start_tracking();
            scenarios[index].run();
            stop_tracking();
            return 0;
        }
    }
    CHECK(!"a known scenario");
}
