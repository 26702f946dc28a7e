#include "base/os/clock.h"

#include <time.h>

#include "base/os/windows/system.h"

double clock_seconds(void) {
    LARGE_INTEGER ticks, rate;
    QueryPerformanceCounter(&ticks);
    QueryPerformanceFrequency(&rate);
    return (double)ticks.QuadPart / (double)rate.QuadPart;
}

int64_t clock_date_ns(void) {
    FILETIME now;
    GetSystemTimePreciseAsFileTime(&now);
    return nanoseconds_of(now);
}

void clock_format_date(char *text, size_t size, const char *format) {
    struct tm date;
    if (localtime_s(&date, &(time_t){time(NULL)}) != 0 || strftime(text, size, format, &date) == 0)
        *text = '\0';
}

/* Sleep() would round up to a tick of 16 ms. */
void clock_sleep(double seconds) {
    enum { HIGH_RESOLUTION = 2 }; /* mingw-w64 10 lacks this flag. */
    HANDLE timer = CreateWaitableTimerExW(NULL, NULL, HIGH_RESOLUTION, TIMER_ALL_ACCESS);
    const LARGE_INTEGER from_now = {.QuadPart = -(LONGLONG)(seconds * 1e7)};
    if (timer && SetWaitableTimer(timer, &from_now, 0, NULL, NULL, FALSE))
        WaitForSingleObject(timer, INFINITE);
    else
        Sleep((DWORD)(seconds * 1e3));
    if (timer)
        CloseHandle(timer);
}
