/* Finds the Python objects that hold given blocks, and a short path to each.
 *
 * No Python runs during a walk, so no object moves or goes, and none of the user's code is called.
 */
#include "module.h"

#include "ndarray.h"
#include "paths.h"
#include "targets.h"
#include "traits.h"
#include "untracked_dict.h"

enum { LONGEST_BODY = 4 * KiB };

/* What is known of an object. A module's globals are fenced: they are entered only as a root. */
enum { MET = 1, FENCED = 2 };

/* Roots of one rank. */
typedef struct {
    uint32_t first, end; /* their nodes, and those that they lead to */
    unsigned most_hops;
} Tier;

typedef struct {
    Targets targets;
    Buffer nodes, tiers;
    Buffer long_containers; /* their nodes, entered last so that a data set does not use up all the work */
    Map seen, types;
    PyObject *stops;      /* a tuple of types, whose instances are entered only as roots */
    PyObject *everything; /* NULL, or the list of all tracked objects, which is one more reference to each */
    uint32_t current;
    int64_t work; /* each part of each tier has it all, so that a large one does not starve the rest */
    bool heeds_stops, is_flat; /* flat: every tracked object is a root */
    bool is_all_listed;        /* in `everything` */
    bool has_failed, ran_out;  /* of memory; of work, in any tier */
} Walk;

static Node *node(Walk *walk, uint32_t number) { return &ITEMS(walk->nodes, Node)[number - 1]; }

static uint32_t traits_of(Walk *walk, PyTypeObject *type) {
    uint32_t traits = map_get(&walk->types, (uintptr_t)type);
    if (traits != 0)
        return traits;
    traits = traits_of_type(type, walk->stops);
    map_put(&walk->types, (uintptr_t)type, traits);
    return traits;
}

/* For an instance of an extension's type that the walk has not met, such as protobuf's arena. Else SIZE_MAX.
 */
static size_t size_of_unmet(Walk *walk, uintptr_t type_address) {
    PyTypeObject type;
    if (type_address < 4096 || type_address % 8 != 0 || type_address >> 48 ||
        !heap_read(&walk->targets.heap, &type, type_address, sizeof type) ||
        ((PyObject *)&type)->ob_type != &PyType_Type)
        return SIZE_MAX;
    bool is_plain =
        type.tp_flags & Py_TPFLAGS_HAVE_GC || type.tp_itemsize != 0 || type.tp_basicsize > LONGEST_BODY;
    return is_plain || type.tp_basicsize < 0 ? 0 : (size_t)type.tp_basicsize;
}

/* An array of objects or records owns the dicts that it points to. Moves `from` on to the dict's values. */
static size_t size_of_values(Walk *walk, Pending *from) {
    PyObject *owner = node(walk, from->owner)->object;
    if (from->hops > CLOSE || !(traits_of(walk, Py_TYPE(owner)) & IS_NDARRAY) ||
        ndarray_has_only_data((Ndarray *)owner))
        return 0;
    DictValues values = untracked_dict_values(&walk->targets.heap, from->pointer);
    Claim *claim = targets_hit(&walk->targets, values.table);
    if (claim != NULL)
        targets_claim(&walk->targets, claim, from->owner, from->hops);
    from->pointer = values.in_use.address;
    return values.in_use.size;
}

/* What a native pointer leads to may be a Python object that the collector does not show us, such as an
 * array's base. Gives the bytes of it to read, or SIZE_MAX if it is no object. Other kinds would lead into
 * the whole interpreter. */
static size_t size_as_object(void *context, Pending *from, const uintptr_t *head) {
    Walk *walk = context;
    PyTypeObject *type = (PyTypeObject *)head[1];
    uint32_t traits = type == NULL ? 0 : map_get(&walk->types, (uintptr_t)type);
    if (traits == 0)
        return from->hops <= CLOSE ? size_of_unmet(walk, head[1]) : SIZE_MAX;
    if (head[0] == 0 || traits & IS_STOP || map_get(&walk->seen, from->pointer) != 0)
        return 0;
    if (type == &PyDict_Type)
        return size_of_values(walk, from);
    if (type == &PyTuple_Type)
        return (size_t)type->tp_basicsize + (head[2] < LONGEST_BODY ? head[2] : 0) * sizeof(PyObject *);
    return traits & IS_EXTENSION || type == &PyList_Type || type == &PyByteArray_Type
               ? (size_t)type->tp_basicsize
               : 0;
}

