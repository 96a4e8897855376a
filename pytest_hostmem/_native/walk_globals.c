/* Finds the library whose globals lead to given blocks. That tells a cache from memory that is lost. */
#include "module.h"

#include <link.h>

#include "targets.h"

static int add_globals(struct dl_phdr_info *info, size_t size, void *ranges) {
    (void)size;
    for (const ElfW(Phdr) *header = info->dlpi_phdr; header < info->dlpi_phdr + info->dlpi_phnum; header++) {
        /* Thread-local data lies outside its library, so an address inside it says whose that is. */
        uint64_t inside = info->dlpi_addr + header->p_vaddr;
        uint64_t start = header->p_type == PT_TLS ? (uintptr_t)info->dlpi_tls_data : inside;
        bool is_data = header->p_type == PT_TLS || (header->p_type == PT_LOAD && header->p_flags & PF_W);
        if (is_data && start != 0 &&
            !buffer_append(ranges, (uint64_t[]){inside, start, header->p_memsz}, 3 * sizeof(uint64_t)))
            return 1;
    }
    return 0;
}

FUNCTION(globals_of_libraries) {
    Buffer ranges = {0};
    bool is_whole;
    Py_BEGIN_ALLOW_THREADS
    is_whole = dl_iterate_phdr(add_globals, &ranges) == 0;
    Py_END_ALLOW_THREADS
    return as_bytes(&ranges, is_whole);
}

/* A library may keep an array. An object that the collector knows lies behind a header, and is not entered.
 */
static size_t size_as_object(void *context, Pending *from, const uintptr_t *head) {
    Range block = heap_python_block(&((Targets *)context)->heap, from->pointer);
    bool has_references = head[0] > 0 && head[0] < 1 << 20; /* a free block begins with a link */
    return block.address == from->pointer && has_references ? block.size : SIZE_MAX;
}

FUNCTION(find_in_globals) {
    const char *ranges, *heaps, *roots;
    Py_ssize_t ranges_size, heaps_size, roots_size;
    int is_glibc;
    long long work;
    if (!PyArg_ParseTuple(arguments, "y#y#py#L", &ranges, &ranges_size, &heaps, &heaps_size, &is_glibc,
                          &roots, &roots_size, &work))
        return NULL;
    Buffer room = {0};
    Targets *targets = buffer_extend(&room, sizeof *targets);
    if (targets == NULL)
        return PyErr_NoMemory();
    *targets = (Targets){.count = (size_t)ranges_size / sizeof(Range),
                         .heap = {.heaps = (const Range *)heaps, .count = (size_t)heaps_size / sizeof(Range)},
                         .is_glibc = is_glibc,
                         .size_as_object = size_as_object,
                         .context = targets,
                         .work_left = work};
    bool is_prepared = targets_prepare(targets, (const Range *)ranges), is_finished = true;
    size_t count = is_prepared ? (size_t)roots_size / sizeof(Range) : 0;
    for (size_t index = 0; index < count && targets->unclaimed > 0; index++) {
        targets_read_range(targets, ((const Range *)roots)[index], (uint32_t)index + 1);
        is_finished &= targets_follow_pointers(targets, UINT32_MAX);
    }
    PyObject *result = is_prepared ? Py_BuildValue("y#N", targets->claims.bytes,
                                                   (Py_ssize_t)(targets->count * sizeof(Claim)),
                                                   PyBool_FromLong(is_finished || targets->unclaimed == 0))
                                   : PyErr_NoMemory();
    targets_release(targets);
    buffer_release(&room);
    return result;
}

PyMethodDef global_functions[] = {
    METHOD(globals_of_libraries, METH_NOARGS),
    METHOD(find_in_globals, METH_VARARGS),
    {0},
};
