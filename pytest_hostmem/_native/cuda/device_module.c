/* devices.h and its sources, for Python. */
#include "../module.h"

#include "../interpose.h"
#include "driver.h"
#include "frameworks.h"
#include "wrappers.h"

FUNCTION(hook_devices) {
    const char *obstacle;
    Py_BEGIN_ALLOW_THREADS
    wrappers_start();
    driver_find(); /* in case it has been started already */
    if ((obstacle = interpose_start_for_devices()) == NULL)
        frameworks_hook_torch();
    Py_END_ALLOW_THREADS
    if (obstacle == NULL)
        frameworks_hook_cupy();
    return Py_BuildValue("z", obstacle);
}

FUNCTION(read_device_stacks) {
    devices_read_stacks(arguments == Py_True);
    Py_RETURN_NONE;
}

FUNCTION(device_levels) {
    DeviceLevels levels;
    if (!devices_read(&levels, arguments == Py_True))
        return without_tables();
    return PyBytes_FromStringAndSize((const char *)&levels, sizeof levels);
}

FUNCTION(pools_of_driver) {
    uint64_t pools[MOST_POOLS];
    int count = driver_pools(pools);
    return count < 0 ? Py_NewRef(Py_None)
                     : PyBytes_FromStringAndSize((const char *)pools, count * (Py_ssize_t)sizeof *pools);
}

FUNCTION(is_set_aside) {
    unsigned long long address = PyLong_AsUnsignedLongLong(arguments);
    return PyErr_Occurred() ? NULL : PyBool_FromLong(devices_block_at(address).is_aside);
}

FUNCTION(note_reserved) {
    unsigned long long key, within, size;
    if (!PyArg_ParseTuple(arguments, "KKK", &key, &within, &size))
        return NULL;
    if (size > 0)
        devices_reserved_by(key, within, size);
    else
        devices_taken_back(key);
    Py_RETURN_NONE;
}

PyMethodDef device_functions[] = {
    METHOD(hook_devices, METH_NOARGS),
    METHOD(read_device_stacks, METH_O),
    METHOD(device_levels, METH_O),
    METHOD(pools_of_driver, METH_NOARGS),
    METHOD(note_reserved, METH_VARARGS),
    METHOD(is_set_aside, METH_O),
    {0},
};
