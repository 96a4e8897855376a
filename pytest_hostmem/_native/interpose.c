#include "interpose.h"

#include <dlfcn.h>
#include <errno.h>
#include <link.h>
#include <stdatomic.h>
#include <string.h>
#include <sys/auxv.h>
#include <sys/mman.h>
#include <unistd.h>
#include <unwind.h>

#include "frames.h"
#include "loader.h"
#include "locks.h"

__attribute__((used)) static _Atomic uint32_t loads __asm__("hostmem_loads");
__attribute__((used)) static void *look_up(void *library, const char *name) __asm__("hostmem_look_up");

#define ASSEMBLY(name, body) \
    __asm__(".pushsection .text\n.p2align 4\n.globl " name "\n.hidden " name "\n.type " name \
            ", %function\n" name ":\n.cfi_startproc\n" body ".cfi_endproc\n.popsection\n")

/* dlopen is only counted. dlsym is left alone for RTLD_DEFAULT (0) and RTLD_NEXT (-1), which depend on the
 * caller. */
#if defined(__x86_64__)
enum { JUMP_SLOT = R_X86_64_JUMP_SLOT, GLOB_DAT = R_X86_64_GLOB_DAT, POINTER = R_X86_64_64 };
ASSEMBLY("hook_dlopen", "endbr64\nlock incl hostmem_loads(%rip)\njmp dlopen@PLT\n");
ASSEMBLY("hook_dlsym", "endbr64\nlea 1(%rdi), %rax\ncmp $1, %rax\nja hostmem_look_up\njmp dlsym@PLT\n");
#elif defined(__aarch64__)
enum { JUMP_SLOT = R_AARCH64_JUMP_SLOT, GLOB_DAT = R_AARCH64_GLOB_DAT, POINTER = R_AARCH64_ABS64 };
ASSEMBLY("hook_dlopen", "hint 34\nadrp x9, hostmem_loads\nadd x9, x9, :lo12:hostmem_loads\n"
                        "1: ldxr w10, [x9]\nadd w10, w10, #1\nstxr w11, w10, [x9]\ncbnz w11, 1b\nb dlopen\n");
ASSEMBLY("hook_dlsym", "hint 34\nadd x9, x0, #1\ncmp x9, #1\nb.ls 1f\nb hostmem_look_up\n1: b dlsym\n");
#endif

/* The loader's counts at the last pass. Its lock orders the passes, which ThreadSanitizer cannot see. */
static struct {
    _Atomic unsigned long long additions, removals;
    _Atomic size_t libraries;
} patched;

static void *const volatile *_Atomic canary; /* a slot for malloc in a library that is never unloaded */
static uintptr_t allocator;                  /* an address inside it, unless it is the C library */
static atomic_bool stays_on_top;
static _Atomic ChooseLibrary choose_library;
static _Atomic Wrap wrap;
static _Atomic OnFound on_found;
static atomic_bool hooks_allocators;        /* else only the loader and the devices are hooked */
static atomic_bool has_unwrapped_libraries; /* those that were patched before there was a `wrap` */

typedef void Visit(const Library *library, Hook *hook, void **slot, const ElfW(Rela) *relocation);

static void each_slot(const Library *library, Visit *visit) {
    for (int table = 0; table < 2 && library->symbols != NULL && library->names != NULL; table++) {
        const ElfW(Rela) *relocation = library->tables[table].first;
        for (size_t left = library->tables[table].size / sizeof *relocation; left > 0; left--, relocation++) {
            unsigned type = ELF64_R_TYPE(relocation->r_info);
            const ElfW(Sym) *symbol = &library->symbols[ELF64_R_SYM(relocation->r_info)];
            if ((type != JUMP_SLOT && type != GLOB_DAT && type != POINTER) ||
                relocation->r_offset % sizeof(void *))
                continue;
            const char *name = library->names + symbol->st_name;
            if (name[0] == '_' && name[1] == 'Z' && name[2] != 'n' && name[2] != 'd' &&
                strncmp(name, "_ZN3c1027", 9) != 0)
                continue; /* nearly all: C++, but neither new, delete nor torch's report */
            for (Hook *hook = hooks; name[0] != '\0' && hook->name != NULL; hook++)
                if (hook->name[0] == name[0] && hook->name[1] == name[1] && strcmp(hook->name, name) == 0)
                    visit(library, hook, (void **)(library->info->dlpi_addr + relocation->r_offset),
                          relocation);
        }
    }
}

