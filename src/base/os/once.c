#include "base/os/thread.h"

void os_once(os_once_flag *flag, void (*initialise)(void)) {
    enum { NOT_BEGUN, RUNNING, DONE };
    int expected = NOT_BEGUN;
    if (__atomic_load_n(&flag->state, __ATOMIC_ACQUIRE) == NOT_BEGUN &&
        __atomic_compare_exchange_n(&flag->state, &expected, RUNNING, false, __ATOMIC_ACQUIRE,
                                    __ATOMIC_ACQUIRE)) {
        initialise();
        __atomic_store_n(&flag->state, DONE, __ATOMIC_RELEASE);
    }
    while (__atomic_load_n(&flag->state, __ATOMIC_ACQUIRE) != DONE)
        os_yield();
}
