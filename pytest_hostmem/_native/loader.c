#include "loader.h"

#include <dlfcn.h>
#include <pthread.h>
#include <sys/syscall.h>
#include <unistd.h>

/* The loader guards its data in ways that the sanitizers cannot see. */
#define READS_THE_LOADER __attribute__((no_sanitize("address", "thread")))

enum { INLINE_SCOPES = 4, FARTHEST_SCOPES = 2048 };

/* glibc's r_scope_elem: libraries in the order in which they are searched. */
typedef struct {
    const struct link_map **members;
    unsigned count;
} Scope;

/* l_scope_mem, l_scope_max and l_scope in the private part of a link_map. The array keeps a library's first
 * scopes also when more have been added elsewhere. RTLD_DEEPBIND puts another before the global one. */
typedef struct {
    const Scope *first[INLINE_SCOPES];
    size_t capacity;
    const void *all;
} Scopes;

static const struct link_map *program; /* the head of the list */
static size_t scopes_offset;
static pthread_mutex_t *list_lock;

/* Our threads take the loader's lock only while they hold this, and wait for nothing meanwhile. So whoever
 * gets this and then finds that lock taken knows that it is a stranger's. */
static pthread_mutex_t turn = PTHREAD_MUTEX_INITIALIZER;

bool loader_lock(bool may_wait) {
    for (;;) {
        pthread_mutex_lock(&turn);
        if (pthread_mutex_trylock(list_lock) == 0)
            return true;
        pthread_mutex_unlock(&turn);
        if (!may_wait)
            return false;
        pthread_mutex_lock(list_lock);
        pthread_mutex_unlock(list_lock);
    }
}

void loader_unlock(void) {
    pthread_mutex_unlock(list_lock);
    pthread_mutex_unlock(&turn);
}

static const Scopes *scopes_of(const struct link_map *map) {
    return (const Scopes *)((const char *)map + scopes_offset);
}

static bool is_part_of(const Scope *scope, const struct link_map *map) {
    return (uintptr_t)scope - (uintptr_t)map < scopes_offset;
}

typedef struct {
    const char *name, *version;
    const ElfW(Dyn) *only; /* the library to look in, or NULL for all */
    void *found;
} Query;

static int look_in_library(struct dl_phdr_info *info, size_t size, void *argument) {
    (void)size;
    Query *query = argument;
    Library library = library_describe(info);
    if (query->only != NULL && query->only != library.dynamic)
        return 0;
    query->found = library_definition(&library, query->name, query->version);
    return query->found != NULL || query->only != NULL;
}

/* A scope lies in the link_map of the library that dlopen was asked for, which may have been unloaded. */
READS_THE_LOADER static bool is_loaded(const Scope *scope) {
    const struct link_map *map = program;
    while (map != NULL && !is_part_of(scope, map))
        map = map->l_next;
    return map != NULL;
}

READS_THE_LOADER void *loader_choice(const Library *library, size_t symbol) {
    Query query = {.name = library->names + library->symbols[symbol].st_name,
                   .version = library_version_of(library, symbol)};
    const struct link_map *map = program;
    while (map != NULL && map->l_ld != library->dynamic)
        map = map->l_next;
    for (size_t index = 0; map != NULL && index < INLINE_SCOPES && query.found == NULL; index++) {
        const Scope *scope = scopes_of(map)->first[index];
        /* The global scope can move under us. It begins as the list does, and that part has the allocator. */
        if (is_part_of(scope, program)) {
            query.only = NULL;
            dl_iterate_phdr(look_in_library, &query);
            break;
        }
        if (!is_loaded(scope))
            break;
        for (unsigned member = 0; member < scope->count && query.found == NULL; member++) {
            query.only = scope->members[member]->l_ld;
            dl_iterate_phdr(look_in_library, &query);
        }
    }
    return query.found;
}

/* The program has one scope, the global one, which lies in its own link_map. */
READS_THE_LOADER static bool find_scopes(void) {
    for (scopes_offset = sizeof *program; scopes_offset < FARTHEST_SCOPES; scopes_offset += sizeof(void *)) {
        const Scopes *scopes = scopes_of(program);
        if (scopes->all == scopes && scopes->capacity == INLINE_SCOPES &&
            is_part_of(scopes->first[0], program))
            return scopes->first[0]->members[0] == program;
    }
    return false;
}

typedef struct {
    const char *start, *end;
} Range;

/* It is the one mutex in the loader's data that a callback's thread holds. */
READS_THE_LOADER static int find_list_lock(struct dl_phdr_info *info, size_t size, void *argument) {
    (void)info, (void)size;
    const Range *data = argument;
    int thread = (int)syscall(SYS_gettid), found = 0;
    for (const char *place = data->start; place + sizeof *list_lock <= data->end; place += sizeof(void *)) {
        pthread_mutex_t *mutex = (pthread_mutex_t *)place;
        if (mutex->__data.__owner == thread && mutex->__data.__kind == PTHREAD_MUTEX_RECURSIVE &&
            mutex->__data.__count > 0 && mutex->__data.__lock != 0)
            list_lock = found++ == 0 ? mutex : NULL;
    }
    return 1;
}

static void free_turn(void) { turn = (pthread_mutex_t)PTHREAD_MUTEX_INITIALIZER; }

bool loader_start(void) {
    if (list_lock != NULL)
        return true;
    Dl_info unused;
    const ElfW(Sym) *symbol = NULL;
    const char *data = dlsym(RTLD_DEFAULT, "_rtld_global");
    void *handle = dlopen(NULL, RTLD_LAZY);
    if (data == NULL || !dladdr1(data, &unused, (void **)&symbol, RTLD_DL_SYMENT) || symbol == NULL ||
        handle == NULL || dlinfo(handle, RTLD_DI_LINKMAP, &program) != 0 || !find_scopes())
        return false;
    dl_iterate_phdr(find_list_lock, &(Range){data, data + symbol->st_size});
    pthread_atfork(NULL, NULL, free_turn);
    return list_lock != NULL;
}
