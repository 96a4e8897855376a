/* Python counts how often the GIL has changed hands, but has no public function that tells. */
#define Py_BUILD_CORE_MODULE
#include <Python.h>

#include "gil.h"

#if PY_VERSION_HEX < 0x030F0000 && !defined(Py_GIL_DISABLED)
#include <internal/pycore_interp.h>
#include <internal/pycore_runtime.h>

const volatile unsigned long *gil_switch_counter(void) {
    if (Py_Version != PY_VERSION_HEX) /* even a patch release may move the field */
        return NULL;
#if PY_VERSION_HEX >= 0x030C0000
    return &PyInterpreterState_Get()->ceval.gil->switch_number;
#else
    return &_PyRuntime.ceval.gil.switch_number;
#endif
}
#else
const volatile unsigned long *gil_switch_counter(void) { return NULL; }
#endif
