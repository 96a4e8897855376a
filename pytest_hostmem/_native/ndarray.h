/* The start of NumPy's array and dtype, which its binary interface has always had. */
#ifndef HOSTMEM_NDARRAY_H
#define HOSTMEM_NDARRAY_H

#include "module.h"

typedef struct {
    PyObject head;
    PyTypeObject *scalar;
    char kind;
} Dtype;

typedef struct {
    PyObject head;
    char *data;
    int dimensions;
    Py_ssize_t *shape, *strides;
    PyObject *base;
    Dtype *dtype;
} Ndarray;

static inline bool is_ndarray_type(const PyTypeObject *type) {
    for (; type != NULL; type = type->tp_base)
        if (strcmp(type->tp_name, "numpy.ndarray") == 0)
            return type->tp_basicsize >= (Py_ssize_t)sizeof(Ndarray);
    return false;
}

/* Not objects, records or strings of any length, which have pointers. */
static inline bool ndarray_has_only_data(const Ndarray *array) {
    return array->dtype != NULL && memchr("biufcmMSU", array->dtype->kind, 9) != NULL;
}

/* What lends it its memory, if that is no array. Else NULL. */
static inline PyObject *ndarray_lender(const Ndarray *array) {
    PyObject *base = array->base;
    while (base != NULL && is_ndarray_type(Py_TYPE(base)))
        base = ((const Ndarray *)base)->base;
    return base;
}

#endif
