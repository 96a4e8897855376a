/* following.h, for Python. */
#include "module.h"

#include "cuda/wrappers.h"
#include "following.h"

FUNCTION(follow) {
    const char *folder;
    int is_forked;
    if (!PyArg_ParseTuple(arguments, "yp", &folder, &is_forked))
        return NULL;
    bool is_followed = following_start(folder, is_forked);
    if (is_followed)
        wrappers_start();
    return PyBool_FromLong(is_followed);
}

FUNCTION(name_role) {
    const char *role = PyUnicode_AsUTF8(arguments);
    if (role == NULL)
        return NULL;
    following_name_role(role);
    Py_RETURN_NONE;
}

FUNCTION(name_region) {
    unsigned region;
    const char *names;
    Py_ssize_t size;
    if (!PyArg_ParseTuple(arguments, "Iy#", &region, &names, &size))
        return NULL;
    following_name_region(region, names, (size_t)size);
    Py_RETURN_NONE;
}

FUNCTION(start_unwinding) { return PyBool_FromLong(following_start_unwinding()); }

FUNCTION(finish_record) {
    following_finish();
    Py_RETURN_NONE;
}

PyMethodDef following_functions[] = {
    METHOD(follow, METH_VARARGS),       METHOD(name_role, METH_O),
    METHOD(name_region, METH_VARARGS),  METHOD(start_unwinding, METH_NOARGS),
    METHOD(finish_record, METH_NOARGS), {0},
};
