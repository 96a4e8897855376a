/* Reads torch's tensors and autograd nodes by their types, so that a graph is followed along its own edges.
 *
 * C++ keeps the name of each object's class, which tells them from whatever a stale pointer leads to.
 */
#ifndef HOSTMEM_AUTOGRAD_H
#define HOSTMEM_AUTOGRAD_H

#include "heap_reader.h"
#include "map.h"

typedef enum { NOT_OF_TORCH = 1, TENSOR_IMPL, AUTOGRAD_META, AUTOGRAD_NODE } TorchClass;

typedef struct {
    HeapReader *heap;
    const Range *libraries; /* sorted: where classes are described. None unless torch is loaded. */
    size_t count;
    Map classes; /* by the table of virtual functions */
} Autograd;

TorchClass autograd_class_of(Autograd *autograd, uintptr_t object);

/* The node that made a tensor, and its gradient. A tensor is its TensorImpl, and none is 0. */
uintptr_t autograd_node_of(Autograd *autograd, uintptr_t tensor);
uintptr_t autograd_gradient_of(Autograd *autograd, uintptr_t tensor);

/* The words of a node's edges. Those that are nodes are its next ones. */
Range autograd_edges_of(Autograd *autograd, uintptr_t node);

#endif
