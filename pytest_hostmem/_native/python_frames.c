/* Python's stacks, read without the GIL.
 *
 * A thread that is inside malloc cannot change its own frames, so it reads them directly. Another thread's
 * can vanish at any moment, so they are copied by the kernel, which reports a bad address where we would
 * crash on it.
 */
#include "python_layout.h"

#include "frames.h"
#include "peek.h"

const void *python_thread_state(void) { return PyGILState_GetThisThreadState(); }

#ifndef KNOWS_FRAMES

/* Their layout is not known here. The check at the tracker's start then finds no frames, and says so. */
size_t python_frames_own(uint64_t *Py_UNUSED(keys)) { return 0; }
size_t python_frames_of(const void *Py_UNUSED(thread_state), uint64_t *Py_UNUSED(keys)) { return 0; }
bool python_frames_are_importing(bool Py_UNUSED(is_direct)) { return false; }
void python_frames_forget(void) {}
uintptr_t python_eval_function(void) { return 0; }

#else

enum {
    DEEPEST = 1200,
    OUTERMOST_KEPT = 48,
    LONGEST_NAME = 1024,
    LONGEST_TABLE = 32 * KiB,
    HASHED_TABLE = 128
};
enum { KNOWN_FUNCTIONS = 512 };
static const char PLUGGYS_CALLER[] = "_multicall"; /* from here outwards it is all pytest's */
static const char IMPORTER[] = "_find_and_load", IMPORTLIB[] = "<frozen importlib.";

typedef struct {
    const unsigned char *data;
    size_t length, width;
} Span;

typedef struct {
    Span file, name, table;
    int first_line, first_offset;
} Function;

typedef struct {
    const PyCodeObject *code;
    uint64_t hash;
    int offset;
} Position;

static bool is_remote; /* for the stack that is being read */

static bool fetch(void *to, const void *from, size_t size) {
    return from != NULL && (is_remote ? peek(to, (uintptr_t)from, size) : memcpy(to, from, size) != NULL);
}

static bool fetch_span(Span *span, const void *data, unsigned char *copy) {
    span->data = is_remote ? copy : data;
    return !is_remote || span->length == 0 || fetch(copy, data, span->length * span->width);
}

static bool fetch_text(const PyObject *text, Span *span, unsigned char *copy) {
    PyASCIIObject head;
    if (!fetch(&head, text, sizeof head) || head.length < 0 || head.state.kind > 4)
        return false;
    size_t length = head.state.compact ? (size_t)head.length : 0; /* only a subclass of str is not compact */
    *span = (Span){NULL, length < LONGEST_NAME ? length : LONGEST_NAME, head.state.kind};
    size_t start = head.state.ascii ? sizeof(PyASCIIObject) : sizeof(PyCompactUnicodeObject);
    return fetch_span(span, (const char *)text + start, copy);
}

static bool fetch_function(const PyCodeObject *address, Function *function) {
    _Alignas(4) static unsigned char file[4 * LONGEST_NAME], name[4 * LONGEST_NAME], table[LONGEST_TABLE];
    PyCodeObject code;
    PyVarObject bytes;
    if (!fetch(&code, address, offsetof(PyCodeObject, co_code_adaptive)) ||
        ((PyObject *)&code)->ob_type != &PyCode_Type || !fetch(&bytes, code.co_linetable, sizeof bytes))
        return false;
    size_t length = (size_t)bytes.ob_size;
    function->table = (Span){NULL, is_remote && length > LONGEST_TABLE ? LONGEST_TABLE : length, 1};
    function->first_line = code.co_firstlineno;
    function->first_offset = 2 * code._co_firsttraceable;
    return fetch_text(code.co_filename, &function->file, file) &&
           fetch_text(code.co_qualname, &function->name, name) &&
           fetch_span(&function->table, (const char *)code.co_linetable + offsetof(PyBytesObject, ob_sval),
                      table);
}

static uint64_t hash_bytes(uint64_t hash, const unsigned char *data, size_t size) {
    uint64_t word = 0;
    for (; size >= sizeof word; data += sizeof word, size -= sizeof word) {
        memcpy(&word, data, sizeof word);
        hash = mix(hash, word);
    }
    for (word = 1; size > 0; size--)
        word = word << 8 | *data++;
    return mix(hash, word);
}

static bool begins_with(Span text, const char *start) {
    return text.width == 1 && text.length >= strlen(start) && memcmp(text.data, start, strlen(start)) == 0;
}

static bool spells(Span text, const char *word) {
    return text.length == strlen(word) && begins_with(text, word);
}