static uint32_t add_node(Walk *walk, PyObject *object, uint32_t parent) {
    walk->has_failed |=
        !buffer_append(&walk->nodes, &(Node){.object = object, .parent = parent}, sizeof(Node));
    return walk->has_failed ? 0 : (uint32_t)COUNT(walk->nodes, Node);
}

static uint32_t next_number(Walk *walk) { return (uint32_t)COUNT(walk->nodes, Node) + 1; }

/* Claims the blocks that an object's fields point into. Pointers behind an extension's are queued. */
static void read_fields(Walk *walk, uint32_t number, bool is_extension) {
    Targets *targets = &walk->targets;
    PyObject *object = node(walk, number)->object;
    const PyTypeObject *type = Py_TYPE(object);
    size_t size = type->tp_basicsize < LONGEST_BODY ? (size_t)type->tp_basicsize : LONGEST_BODY;
    for (size_t offset = sizeof(PyObject); offset + sizeof(uintptr_t) <= size; offset += sizeof(uintptr_t)) {
        uintptr_t word = *(const uintptr_t *)((const char *)object + offset);
        if (word == 0 || (Py_ssize_t)offset == type->tp_weaklistoffset)
            continue;
        Claim *claim = targets_hit(targets, word);
        /* Only a view points into the middle of a block. Elsewhere that is padding, or two integers. */
        if (claim != NULL && (PyObject_CheckBuffer(object) || targets_is_believed(targets, claim, word)))
            targets_claim(targets, claim, number, 0);
        if (is_extension && heap_has(&targets->heap, word) && map_get(&walk->seen, word) == 0)
            targets_queue_pointer(targets, word, number, 1);
        if (is_extension && offset > sizeof(PyObject))
            targets_queue_table(targets, (const uintptr_t *)((const char *)object + offset) - 1, number, 1);
    }
}

/* Before Python 3.13 an instance keeps its attributes in a block of their own, which a word before it points
 * into. */
static uintptr_t attributes_of(PyObject *object) {
#if PY_VERSION_HEX < 0x030D0000
    if (PyType_HasFeature(Py_TYPE(object), Py_TPFLAGS_MANAGED_DICT))
        return ((const uintptr_t *)object)[PY_VERSION_HEX < 0x030C0000 ? -4 : -3];
#endif
    (void)object;
    return 0;
}

/* What is certain: an object holds the block that it lies in, and a container or an array holds its storage.
 */
static void claim_for(Walk *walk, uint32_t number, uint32_t traits) {
    PyObject *object = node(walk, number)->object;
    Claim *claim = targets_hit(&walk->targets, (uintptr_t)object);
    if (claim != NULL)
        targets_claim(&walk->targets, claim, number, 0);
    if ((claim = targets_hit(&walk->targets, attributes_of(object))) != NULL)
        targets_claim(&walk->targets, claim, number, 0);
    if (PyType_Check(object) && PyType_HasFeature((PyTypeObject *)object, Py_TPFLAGS_HEAPTYPE) &&
        (claim = targets_hit(&walk->targets, (uintptr_t)((PyHeapTypeObject *)object)->ht_cached_keys)) !=
            NULL)
        targets_claim(&walk->targets, claim, number, 0); /* the keys that its instances share */
    if (traits & OWNS_NOTHING || (PyUnicode_Check(object) && PyUnicode_IS_COMPACT(object)))
        return;
    if (!(traits & IS_EXTENSION) || PyObject_CheckBuffer(object))
        read_fields(walk, number, false);
}

static void read_extensions(Walk *walk, uint32_t first, uint32_t end) {
    for (uint32_t number = first; number < end && walk->targets.unclaimed > 0; number++) {
        if (!node(walk, number)->is_extension)
            continue;
        PyObject *object = node(walk, number)->object;
        /* What looks like a pointer among numbers, or in the slack after them, is a stale one. */
        if (traits_of(walk, Py_TYPE(object)) & IS_NDARRAY && ndarray_has_only_data((Ndarray *)object))
            targets_queue_pointer(&walk->targets, (uintptr_t)ndarray_lender((Ndarray *)object), number, 1);
        else
            read_fields(walk, number, true);
    }
}