static bool is_in_writable_segment(const Library *library, uintptr_t address) {
    const struct dl_phdr_info *info = library->info;
    for (const ElfW(Phdr) *header = info->dlpi_phdr; header < info->dlpi_phdr + info->dlpi_phnum; header++)
        if (header->p_type == PT_LOAD && address - info->dlpi_addr - header->p_vaddr < header->p_memsz)
            return header->p_flags & PF_W;
    return false;
}

__attribute__((no_sanitize("address", "thread"))) static bool write_slot(const Library *library, void **slot,
                                                                         void *old, void *new) {
    size_t page = (size_t)getpagesize();
    void *own_page = (void *)((uintptr_t)slot / page * page);
    bool is_protected = (uintptr_t)slot >= library->relro_start && (uintptr_t)slot < library->relro_end;
    if (!is_in_writable_segment(library, (uintptr_t)slot) ||
        (is_protected && mprotect(own_page, page, PROT_READ | PROT_WRITE) != 0))
        return false;
    __atomic_compare_exchange_n(slot, &old, new, false, __ATOMIC_RELEASE, __ATOMIC_RELAXED);
    if (is_protected)
        mprotect(own_page, page, PROT_READ);
    return true;
}

static bool is_unbound_call(const Library *library, const ElfW(Rela) *relocation, void *value) {
    const ElfW(Sym) *symbol = &library->symbols[ELF64_R_SYM(relocation->r_info)];
    return ELF64_R_TYPE(relocation->r_info) == JUMP_SLOT && library_contains(library, (uintptr_t)value) &&
           (uintptr_t)value != library->info->dlpi_addr + symbol->st_value;
}

static void wrap_slots(const Library *library) {
    for (int table = 0; table < 2 && library->symbols != NULL && library->names != NULL; table++) {
        const ElfW(Rela) *relocation = library->tables[table].first;
        for (size_t left = library->tables[table].size / sizeof *relocation; left > 0; left--, relocation++) {
            unsigned type = ELF64_R_TYPE(relocation->r_info);
            void **slot = (void **)(library->info->dlpi_addr + relocation->r_offset);
            size_t symbol = ELF64_R_SYM(relocation->r_info);
            const char *name = library->names + library->symbols[symbol].st_name;
            if ((type != JUMP_SLOT && type != GLOB_DAT) ||
                (strncmp(name, "cu", 2) != 0 && strncmp(name, "_ZN2at4cuda2", 12) != 0))
                continue;
            void *value = *slot;
            void *target =
                is_unbound_call(library, relocation, value) ? loader_choice(library, symbol) : value;
            void *wrapper = wrap(name, target, library->info->dlpi_name);
            if (wrapper != target)
                write_slot(library, slot, value, wrapper);
        }
    }
}

__attribute__((no_sanitize("address", "thread"))) static void
patch_slot(const Library *library, Hook *hook, void **slot, const ElfW(Rela) *relocation) {
    void *value = *(void *volatile *)slot;
    size_t symbol = ELF64_R_SYM(relocation->r_info);
    /* Not a variable of the program's. With -fno-plt, as in conda's Python, calls go through GLOB_DAT. */
    bool is_loaders = ELF64_R_TYPE(relocation->r_info) != POINTER;
    bool is_unbound = is_unbound_call(library, relocation, value);
    if (hook->binding == ON_SIGHT && hook->original == NULL && is_loaders && !is_unbound)
        hook->original = value;
    bool is_for_devices = hook->binding == ON_SIGHT || hook->hook == hook_dlopen || hook->hook == hook_dlsym;
    if (hook->hook == NULL || hook->original == NULL || !(hooks_allocators || is_for_devices))
        return;
    /* A library that is bound to an allocator of its own, or is yet to be, must keep it. */
    void *target = is_unbound && hook->binding != ON_SIGHT ? loader_choice(library, symbol) : value;
    bool is_ours_to_take = target == hook->original || (hook->own_slot != NULL && target == *hook->own_slot);
    if (is_ours_to_take && write_slot(library, slot, value, hook->hook) && hook == hooks && is_loaders &&
        canary == NULL)
        canary = slot;
}

/* The loader and the unwinder allocate while they hold locks that unwinding needs. The allocator's mappings
 * are the blocks that it hands out. memray's allocations are not the test's. */