/* By content, since a code object's address is used again once it is freed. 0 for pluggy's caller. */
static uint64_t hash_of(Function function) {
    Span file = function.file, name = function.name, table = function.table;
    if (spells(name, PLUGGYS_CALLER))
        return 0;
    uint64_t hash =
        hash_bytes(mix((uint64_t)function.first_line, table.length), file.data, file.length * file.width);
    hash = hash_bytes(hash, name.data, name.length * name.width);
    return hash_bytes(hash, table.data, table.length < HASHED_TABLE ? table.length : HASHED_TABLE) | 1;
}

static uint64_t hash_function(const PyCodeObject *code) {
    Function function;
    return fetch_function(code, &function) ? hash_of(function) : 0;
}

static uint64_t hash_own_function(const PyCodeObject *code) {
    static struct Hashed {
        const PyCodeObject *code;
        uint64_t hash;
        uint32_t version;
    } hashed[KNOWN_FUNCTIONS];
    if (code == NULL || ((PyObject *)code)->ob_type != &PyCode_Type || VERSION_OF(code) == 0)
        return hash_function(code);
    struct Hashed *known = &hashed[mix(0, (uintptr_t)code) % KNOWN_FUNCTIONS];
    if (known->code != code || known->version != VERSION_OF(code))
        *known = (struct Hashed){code, hash_function(code), VERSION_OF(code)};
    return known->hash;
}

/* Each fetch from another thread is a system call. Its lines are approximate anyway, so addresses will do. */
static Position known_functions[KNOWN_FUNCTIONS];

static uint64_t hash_remote_function(const PyCodeObject *code) {
    Position *known = &known_functions[mix(0, (uintptr_t)code) % KNOWN_FUNCTIONS];
    if (known->code != code)
        *known = (Position){code, hash_function(code), 0};
    return known->hash;
}

void python_frames_forget(void) { memset(known_functions, 0, sizeof known_functions); }

static unsigned next_byte(Span *table) {
    if (table->length == 0)
        return 0;
    table->length--;
    return *table->data++;
}

static int next_varint(Span *table) {
    unsigned value = 0, byte = 64;
    for (unsigned shift = 0; byte & 64 && shift < 30; shift += 6)
        value |= ((byte = next_byte(table)) & 63) << shift;
    return (int)value;
}

/* Decodes co_linetable, as CPython's InternalDocs/code_objects.md describes it. */
static void locate(Span table, Frame *frame) {
    enum { ONE_LINE = 10, NO_COLUMNS = 13, LONG = 14 };
    unsigned line = (unsigned)frame->first_line;
    for (int end = 0; end <= frame->offset && table.length > 0;) {
        unsigned head = next_byte(&table), form = head >> 3 & 15;
        int lines = 0, column = -1, end_column = -1;
        end += 2 * (int)((head & 7) + 1);
        if (form < ONE_LINE) {
            unsigned columns = next_byte(&table);
            column = (int)(form << 3 | (columns >> 4 & 7));
            end_column = column + (int)(columns & 15);
        } else if (form < NO_COLUMNS) {
            line += form - ONE_LINE;
            column = (int)next_byte(&table);
            end_column = (int)next_byte(&table);
        } else if (form <= LONG) {
            int change = next_varint(&table);
            line += (unsigned)(change & 1 ? -(change >> 1) : change >> 1);
            if (form == LONG) {
                lines = next_varint(&table);
                column = next_varint(&table) - 1;
                end_column = next_varint(&table) - 1;
            }
        }
        *frame = (Frame){(int)line,    (int)(line + (unsigned)lines), column, end_column, frame->first_line,
                         frame->offset};
    }
}

/* As os.fsencode does it: a lone surrogate stands for a byte of a file's name. */
static char *write_utf8(char *to, Span text) {
    for (size_t index = 0; index < text.length; index++) {
        Py_UCS4 point = PyUnicode_READ((int)text.width, text.data, (Py_ssize_t)index);
        int more = point < 0x80 || (point >= 0xDC80 && point <= 0xDCFF) ? 0
                   : point < 0x800                                      ? 1
                   : point < 0x10000                                    ? 2
                                                                        : 3;
        *to++ = (char)(point == 0 ? '?' : more == 0 ? point : 0xF80u >> more | point >> 6 * more);
        while (more-- > 0)
            *to++ = (char)(0x80 | (point >> 6 * more & 63));
    }
    *to = '\0';
    return to + 1;
}

