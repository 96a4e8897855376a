#include "traits.h"

#include <frameobject.h>

#include "ndarray.h"

static bool is_among(PyTypeObject *type, PyTypeObject *const *bases, size_t count) {
    while (count-- > 0)
        if (PyType_IsSubtype(type, bases[count]))
            return true;
    return false;
}

/* Their buffers are not cleared, so what looks like a pointer there is a stale one. */
static bool holds_only_data(const PyTypeObject *type) {
    for (; type != NULL; type = type->tp_base)
        if (strncmp(type->tp_name, "_io.", 4) == 0 || strcmp(type->tp_name, "collections.deque") == 0)
            return true;
    return false;
}

/* Every class that a class statement makes has this function. */
static traverseproc traverse_of_classes;

bool traits_prepare(void) {
    PyObject *made = PyObject_CallFunction((PyObject *)&PyType_Type, "s(){}", "Class");
    if (made == NULL)
        return false;
    traverse_of_classes = ((PyTypeObject *)made)->tp_traverse;
    Py_DECREF(made);
    return true;
}

/* A class statement adds no native pointers. */
static const PyTypeObject *base_in_c(const PyTypeObject *type) {
    while (type->tp_traverse == traverse_of_classes && type->tp_base != NULL)
        type = type->tp_base;
    return type;
}

uint32_t traits_of_type(PyTypeObject *type, PyObject *stops) {
    PyTypeObject *closed[] = {&PyModule_Type, &PyCode_Type, &PyMethodDescr_Type, &PyWrapperDescr_Type,
                              &PyGetSetDescr_Type};
    PyTypeObject *plain[] = {&PyLong_Type,        &PyFloat_Type,         &PyComplex_Type,
                             &PyBytes_Type,       &PyTuple_Type,         &PyType_Type,
                             &_PyWeakref_RefType, &_PyWeakref_ProxyType, &_PyWeakref_CallableProxyType,
                             &PyCell_Type,        &PyFunction_Type,      &PyMethod_Type,
                             &PyCFunction_Type,   &PyFrame_Type,         &PyTraceBack_Type,
                             &PyGen_Type,         &PyCoro_Type,          &PyAsyncGen_Type,
                             &PyProperty_Type,    &PyMemberDescr_Type};
    PyTypeObject *with_storage[] = {
        &PyList_Type,    &PyDict_Type,      &PySet_Type,        &PyFrozenSet_Type,
        &PyUnicode_Type, &PyByteArray_Type, &PyMemoryView_Type, (PyTypeObject *)PyExc_BaseException};
    uint32_t traits = KNOWN;
    if (is_among(type, (PyTypeObject **)PySequence_Fast_ITEMS(stops), (size_t)PyTuple_GET_SIZE(stops)))
        traits |= IS_STOP;
    if (is_among(type, closed, Py_ARRAY_LENGTH(closed)))
        traits |= IS_CLOSED | OWNS_NOTHING;
    else if (is_among(type, plain, Py_ARRAY_LENGTH(plain)) ||
             base_in_c(type)->tp_basicsize <= (Py_ssize_t)sizeof(PyObject))
        traits |= OWNS_NOTHING;
    else if (!is_among(type, with_storage, Py_ARRAY_LENGTH(with_storage)) && !holds_only_data(type))
        traits |= IS_EXTENSION | (is_ndarray_type(type) ? IS_NDARRAY : 0);
    return traits;
}

/* A traceback's frames lead up to pytest's own, and from there everywhere. */
bool is_runners_frame(PyObject *object) {
    if (!PyFrame_Check(object))
        return false;
    PyCodeObject *code = PyFrame_GetCode((PyFrameObject *)object);
    const char *file = PyUnicode_IS_ASCII(code->co_filename) ? PyUnicode_DATA(code->co_filename) : "";
    Py_DECREF(code);
    return strstr(file, "/_pytest/") != NULL || strstr(file, "/pluggy/") != NULL;
}

/* Any other class is found by its name in a module, which is the better path. */
bool is_local_class(PyTypeObject *type) {
    PyObject *name =
        PyType_HasFeature(type, Py_TPFLAGS_HEAPTYPE) ? ((PyHeapTypeObject *)type)->ht_qualname : NULL;
    return name != NULL && PyUnicode_IS_ASCII(name) && strchr(PyUnicode_DATA(name), '<') != NULL;
}

bool is_long_container(PyObject *object) {
    enum { LONG = 10000 };
    if (PyList_Check(object) || PyTuple_Check(object))
        return Py_SIZE(object) > LONG;
    return PyDict_Check(object) ? PyDict_GET_SIZE(object) > LONG
                                : PyAnySet_Check(object) && PySet_GET_SIZE(object) > LONG;
}

/* gc.freeze() takes all objects of its time off the collector's lists, and so this one too. */
bool has_the_oldest(PyObject *objects) {
    PyObject *modules = PyImport_GetModuleDict();
    for (Py_ssize_t index = 0; index < PyList_GET_SIZE(objects); index++)
        if (PyList_GET_ITEM(objects, index) == modules)
            return true;
    return false;
}