static bool is_left_alone(const Library *library) {
    const char *name = library->info->dlpi_name;
#ifdef __SANITIZE_THREAD__ /* it has the C library allocate before a new thread can run instrumented code */
    if (strstr(name, "/libc.so") != NULL)
        return true;
#endif
    return library_contains(library, (uintptr_t)&patched) || library_contains(library, getauxval(AT_BASE)) ||
           library_contains(library, allocator) || strstr(name, "/libgcc_s") != NULL ||
           strstr(name, "/_memray.") != NULL;
}

/* libgcc does so before version 12, or where it was built for a glibc before 2.35. */
static void note_if_it_lists_libraries(const Library *library, Hook *hook, void **slot,
                                       const ElfW(Rela) *relocation) {
    (void)library, (void)slot, (void)relocation;
    if (strcmp(hook->name, "dl_iterate_phdr") == 0)
        native_frames_need_the_loader();
}

typedef struct {
    unsigned long long additions;
    size_t position;
    bool may_wait, is_forced, is_outdated;
} Pass;

static int count_additions(struct dl_phdr_info *info, size_t size, void *pass) {
    (void)size;
    ((Pass *)pass)->additions = info->dlpi_adds;
    return 1;
}

static int patch_library(struct dl_phdr_info *info, size_t size, void *argument) {
    (void)size;
    Pass *pass = argument;
    if ((pass->is_outdated = info->dlpi_adds != pass->additions))
        return 1;
    if (pass->position == 0 && (pass->is_forced || info->dlpi_subs != patched.removals)) {
        patched.libraries = 0;
        patched.removals = info->dlpi_subs;
    }
    if (pass->position++ < patched.libraries) /* new ones come last */
        return 0;
    Library library = library_describe(info);
    if (strstr(info->dlpi_name, "/_greenlet.") != NULL)
        native_frames_note_greenlet(library.start, library.end);
    if (library_contains(&library, (uintptr_t)_Unwind_Backtrace) ||
        strstr(info->dlpi_name, "/libgcc_s") != NULL)
        each_slot(&library, note_if_it_lists_libraries);
    if (!is_left_alone(&library))
        each_slot(&library, patch_slot);
    if (wrap != NULL && !is_left_alone(&library))
        wrap_slots(&library);
    patched.libraries = pass->position;
    return 0;
}

bool interpose_is_intact(void) { return canary != NULL && *canary == hooks[0].hook; }
bool interpose_has_rival(void) {
    return hooks[0].own_slot != NULL && *hooks[0].own_slot != hooks[0].original;
}
uint32_t interpose_loads(void) { return loads; }
void interpose_stay_on_top(bool is_wanted) { stays_on_top = is_wanted; }
void interpose_steer_dlsym(ChooseLibrary choose) { choose_library = choose; }

void interpose_wrap(Wrap chosen, OnFound listener) {
    on_found = listener;
    if (atomic_exchange(&wrap, chosen) == NULL)
        has_unwrapped_libraries = true;
}

static bool each_library(int (*visit)(struct dl_phdr_info *, size_t, void *), Pass *pass) {
    if (!loader_lock(pass->may_wait))
        return false;
    dl_iterate_phdr(visit, pass);
    loader_unlock();
    return true;
}

bool interpose_update(bool is_forced) {
    enum { MOST_TRIES = 4 };
    Pass pass = {.may_wait = is_forced, .is_outdated = true};
    is_forced |= stays_on_top && !interpose_is_intact(); /* memray patches everything again at each dlopen */
    if ((interpose_has_rival() && !is_forced && !stays_on_top) || !gate_enter())
        return false;
    int error = errno;
    for (int tries = 0; pass.is_outdated && tries < MOST_TRIES; tries++) {
        /* A library is listed before it is relocated, and must not be touched until then. dladdr waits for
         * any dlopen in another thread, so all that were counted before it are complete. */
        Dl_info unused;
        pass = (Pass){.may_wait = pass.may_wait, .is_forced = is_forced, .is_outdated = true};
        if (!each_library(count_additions, &pass))
            break;
        if (!is_forced && pass.additions == patched.additions) {
            pass.is_outdated = false;
            break;
        }
        dladdr((void *)1, &unused);
        each_library(patch_library, &pass);
    }
    if (!pass.is_outdated)
        patched.additions = pass.additions;
    errno = error;
    gate_leave();
    return !pass.is_outdated;
}

typedef struct {
    uintptr_t inside;
    void *from, *to;
    bool was_found;
} Replacement;

