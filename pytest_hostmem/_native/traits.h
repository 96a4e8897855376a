/* What a holder search needs to know of a type or an object. */
#ifndef HOSTMEM_TRAITS_H
#define HOSTMEM_TRAITS_H

#include "module.h"

enum { KNOWN = 1, IS_STOP = 2, OWNS_NOTHING = 4, IS_EXTENSION = 8, IS_CLOSED = 16, IS_NDARRAY = 32 };

bool traits_prepare(void); /* once; it raises if it fails */

/* `stops`: a tuple of types. */
uint32_t traits_of_type(PyTypeObject *type, PyObject *stops);
bool is_runners_frame(PyObject *object);
bool is_local_class(PyTypeObject *type);
bool is_long_container(PyObject *object);
bool has_the_oldest(PyObject *objects); /* of the list of all tracked objects */

#endif
