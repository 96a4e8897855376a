/* An ordinary program with the tracker inside its malloc. The argument names the scenario. */
#include <dlfcn.h>
#include <errno.h>
#include <pthread.h>
#include <signal.h>
#include <stdatomic.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/time.h>
#include <sys/wait.h>
#include <unistd.h>

#include "check.h"
#include "controls.h"

enum { KiB = 1024, MiB = 1024 * KiB, THREADS = 6 };

static atomic_bool is_over;

static bool near(int64_t found, int64_t wanted, int64_t within) { return llabs(found - wanted) <= within; }
static void *filled(size_t size) { return memset(malloc(size), 1, size); }
static char *mapped(size_t size) { return mmap(NULL, size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0); }

__attribute__((noinline)) static void *first_maker(void) { return filled(MiB); }

static void family(void) {
    void *aligned = NULL;
    Figures before = figures();
    CHECK(posix_memalign(&aligned, 64, 2 * MiB) == 0);
    void *blocks[] = {malloc(2 * MiB), calloc(2, MiB), realloc(filled(MiB), 2 * MiB), aligned_alloc(4096, 2 * MiB), aligned};
    for (int index = 0; index < 5; index++)
        memset(blocks[index], 1, 2 * MiB);
    CHECK(near(figures().held - before.held, 10 * MiB, 4 * KiB));
    for (int index = 0; index < 5; index++)
        free(blocks[index]);
    CHECK(near(figures().held - before.held, 0, 4 * KiB) && near((int64_t)figures().own_peak, 10 * MiB, 64 * KiB));
    CHECK(was_allocated_by(first_maker(), (void *)filled));
}

static void small_blocks(void) {
    int64_t before = figures().held;
    for (int count = 0; count < 20000; count++)
        filled(192);
    CHECK(near(figures().held - before, 3840000, 3840000 / 20) && near((int64_t)figures().own, 3840000, 3840000 / 10));
}

static void mappings(void) {
    char *area = mapped(64 * MiB);
    CHECK(figures().own == 0);
    memset(area, 1, 8 * MiB);
    CHECK(near((int64_t)figures().own, 8 * MiB, 2 * MiB)); /* a huge page */
    memset(area, 1, 64 * MiB);
    CHECK(munmap(area + 8 * MiB, 16 * MiB) == 0 && figures().own == 48 * MiB && figures().own_peak == 64 * MiB);
    CHECK(madvise(area, 4 * MiB, MADV_DONTNEED) == 0 && figures().own == 44 * MiB);
    area = mremap(area + 24 * MiB, 40 * MiB, 100 * MiB, MREMAP_MAYMOVE);
    CHECK(area != MAP_FAILED && near((int64_t)figures().own, 44 * MiB, 2 * MiB));
    CHECK(mmap(area, 100 * MiB, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_FIXED, -1, 0) == area && figures().own == 4 * MiB);
}

static void failures(void) {
    volatile size_t too_much = (size_t)1 << 60;
    char *block = filled(MiB);
    void *unchanged = block;
    CHECK((errno = 0, malloc(too_much) == NULL) && errno == ENOMEM);
    CHECK(calloc(too_much, too_much) == NULL && posix_memalign(&unchanged, 64, too_much) == ENOMEM && unchanged == block);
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
        size_t size = rand_r(&state) % 8 ? 1 + (size_t)rand_r(&state) % 3000 : 60 * KiB + (size_t)rand_r(&state) % (200 * KiB);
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
    CHECK(dlsym(RTLD_NEXT, "start_tracking") != NULL); /* it comes after the program, and not after the core */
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
#define SCENARIO(name) {#name, name}
    static const struct {
        const char *name;
        void (*run)(void);
    } scenarios[] = {SCENARIO(family), SCENARIO(small_blocks), SCENARIO(mappings), SCENARIO(failures), SCENARIO(threads),
                     SCENARIO(forks), SCENARIO(libraries), SCENARIO(callers_of_the_loader), SCENARIO(signals), SCENARIO(bounded)};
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