static bool has_one_path(Walk *walk, PyObject *object) {
    return Py_REFCNT(object) == 1 ||
           (Py_REFCNT(object) == 2 && walk->is_all_listed && PyObject_GC_IsTracked(object));
}

/* The collector does not look into code, and only a full search can afford to. */
static bool is_code_to_enter(Walk *walk, PyObject *object) {
    return walk->everything != NULL && PyCode_Check(object);
}

static int visit(PyObject *child, void *argument) {
    Walk *walk = argument;
    if (--walk->targets.work_left < 0 || walk->has_failed)
        return 1;
    uint32_t traits = traits_of(walk, Py_TYPE(child));
    bool has_children = PyObject_IS_GC(child) && !(traits & IS_CLOSED);
    if ((walk->heeds_stops && (traits & IS_STOP || is_runners_frame(child))) ||
        (walk->is_flat && has_children && PyObject_GC_IsTracked(child)) ||
        (child == (PyObject *)Py_TYPE(node(walk, walk->current)->object) &&
         !is_local_class((PyTypeObject *)child)))
        return 0;
    /* Most objects are numbers or text, or have one reference and so one path. Neither needs remembering. */
    if (!has_children && traits & OWNS_NOTHING && !is_code_to_enter(walk, child) &&
        targets_hit(&walk->targets, (uintptr_t)child) == NULL)
        return 0;
    if (!has_one_path(walk, child) || traits & IS_EXTENSION) {
        if (map_get(&walk->seen, (uintptr_t)child) != 0)
            return 0;
        walk->has_failed |= !map_put(&walk->seen, (uintptr_t)child, MET);
    }
    uint32_t number = add_node(walk, child, walk->current);
    if (number != 0)
        node(walk, number)->has_one_path = has_one_path(walk, child);
    return 0;
}

/* A dict whose keys are all text does not show them to the collector. */
static void visit_keys(Walk *walk, PyObject *dict) {
    PyObject *key;
    for (Py_ssize_t position = 0; PyDict_Next(dict, &position, &key, NULL) && walk->targets.work_left > 0;)
        if (targets_hit(&walk->targets, (uintptr_t)key) != NULL && PyUnicode_Check(key))
            visit(key, walk);
}

static void renew_work(Walk *walk) {
    walk->ran_out |= walk->targets.work_left <= 0;
    walk->targets.work_left = walk->work;
}

static void enter_nodes_from(Walk *walk, uint32_t first) {
    Buffer *waiting = &walk->long_containers;
    waiting->used = 0;
    bool may_renew = !walk->is_flat;
    for (uint32_t next = first; next < next_number(walk) || waiting->used > 0;) {
        /* The short containers have used up the work, and the long ones get one round of their own. */
        if (may_renew && waiting->used > 0 && walk->targets.work_left < 0) {
            may_renew = false;
            renew_work(walk);
            next = next_number(walk);
        }
        bool has_waited = next == next_number(walk);
        waiting->used -= has_waited * sizeof next;
        walk->current = has_waited ? ITEMS(*waiting, uint32_t)[COUNT(*waiting, uint32_t)] : next++;
        PyObject *object = node(walk, walk->current)->object;
        uint32_t traits = traits_of(walk, Py_TYPE(object));
        node(walk, walk->current)->is_extension = (traits & IS_EXTENSION) != 0;
        claim_for(walk, walk->current, traits);
        if (walk->targets.unclaimed == 0 || walk->targets.work_left < 0 || walk->has_failed)
            return;
        if (!has_waited && is_long_container(object) && buffer_append(waiting, &walk->current, sizeof next))
            continue;
        if (PyObject_IS_GC(object) && !(traits & IS_CLOSED) && Py_TYPE(object)->tp_traverse != NULL)
            Py_TYPE(object)->tp_traverse(object, visit, walk);
        if (PyDict_Check(object))
            visit_keys(walk, object);
        if (is_code_to_enter(walk, object)) {
            visit(((PyCodeObject *)object)->co_consts, walk);
            visit(((PyCodeObject *)object)->co_names, walk);
            visit(((PyCodeObject *)object)->co_linetable, walk);
        }
    }
}

