/* Turns CUPTI's callbacks on the CUDA driver into events: the copies, and the calls of driver.h.
 *
 * It also tells the ledger of a call that has passed no wrapper.
 */
#include "driver.h"
#include "events.h"
#include "wrappers.h"

enum { DRIVER_DOMAIN = 1, ON_ENTER = 0 };
enum { MEMORY_HOST = 1, MEMORY_DEVICE = 2, MEMORY_ARRAY = 3 };
enum { OPERAND_ARRAY = 2, EXPORT_AS_DESCRIPTOR = 1 };

typedef struct {
    int site;
    const char *function;
    const uint64_t *arguments; /* every argument read here fills one 64-bit slot */
    const int *result;
    const char *symbol;
    void *context;
    uint32_t context_id;
    uint64_t *scratch; /* survives from a call's entry to its exit */
} CallbackData;

typedef struct {
    size_t x, y;
    int type;
    uint64_t host, device, array;
    size_t pitch;
} End2D;

typedef struct {
    size_t x, y, z, level;
    int type;
    uint64_t host, device, array, context;
    size_t pitch, height;
} End3D;

typedef struct {
    End2D from, to;
    size_t width, height;
} Copy2D;

typedef struct {
    End3D from, to;
    size_t width, height, depth;
} Copy3D;

typedef struct {
    int type;
    uint64_t address, layout[3];
} Operand;

typedef struct {
    Operand from, to;
    size_t width, height, depth;
    int order, flags;
} Operation;

/* Driver functions that take the same arguments and mean the same. */
typedef enum {
    NO_COPY,
    COPY,
    COPY_TO_HOST,
    COPY_TO_DEVICE,
    COPY_ON_DEVICE,
    COPY_PEER,
    COPY_FROM_ARRAY,
    COPY_TO_ARRAY,
    COPY_2D,
    COPY_3D,
    COPY_BATCH,
    COPY_3D_BATCH,
    COPY_3D_OPERATION,
} CopyShape;

/* By CUPTI's callback id. Most have four: plain and async, each also for per-thread streams. */
/* clang-format off */
static const unsigned char COPIES[] = {
    [305] = COPY,              [306] = COPY,              [408] = COPY,            [418] = COPY,
    [837] = COPY,              [838] = COPY,              /* with attributes */
    [278] = COPY_TO_HOST,      [279] = COPY_TO_HOST,      [398] = COPY_TO_HOST,    [422] = COPY_TO_HOST,
    [276] = COPY_TO_DEVICE,    [277] = COPY_TO_DEVICE,    [397] = COPY_TO_DEVICE,  [421] = COPY_TO_DEVICE,
    [280] = COPY_ON_DEVICE,    [281] = COPY_ON_DEVICE,    [399] = COPY_ON_DEVICE,  [423] = COPY_ON_DEVICE,
    [318] = COPY_PEER,         [319] = COPY_PEER,         [409] = COPY_PEER,       [426] = COPY_PEER,
    [282] = COPY_FROM_ARRAY,   [283] = COPY_FROM_ARRAY,   [403] = COPY_FROM_ARRAY, [420] = COPY_FROM_ARRAY,
    [292] = COPY_TO_ARRAY,     [293] = COPY_TO_ARRAY,     [402] = COPY_TO_ARRAY,   [419] = COPY_TO_ARRAY,
    [287] = COPY_2D,           [289] = COPY_2D,           [405] = COPY_2D,         [424] = COPY_2D,
    [288] = COPY_2D,           [406] = COPY_2D,           /* unaligned */
    [290] = COPY_3D,           [291] = COPY_3D,           [407] = COPY_3D,         [425] = COPY_3D,
    [320] = COPY_3D,           [321] = COPY_3D,           [410] = COPY_3D,         [427] = COPY_3D, /* peer */
    [776] = COPY_BATCH,        [777] = COPY_BATCH,        [796] = COPY_BATCH,      [797] = COPY_BATCH,
    [778] = COPY_3D_BATCH,     [779] = COPY_3D_BATCH,     [798] = COPY_3D_BATCH,   [799] = COPY_3D_BATCH,
    [839] = COPY_3D_OPERATION, [840] = COPY_3D_OPERATION,
};
/* clang-format on */

static const DriverFunction *function_with(uint32_t id) {
    for (const DriverFunction *function = driver_functions; id != 0 && function->name != NULL; function++)
        if (function->id == id)
            return function;
    return NULL;
}

uint32_t driver_callback_id(unsigned index) {
    for (uint32_t id = 0; id < sizeof COPIES; id++) /* no other function has a higher one */
        if ((COPIES[id] != NO_COPY || function_with(id) != NULL) && index-- == 0)
            return id;
    return 0;
}

typedef enum { PAGEABLE, PINNED, DEVICE } Side;

static Side side_of(uint64_t address) {
    Pointer found = driver_pointer(address);
    if (found.is_managed || found.type == DEVICE_POINTER)
        return DEVICE;
    return found.type == HOST_POINTER ? PINNED : PAGEABLE;
}

static Side side_of_end(int type, uint64_t host, uint64_t device) {
    if (type == MEMORY_DEVICE || type == MEMORY_ARRAY)
        return DEVICE;
    return side_of(type == MEMORY_HOST ? host : device);
}

static void record_copy(Side to, Side from, uint64_t bytes) {
    if (to != DEVICE && from != DEVICE)
        return;
    Kind kind = to != DEVICE ? DEVICE_TO_HOST : from != DEVICE ? HOST_TO_DEVICE : DEVICE_TO_DEVICE;
    events_record((Call){.kind = kind, .pageable = to == PAGEABLE || from == PAGEABLE, .bytes = bytes});
}

