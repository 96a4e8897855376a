#include "paths.h"

/* Each block of a linked list would have a path as long as the list. So a path keeps so many at each end. */
enum { HALF_A_PATH = 100 };

typedef struct {
    const Node *nodes;
    /* By a node's number: its depth up to HALF_A_PATH, and below that HALF_A_PATH plus its ancestor there. */
    uint32_t *depths;
} Tree;

static const Node *node(Tree tree, uint32_t number) { return &tree.nodes[number - 1]; }

/* A parent has a lower number than its children. */
static void note_depths(Tree tree, size_t count) {
    for (uint32_t number = 1; number <= count; number++) {
        uint32_t parent = node(tree, number)->parent, depth = parent == 0 ? 0 : tree.depths[parent];
        tree.depths[number] = depth < HALF_A_PATH ? depth + 1 : depth == HALF_A_PATH ? depth + parent : depth;
    }
}

/* The next node towards the root, after `taken` of them. */
static uint32_t above(Tree tree, uint32_t number, unsigned taken) {
    bool skips = taken == HALF_A_PATH && tree.depths[number] > HALF_A_PATH;
    return skips ? tree.depths[number] - HALF_A_PATH : node(tree, number)->parent;
}

static void hold_paths(Tree tree, const Targets *targets, void (*change)(PyObject *)) {
    for (size_t index = 0; index < targets->count; index++) {
        uint32_t number = ITEMS(targets->claims, Claim)[index].owner;
        for (unsigned taken = 0; number != 0; number = above(tree, number, ++taken))
            change(node(tree, number)->object);
    }
}

static PyObject *path_to(Tree tree, Claim claim) {
    if (claim.owner == 0)
        Py_RETURN_NONE;
    PyObject *path = PyList_New(0);
    unsigned sole = 0, taken = 0;
    for (uint32_t number = claim.owner; path != NULL && number != 0; number = above(tree, number, ++taken)) {
        sole += sole == taken && node(tree, number)->has_one_path;
        if (PyList_Append(path, node(tree, number)->object) < 0)
            Py_CLEAR(path);
    }
    return path == NULL || PyList_Reverse(path) < 0 ? NULL : Py_BuildValue("NII", path, claim.hops, sole);
}

PyObject *paths_to_claims(const Buffer *nodes, const Targets *targets) {
    Buffer room = {0};
    size_t count = COUNT(*nodes, Node);
    Tree tree = {ITEMS(*nodes, Node), buffer_extend(&room, (count + 1) * sizeof(uint32_t))};
    if (tree.depths == NULL)
        return PyErr_NoMemory();
    note_depths(tree, count);
    hold_paths(tree, targets, Py_IncRef); /* making the lists can start the collector */
    PyObject *paths = PyList_New((Py_ssize_t)targets->count);
    for (size_t index = 0; paths != NULL && index < targets->count; index++) {
        PyObject *path = path_to(tree, ITEMS(targets->claims, Claim)[index]);
        if (path == NULL)
            Py_CLEAR(paths);
        else
            PyList_SET_ITEM(paths, (Py_ssize_t)index, path);
    }
    hold_paths(tree, targets, Py_DecRef);
    buffer_release(&room);
    return paths;
}
