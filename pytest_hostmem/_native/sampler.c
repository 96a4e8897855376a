#include "sampler.h"

#include "tracker.h"

/* The interval doubles as a thread takes many samples in one window, so that a loop of temporaries costs
 * little. */
enum { SAMPLES_AN_INTERVAL = 256, MOST_DOUBLINGS = 3 };

THREAD_LOCAL Sampler sampler_of_blocks;
Sampler sampler_of_objects = {LARGE, LARGE};

static THREAD_LOCAL struct {
    uint32_t random, restart;
    uint16_t samples, imported;
} self;

static _Atomic uint32_t restarts, threads;
static _Atomic int64_t finest_interval = LARGE;
static atomic_bool is_warming_up;

static int64_t random_below(int64_t limit) {
    self.random = self.random * 1664525 + 1013904223;
    return (int64_t)(((uint64_t)self.random * (uint64_t)limit) >> 32);
}

static int64_t interval(void) { return finest_interval << self.samples / SAMPLES_AN_INTERVAL; }

/* As if it had been counting down with the present interval all along. */
static void begin_anywhere(Sampler *sampler) {
    if (sampler->interval != interval())
        *sampler = (Sampler){random_below(interval()), interval()};
}

void sampler_restart(void) {
    self.restart = ++restarts;
    self.samples = self.imported = 0;
    begin_anywhere(&sampler_of_blocks);
    begin_anywhere(&sampler_of_objects);
}

void sampler_set_interval(int64_t finest, bool is_warmup) {
    is_warming_up = is_warmup;
    finest_interval = MIN(MAX(finest, 1), LARGE);
    sampler_restart();
}

int64_t sampler_finest_interval(void) { return finest_interval; }

uint32_t sampler_meet_thread(void) {
    uint32_t seed = self.random = (uint32_t)mix(1, ++threads);
    if (sampler_of_blocks.interval == 0)
        sampler_of_blocks = (Sampler){sampler_of_blocks.until_sample + random_below(interval()), interval()};
    return seed;
}

/* Evenly spaced samples vary far less than Poisson's. The jitter keeps them out of step with a loop. */
static uint64_t weight_of(Sampler *sampler, int64_t size) {
    bool is_certain = 2 * size >= 3 * sampler->interval;
    int64_t weight = is_certain ? size : 0;
    if (is_certain) /* it stands for itself alone, and the others go on as if it had not come between */
        sampler->until_sample += size;
    while (sampler->until_sample < 0) {
        weight += sampler->interval;
        sampler->interval = interval();
        sampler->until_sample += sampler->interval / 2 + random_below(sampler->interval + 1);
    }
    return (uint64_t)weight;
}

/* One large import would fill the table of stacks, and it is warm-up anyway. So its samples are drawn from
 * once more, and there the interval goes on doubling. An interval of 1 asks for every block. */
static uint64_t thinned_in_imports(uint64_t weight) {
    if (weight == 0 || finest_interval == 1 || interval() >= LARGE || !tracker_is_importing())
        return weight;
    uint64_t coarse = MIN((uint64_t)finest_interval << self.imported / SAMPLES_AN_INTERVAL, LARGE);
    if ((uint64_t)random_below((int64_t)coarse) >= weight)
        return 0;
    self.imported += coarse < LARGE;
    return MAX(weight, coarse);
}

uint64_t sampler_weigh(Sampler *sampler, size_t size) {
    bool has_restarted = self.restart != restarts;
    if (has_restarted) {
        self.restart = restarts;
        self.samples = self.imported = 0;
    } else if (self.samples < SAMPLES_AN_INTERVAL * MOST_DOUBLINGS || (is_warming_up && interval() < LARGE)) {
        self.samples++;
    }
    uint64_t weight = weight_of(sampler, (int64_t)size);
    if (has_restarted) /* after the finest interval every block is certain, and none would end it */
        begin_anywhere(&sampler_of_blocks);
    if (is_warming_up) /* nor would a certain block let it double */
        begin_anywhere(sampler);
    return thinned_in_imports(weight);
}
