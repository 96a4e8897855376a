/* The CUDA driver's functions that take and give back memory, and the questions that we ask it.
 *
 * The ids, versions and layouts in this folder are the driver's stable ABI, declared by hand so that building
 * needs no CUDA toolkit. Nothing on the way of a call touches Python: waiting for the GIL deadlocks when an
 * extension holds it while its worker thread allocates or copies.
 */
#ifndef HOSTMEM_DRIVER_H
#define HOSTMEM_DRIVER_H

#include "../devices.h"

/* Functions that take the same arguments and mean the same. */
typedef enum {
    INIT,
    LOOK_UP,
    ALLOCATE,
    ALLOCATE_PITCHED,
    ALLOCATE_MANAGED,
    ALLOCATE_FROM_POOL,
    ALLOCATE_PINNED,
    REGISTER,
    CREATE_ARRAY,
    CREATE_3D_ARRAY,
    CREATE_HANDLE,
    FREE,
    RETAIN_HANDLE,
    RELEASE_HANDLE,
    EXPORT_HANDLE,
    MAP,
    UNMAP,
    DESTROY_POOL,
    RETAIN_PRIMARY,
    END_PRIMARY,
    RESET_PRIMARY,
    DESTROY_CONTEXT,
    MAKE_WORKSPACE,
} Shape;

typedef struct {
    const char *name, *suffix; /* together, the name under which it is exported */
    uint32_t version;          /* as in cudaTypedefs.h */
    uint32_t id;               /* as in cupti_driver_cbid.h; 0 if CUPTI need not tell of it */
    Shape shape;
} DriverFunction;

extern const DriverFunction driver_functions[]; /* the last has no name */

/* Each argument that is read here fills one 64-bit slot. The second is only for a call that has succeeded. */
void driver_before(Shape shape, const uint64_t *arguments);
void driver_after(Shape shape, const uint64_t *arguments, CallSite site);

static inline bool driver_allocates(Shape shape) { return shape >= ALLOCATE && shape <= CREATE_HANDLE; }
DeviceBlock driver_block(Shape shape, const uint64_t *arguments); /* that such a call has made */

enum { HOST_POINTER = 1, DEVICE_POINTER = 2 };
typedef struct {
    unsigned type, is_managed;
    int card;
    size_t size;
    uint64_t pool;
} Pointer;

/* It must be loaded. It is asked nothing before this. */
void driver_find(void);
/* All zero for what the driver does not know: pageable memory, and a block that a capture has only planned.
 */
Pointer driver_pointer(uint64_t address);

/* The driver's own pools on cards that have handed out a block. Returns how many, or -1 if no block was ever
 * asked of one or of a graph. */
enum { MOST_POOLS = 64 };
int driver_pools(uint64_t pools[MOST_POOLS]);

#endif
