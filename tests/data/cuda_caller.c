/* Calls the callback as CUPTI does, from the calling thread or from threads that Python does not know. */
#include <pthread.h>
#include <stdint.h>

void (*callback)(void *user_data, int domain, uint32_t id, const void *data);

/* An address's upper half is its memory type plus one, its lower the size.
 */
int cuPointerGetAttributes(unsigned count, int *attributes, void **answers, uint64_t address) {
    for (unsigned index = 0; index < count; index++) {
        if (attributes[index] == 2)
            *(unsigned *)answers[index] = (unsigned)(address >> 32) - 1;
        if (attributes[index] == 12)
            *(uint64_t *)answers[index] = (uint32_t)address;
    }
    return 0;
}

typedef struct {
    uint32_t id;
    const uint64_t *arguments;
    int result, times;
} Job;

static void *work(void *untyped) {
    Job *job = untyped;
    uint64_t scratch;
    struct {
        int site;
        const void *name, *arguments, *result, *symbol, *context;
        uint32_t context_id;
        uint64_t *scratch;
    } data = {.arguments = job->arguments, .result = &job->result, .scratch = &scratch};
    for (int time = 0; time < job->times; time++)
        for (data.site = 0; data.site < 2; data.site++)
            callback(0, 1, job->id, &data);
    return 0;
}

void call(uint32_t id, const uint64_t *arguments, int result, int times, int threads) {
    Job job = {id, arguments, result, times};
    pthread_t workers[16];
    if (threads == 0)
        work(&job);
    for (int index = 0; index < threads; index++)
        pthread_create(&workers[index], 0, work, &job);
    for (int index = 0; index < threads; index++)
        pthread_join(workers[index], 0);
}
