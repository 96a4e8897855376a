/* Stands in for CUPTI, which takes one subscriber. The driver serves only the first copy that subscribes. */
#include <stddef.h>

enum { INVALID_PARAMETER = 1, MULTIPLE_SUBSCRIBERS = 39 };

extern void *subscriber, *served_copy;
static int this_copy;

int cuptiSubscribe_v2(void **handle, void *callback, void *user_data, void *parameters) {
    if (subscriber != NULL || (served_copy != NULL && served_copy != &this_copy))
        return MULTIPLE_SUBSCRIBERS;
    if (user_data != parameters) /* so that a test can tell that all four arguments arrive */
        return INVALID_PARAMETER;
    served_copy = &this_copy;
    *handle = subscriber = callback;
    return 0;
}

int cuptiSubscribe(void **handle, void *callback, void *user_data) {
    return cuptiSubscribe_v2(handle, callback, user_data, user_data);
}

int cuptiUnsubscribe(void *handle) {
    if (handle != subscriber)
        return INVALID_PARAMETER;
    subscriber = NULL;
    return 0;
}

int cuptiFinalize(void) { return subscriber == NULL ? 0 : cuptiUnsubscribe(subscriber); }
int cuptiGetVersion(unsigned *version) { return !(*version = VERSION); }
int cuptiEnableCallback(void) { return 0; }
