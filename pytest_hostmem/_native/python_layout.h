/* The interpreter's private frames, for each version. Include it first. */
#ifndef HOSTMEM_PYTHON_LAYOUT_H
#define HOSTMEM_PYTHON_LAYOUT_H

#define Py_BUILD_CORE_MODULE
#include "module.h"

#if PY_VERSION_HEX < 0x03100000 && !defined(Py_GIL_DISABLED)
#define KNOWS_FRAMES

#if PY_VERSION_HEX >= 0x030E0000
#include <internal/pycore_interpframe_structs.h>
#define CODE_OF(frame) ((const PyCodeObject *)((frame).f_executable.bits & ~(uintptr_t)3))
#define LOCAL_OF(frame, index) \
    (((frame).localsplus[index].bits & 3) == 3 \
         ? NULL \
         : (PyObject *)((frame).localsplus[index].bits & ~(uintptr_t)3))
#define IS_SHIM(frame) ((frame).owner >= FRAME_OWNED_BY_INTERPRETER)
#else
#include <internal/pycore_frame.h>
#if PY_VERSION_HEX >= 0x030D0000
#define CODE_OF(frame) ((const PyCodeObject *)(frame).f_executable)
#else
#define CODE_OF(frame) ((const PyCodeObject *)(frame).f_code)
#endif
#define LOCAL_OF(frame, index) ((frame).localsplus[index])
#define IS_SHIM(frame) ((frame).owner > FRAME_OWNED_BY_FRAME_OBJECT)
#endif

/* No two code objects have the same, unless it is 0. */
#if PY_VERSION_HEX >= 0x030C0000
#define VERSION_OF(code) ((code)->co_version)
#else
#define VERSION_OF(code) 0u
#endif

#if PY_VERSION_HEX >= 0x030D0000
#define INSTRUCTION_OF(frame) ((const char *)(frame).instr_ptr)
#define INNERMOST_OF(thread) ((thread)->current_frame)
#else
#define INSTRUCTION_OF(frame) ((const char *)(frame).prev_instr)
/* A thread is listed a moment before it is set up, and without the GIL. */
#define INNERMOST_OF(thread) ((thread)->cframe == NULL ? NULL : (thread)->cframe->current_frame)
#endif

#endif
#endif