static uint64_t intern(Position position) {
    static union {
        Frame frame;
        char room[sizeof(Frame) + 8 * LONGEST_NAME + 2];
    } copy;
    uint64_t key = mix(position.hash, (uint64_t)position.offset) << 1 | 2; /* a stack's key is odd */
    Function function;
    if (stacks_frame(key, NULL) != NULL)
        return key;
    if (!fetch_function(position.code, &function) || function.file.width * function.name.width == 0)
        return 0;
    if (hash_of(function) !=
        position.hash) { /* its address was another's, whose key must not get this text */
        python_frames_forget();
        return 0;
    }
    if (position.offset < function.first_offset) /* as in tracebacks: 3.13 has one such beneath `__init__` */
        return 0;
    copy.frame =
        (Frame){function.first_line, function.first_line, -1, -1, function.first_line, position.offset};
    locate(function.table, &copy.frame);
    char *end = write_utf8(write_utf8(copy.room + sizeof(Frame), function.file), function.name);
    return stacks_add_frame(key, &copy.frame, (size_t)(end - copy.room)) ? key : 0;
}

static const _PyInterpreterFrame *innermost_frame(const PyThreadState *thread) {
    const _PyInterpreterFrame *frame = NULL;
    if (thread == NULL)
        return NULL;
#if PY_VERSION_HEX >= 0x030D0000
    fetch(&frame, &thread->current_frame, sizeof frame);
#else
    const _PyCFrame *native = NULL;
    if (fetch(&native, &thread->cframe, sizeof native) && native != NULL)
        fetch(&frame, &native->current_frame, sizeof frame);
#endif
    return frame;
}

/* A thread's frames lie side by side, so one system call fetches many. `copied`: the page that it last gave.
 */
static bool fetch_frame(_PyInterpreterFrame *frame, const _PyInterpreterFrame *from, uintptr_t *copied) {
    static char copy[4 * KiB];
    size_t size = offsetof(_PyInterpreterFrame, localsplus), offset = (uintptr_t)from % sizeof copy;
    uintptr_t page = (uintptr_t)from - offset;
    if (!is_remote || page == 0 || offset + size > sizeof copy)
        return fetch(frame, from, size);
    if (page != *copied && !peek(copy, page, sizeof copy))
        return false;
    *copied = page;
    return memcpy(frame, copy + offset, size) != NULL;
}

static size_t read_stack(const PyThreadState *thread, uint64_t *keys) {
    static Position positions[DEEPEST];
    size_t depth = 0, count = 0;
    _PyInterpreterFrame frame;
    const _PyInterpreterFrame *next = innermost_frame(thread);
    uintptr_t copied = 0;
    for (size_t steps = 0; steps < DEEPEST && fetch_frame(&frame, next, &copied); steps++) {
        next = frame.previous;
        if (IS_SHIM(frame))
            continue;
        const PyCodeObject *code = CODE_OF(frame);
        intptr_t offset =
            (intptr_t)INSTRUCTION_OF(frame) - (intptr_t)code - offsetof(PyCodeObject, co_code_adaptive);
        uint64_t hash = is_remote ? hash_remote_function(code) : hash_own_function(code);
        if (hash == 0)
            break;
        if (offset >= 0 && offset < INT32_MAX / 2) /* else it has not begun */
            positions[depth++] = (Position){code, hash, (int)offset};
    }
    for (size_t index = 0; index < depth; index++) {
        bool is_kept = index < MOST_PYTHON_FRAMES - OUTERMOST_KEPT || depth - index <= OUTERMOST_KEPT;
        if (is_kept && (keys[count] = intern(positions[index])) != 0)
            count++;
    }
    return count;
}

size_t python_frames_own(uint64_t *keys) {
    is_remote = false;
    return read_stack(python_thread_state(), keys);
}

bool python_frames_are_importing(bool is_direct) {
    _PyInterpreterFrame frame;
    Function function;
    is_remote = false;
    const _PyInterpreterFrame *next = innermost_frame(python_thread_state());
    for (size_t steps = 0; steps < DEEPEST && fetch(&frame, next, offsetof(_PyInterpreterFrame, localsplus));
         steps++) {
        next = frame.previous;
        if (IS_SHIM(frame))
            continue;
        if (!fetch_function(CODE_OF(frame), &function) || spells(function.name, PLUGGYS_CALLER))
            break;
        bool is_importlib = begins_with(function.file, IMPORTLIB);
        if (is_importlib ? spells(function.name, IMPORTER) : is_direct)
            return is_importlib;
    }
    return false;
}

size_t python_frames_of(const void *thread_state, uint64_t *keys) {
    is_remote = true;
    return read_stack(thread_state, keys);
}

uintptr_t python_eval_function(void) { return (uintptr_t)_PyEval_EvalFrameDefault; }

#endif