static void walk_from(Walk *walk, PyObject *roots, unsigned most_hops) {
    uint32_t first = next_number(walk);
    for (Py_ssize_t index = 0; index < PyList_GET_SIZE(roots); index++) {
        PyObject *root = PyList_GET_ITEM(roots, index);
        if (map_get(&walk->seen, (uintptr_t)root) != MET && map_put(&walk->seen, (uintptr_t)root, MET))
            add_node(walk, root, 0);
    }
    enter_nodes_from(walk, first);
    renew_work(walk);
    walk->has_failed |=
        !buffer_append(&walk->tiers, &(Tier){first, next_number(walk), most_hops}, sizeof(Tier));
}

/* Keeps the nodes of only those roots that led somewhere, so that millions of objects take no memory. */
static void walk_flat(Walk *walk) {
    Targets *targets = &walk->targets;
    walk->is_flat = true;
    walk->heeds_stops = false;
    /* The newest first, since an old object's pointer to a new block is likelier to be stale. */
    for (Py_ssize_t index = PyList_GET_SIZE(walk->everything) - 1;
         index >= 0 && targets->unclaimed > 0 && targets->work_left > 0; index--) {
        PyObject *object = PyList_GET_ITEM(walk->everything, index);
        if (!has_one_path(walk, object) && map_get(&walk->seen, (uintptr_t)object) == MET)
            continue;
        size_t nodes = walk->nodes.used, pending = targets->near.items.used, unclaimed = targets->unclaimed;
        uint32_t root = add_node(walk, object, 0);
        if (root == 0)
            return;
        enter_nodes_from(walk, root);
        read_extensions(walk, root, next_number(walk));
        if (targets->near.items.used == pending && targets->unclaimed == unclaimed)
            walk->nodes.used = nodes;
    }
    renew_work(walk);
}

static void fence_modules(Walk *walk) {
    PyObject *modules = PyImport_GetModuleDict(), *module;
    for (Py_ssize_t position = 0; PyDict_Check(modules) && PyDict_Next(modules, &position, NULL, &module);)
        if (PyModule_Check(module) && PyModule_GetDict(module) != NULL)
            map_put(&walk->seen, (uintptr_t)PyModule_GetDict(module), FENCED);
}

/* A native pointer may be stale, so Python's references of every tier come first. */
static bool walk_tiers(Walk *walk, PyObject *tiers, PyObject *blocked) {
    fence_modules(walk);
    for (Py_ssize_t index = 0; index < PyList_GET_SIZE(blocked); index++)
        walk->has_failed |= !map_put(&walk->seen, (uintptr_t)PyList_GET_ITEM(blocked, index), MET);
    /* Extensions cache these, as decimal's context does. They lead to dead frames, full of stale pointers. */
    targets_avoid(&walk->targets, PyThreadState_Get());
    targets_avoid(&walk->targets, PyInterpreterState_Get());
    for (Py_ssize_t index = 0; index < PyList_GET_SIZE(tiers) && walk->targets.unclaimed > 0; index++) {
        PyObject *roots;
        unsigned most_hops;
        int heeds_stops;
        if (!PyArg_ParseTuple(PyList_GET_ITEM(tiers, index), "O!Ip", &PyList_Type, &roots, &most_hops,
                              &heeds_stops))
            return false;
        walk->heeds_stops = heeds_stops;
        walk_from(walk, roots, most_hops);
    }
    return true;
}

/* Tiers that are followed far go one by one. Among all others the nearest pointer wins, whatever its rank. */
static void follow_tiers(Walk *walk, unsigned few_hops) {
    const Tier *first = ITEMS(walk->tiers, Tier), *end = first + COUNT(walk->tiers, Tier);
    for (const Tier *tier = first; tier < end; tier++) {
        if (tier->most_hops > few_hops) {
            read_extensions(walk, tier->first, tier->end);
            targets_follow_pointers(&walk->targets, tier->most_hops);
            renew_work(walk);
        }
    }
    for (const Tier *tier = first; tier < end; tier++)
        if (tier->most_hops <= few_hops)
            read_extensions(walk, tier->first, tier->end);
    if (walk->everything != NULL)
        walk_flat(walk);
    targets_follow_pointers(&walk->targets, few_hops);
    renew_work(walk);
}

