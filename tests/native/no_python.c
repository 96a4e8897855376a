/* Stands in for python_frames.c, so that the C core runs without Python: under sanitizers, and under
 * emulation. */
#include "frames.h"

bool python_frames_are_importing(bool is_direct) { return (void)is_direct, false; }
size_t python_frames_own(uint64_t *keys) { return (void)keys, 0; }
size_t python_frames_of(const void *thread_state, uint64_t *keys) {
    return (void)thread_state, (void)keys, 0;
}
void python_frames_forget(void) {}
const void *python_thread_state(void) { return NULL; }
uintptr_t python_eval_function(void) { return 0; }