static Side side_of_operand(const Operand *operand) {
    return operand->type == OPERAND_ARRAY ? DEVICE : side_of(operand->address);
}

/* With an array at one end the extents count elements of a size that is not given, so that is the least. */
static void record_operations(const Operation *operation, uint64_t count) {
    for (; count > 0; count--, operation++)
        record_copy(side_of_operand(&operation->to), side_of_operand(&operation->from),
                    operation->width * operation->height * operation->depth);
}

static void record_copies(CopyShape shape, const uint64_t *argument) {
    switch (shape) {
    case COPY: record_copy(side_of(argument[0]), side_of(argument[1]), argument[2]); break;
    case COPY_TO_HOST: record_copy(side_of(argument[0]), DEVICE, argument[2]); break;
    case COPY_TO_DEVICE: record_copy(DEVICE, side_of(argument[1]), argument[2]); break;
    case COPY_ON_DEVICE: record_copy(DEVICE, DEVICE, argument[2]); break;
    case COPY_PEER: record_copy(DEVICE, DEVICE, argument[4]); break;
    case COPY_FROM_ARRAY: record_copy(side_of(argument[0]), DEVICE, argument[3]); break;
    case COPY_TO_ARRAY: record_copy(DEVICE, side_of(argument[2]), argument[3]); break;
    case COPY_2D: {
        const Copy2D *copy = (const Copy2D *)argument[0];
        record_copy(side_of_end(copy->to.type, copy->to.host, copy->to.device),
                    side_of_end(copy->from.type, copy->from.host, copy->from.device),
                    copy->width * copy->height);
        break;
    }
    case COPY_3D: {
        const Copy3D *copy = (const Copy3D *)argument[0];
        record_copy(side_of_end(copy->to.type, copy->to.host, copy->to.device),
                    side_of_end(copy->from.type, copy->from.host, copy->from.device),
                    copy->width * copy->height * copy->depth);
        break;
    }
    case COPY_BATCH: {
        const uint64_t *to = (const uint64_t *)argument[0], *from = (const uint64_t *)argument[1];
        const uint64_t *sizes = (const uint64_t *)argument[2];
        for (uint64_t index = 0; index < argument[3]; index++)
            record_copy(side_of(to[index]), side_of(from[index]), sizes[index]);
        break;
    }
    case COPY_3D_BATCH: record_operations((const Operation *)argument[1], argument[0]); break;
    case COPY_3D_OPERATION: record_operations((const Operation *)argument[0], 1); break;
    default: break;
    }
}

static void record_block(Kind kind, uint64_t address, uint64_t bytes, int64_t detail) {
    if (address != 0)
        events_record((Call){.kind = kind, .address = address, .bytes = bytes, .detail = detail});
}

static void record_allocation(Shape shape, DeviceBlock block) {
    Kind on_host = shape == CREATE_HANDLE ? HOST_HANDLE_CREATE
                   : shape == REGISTER    ? PINNED_REGISTRATION
                                          : PINNED_ALLOCATION;
    Kind on_card = shape == CREATE_HANDLE ? HANDLE_CREATE : DEVICE_ALLOCATION;
    record_block(block.memory == GPU_MEMORY ? on_card : on_host, block.key, block.size, 0);
}

static void record_call(Shape shape, const uint64_t *argument, uint64_t freed) {
    switch (shape) {
    case FREE:
        if (freed > 0)
            record_block(DEVICE_FREE, argument[0], freed, 0);
        break;
    case RETAIN_HANDLE: record_block(HANDLE_RETAIN, *(const uint64_t *)argument[0], 0, 0); break;
    case RELEASE_HANDLE: record_block(HANDLE_RELEASE, argument[0], 0, 0); break;
    case EXPORT_HANDLE:
        if (*(const int *)&argument[2] == EXPORT_AS_DESCRIPTOR)
            record_block(HANDLE_EXPORT, argument[1], 0, *(const int *)argument[0]);
        break;
    case MAP: record_block(HANDLE_MAP, argument[3], argument[1], (int64_t)argument[0]); break;
    case UNMAP: record_block(HANDLE_UNMAP, argument[0], argument[1], 0); break;
    default:
        if (driver_allocates(shape))
            record_allocation(shape, driver_block(shape, argument));
    }
}

static void on_memory_call(Shape shape, const CallbackData *call, CallSite site) {
    if (call->site == ON_ENTER) {
        /* Afterwards the driver no longer knows the size. */
        Pointer freed = shape == FREE ? driver_pointer(call->arguments[0]) : (Pointer){0};
        *call->scratch = freed.type == DEVICE_POINTER || freed.is_managed ? freed.size : 0;
        if (!wrappers_are_running())
            driver_before(shape, call->arguments);
    } else if (*call->result == 0) {
        record_call(shape, call->arguments, *call->scratch);
        if (!wrappers_are_running())
            driver_after(shape, call->arguments, site);
    }
}

static void on_copy(CopyShape shape, const CallbackData *call) {
    const uint64_t *argument = call->arguments;
    if (call->site != ON_ENTER && *call->result == 0)
        record_copies(shape, argument);
    else if (call->site == ON_ENTER &&
             (shape == COPY_TO_HOST || (shape == COPY && side_of(argument[1]) == DEVICE)))
        events_note_destination(argument[0], argument[2]);
}

void driver_callback(void *user_data, int domain, uint32_t id, const void *data) {
    (void)user_data;
    const DriverFunction *function;
    if (domain != DRIVER_DOMAIN || id >= sizeof COPIES)
        return;
    if (COPIES[id] != NO_COPY)
        on_copy(COPIES[id], data);
    else if ((function = function_with(id)) != NULL)
        on_memory_call(function->shape, data, HERE);
}