FUNCTION(find_holders) {
    const char *ranges, *heaps, *libraries;
    Py_ssize_t ranges_size, heaps_size, libraries_size;
    PyObject *tiers, *blocked, *stops, *list_objects, *objects = NULL, *result = NULL;
    long long work;
    int is_glibc;
    unsigned most_hops;
    if (!PyArg_ParseTuple(arguments, "y#y#y#pO!O!O!OIL", &ranges, &ranges_size, &heaps, &heaps_size,
                          &libraries, &libraries_size, &is_glibc, &PyList_Type, &tiers, &PyList_Type,
                          &blocked, &PyTuple_Type, &stops, &list_objects, &most_hops, &work))
        return NULL;
    /* The list of all objects is made and dropped here: no other thread may run while it refers to them. */
    if (list_objects != Py_None &&
        ((objects = PyObject_CallNoArgs(list_objects)) == NULL || !PyList_Check(objects)))
        return objects == NULL ? NULL
                               : (Py_DECREF(objects), PyErr_Format(PyExc_TypeError, "expected a list"));
    if (objects != NULL && !prepend_hidden_objects(objects))
        return Py_DECREF(objects), NULL;
    Buffer room = {0};
    Walk *walk = buffer_extend(&room, sizeof *walk);
    if (walk == NULL)
        return Py_XDECREF(objects), PyErr_NoMemory();
    walk->stops = stops;
    walk->is_all_listed = objects != NULL && has_the_oldest(objects);
    walk->everything = objects;
    walk->work = work;
    Targets *targets = &walk->targets;
    *targets = (Targets){
        .count = (size_t)ranges_size / sizeof(Range),
        .heap = {.heaps = (const Range *)heaps, .count = (size_t)heaps_size / sizeof(Range)},
        .is_glibc = is_glibc,
        .size_as_object = size_as_object,
        .context = walk,
        .autograd = {.libraries = (const Range *)libraries, .count = (size_t)libraries_size / sizeof(Range)},
        .work_left = work};
    PyTypeObject *common[] = {&PyType_Type,   &PyDict_Type,  &PyFunction_Type,
                              &PyModule_Type, &PyTuple_Type, &PyList_Type};
    for (size_t index = 0; index < Py_ARRAY_LENGTH(common); index++)
        traits_of(walk, common[index]);
    if (!targets_prepare(targets, (const Range *)ranges)) {
        PyErr_NoMemory();
    } else if (walk_tiers(walk, tiers, blocked)) {
        follow_tiers(walk, most_hops);
        Py_CLEAR(objects); /* each has another owner still */
        bool is_finished = targets->unclaimed == 0 || !(walk->ran_out || walk->has_failed);
        result = Py_BuildValue("NN", paths_to_claims(&walk->nodes, targets), PyBool_FromLong(is_finished));
    }
    Py_XDECREF(objects);
    targets_release(targets);
    buffer_release(&walk->nodes);
    buffer_release(&walk->tiers);
    buffer_release(&walk->long_containers);
    map_release(&walk->seen);
    map_release(&walk->types);
    buffer_release(&room);
    return result;
}

FUNCTION(instances_of) {
    PyObject *kind, *list_objects;
    if (!PyArg_ParseTuple(arguments, "O!O", &PyType_Type, &kind, &list_objects))
        return NULL;
    /* This comes first, since making it can start the collector, and so let another thread run. */
    PyObject *found = PyList_New(0), *objects = found == NULL ? NULL : PyObject_CallNoArgs(list_objects);
    bool is_whole = objects != NULL && PyList_Check(objects);
    for (Py_ssize_t index = 0; is_whole && index < PyList_GET_SIZE(objects); index++)
        if (Py_IS_TYPE(PyList_GET_ITEM(objects, index), (PyTypeObject *)kind))
            is_whole = PyList_Append(found, PyList_GET_ITEM(objects, index)) == 0;
    Py_XDECREF(objects);
    return is_whole ? found : (Py_XDECREF(found), NULL);
}

PyMethodDef walk_functions[] = {METHOD(find_holders, METH_VARARGS), METHOD(instances_of, METH_VARARGS), {0}};
