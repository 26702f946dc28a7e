#ifndef GLOAM_SERVER_WAIT_H
#define GLOAM_SERVER_WAIT_H

#include <pthread.h>
#include <time.h>

/* pthread_cond_wait, for less than a second at most. */
static inline void wait_briefly(pthread_cond_t *condition, pthread_mutex_t *lock, double seconds) {
    struct timespec until;
    timespec_get(&until, TIME_UTC);
    until.tv_nsec += (long)(seconds * 1e9);
    until.tv_sec += until.tv_nsec / 1000000000;
    until.tv_nsec %= 1000000000;
    pthread_cond_timedwait(condition, lock, &until);
}

#endif