__attribute__((no_sanitize("address", "thread"))) static int replace_in(struct dl_phdr_info *info,
                                                                        size_t size, void *argument) {
    (void)size;
    Replacement *job = argument;
    Library library = library_describe(info);
    if (!library_contains(&library, job->inside))
        return 0;
    for (const ElfW(Phdr) *header = info->dlpi_phdr; header < info->dlpi_phdr + info->dlpi_phnum; header++) {
        void **slot = (void **)(info->dlpi_addr + header->p_vaddr);
        for (size_t left = header->p_type == PT_GNU_RELRO ? header->p_memsz / sizeof *slot : 0; left > 0;
             left--, slot++)
            job->was_found |= *slot == job->from && write_slot(&library, slot, job->from, job->to);
    }
    return 1;
}

bool interpose_virtual(const void *inside, void *function, void *hook) {
    Replacement job = {(uintptr_t)inside, function, hook, false};
    if (function != NULL && gate_enter()) {
        dl_iterate_phdr(replace_in, &job);
        gate_leave();
    }
    return job.was_found;
}

/* Whoever loads a library asks for a function of it next, as Python does for an extension's. The caller
 * may hold the GIL, but dlsym would wait for the same lock as dladdr does. */
static void *look_up(void *library, const char *name) {
    static THREAD_LOCAL uint32_t seen;
    uint32_t now = loads;
    if (seen != now && interpose_update(false))
        seen = now;
    void *found = dlsym(choose_library == NULL ? library : choose_library(library, name), name);
    Dl_info asker;
    if (on_found != NULL && found != NULL)
        on_found(name, found);
    if (wrap == NULL || found == NULL || strncmp(name, "cu", 2) != 0 ||
        !dladdr(__builtin_return_address(0), &asker))
        return found;
    if (atomic_exchange(&has_unwrapped_libraries, false)) { /* only now, since few processes come this far */
        patched.removals = patched.additions = UINT64_MAX;  /* so that the next pass takes them all */
        interpose_update(false);
    }
    return wrap(name, found, asker.dli_fname);
}

/* Only a JUMP_SLOT holds the real function. In a program that is not position independent, the address that
 * dlsym gives is a stub that goes through the program's own slot, and so would lead back to the hook. */
static void note_own_slot(const Library *library, Hook *hook, void **slot, const ElfW(Rela) *relocation) {
    (void)library;
    if (hook->binding == STANDARD && ELF64_R_TYPE(relocation->r_info) == JUMP_SLOT) {
        hook->own_slot = slot;
        hook->original = *slot;
    }
}

static int find_own_slots(struct dl_phdr_info *info, size_t size, void *unused) {
    (void)size, (void)unused;
    Library library = library_describe(info);
    if (library_contains(&library, (uintptr_t)&patched))
        each_slot(&library, note_own_slot);
    return 0;
}

static void *library_of(const void *function) {
    Dl_info found;
    return function != NULL && dladdr(function, &found) ? found.dli_fbase : NULL;
}

static const char *find_originals(void) {
    if (!loader_start())
        return "this C library's loader is not laid out as glibc's";
    static atomic_bool are_found;
    if (!are_found) {
        dl_iterate_phdr(find_own_slots, NULL);
        void *home = library_of(hooks[0].original);
        void *libc = library_of(dlsym(RTLD_DEFAULT, "gnu_get_libc_version"));
        allocator = home == libc ? 0 : (uintptr_t)hooks[0].original;
        for (Hook *hook = hooks; hook->name != NULL; hook++) {
            if (hook->binding == STANDARD && hook->original == NULL)
                return "the C extension was built without a procedure linkage table";
            if (strcmp(hook->name, "malloc_usable_size") == 0 && library_of(hook->original) != home)
                return "malloc is replaced by one that does not tell the size of a block";
            /* The C library's own calls are hooked, so its free_sized would count twice. */
            void *defined =
                hook->binding == ALLOCATORS && allocator != 0 ? dlsym(RTLD_DEFAULT, hook->name) : NULL;
            if (defined != NULL && library_of(defined) == home)
                hook->original = defined;
        }
        dlerror(); /* what was not found is no error of the next caller's */
    }
    are_found = true;
    return NULL;
}

const char *interpose_start_for_devices(void) {
    const char *obstacle = find_originals();
    has_unwrapped_libraries = false;
    return obstacle != NULL ? obstacle : interpose_update(true) ? NULL : "libraries were being loaded";
}

const char *interpose_start(void) {
    const char *obstacle = find_originals();
    if (obstacle != NULL)
        return obstacle;
    hooks_allocators = true;
    interpose_update(true);
    return interpose_is_intact() ? NULL : "no library's calls to malloc could be redirected";
}
