#include "cli/long_job.h"

static const int stop_signals[N_STOP_SIGNALS] = {SIGINT, SIGTERM, SIGHUP};

/* A handler can reach nothing else. */
static volatile sig_atomic_t caught;

static void note_signal(int number) {
    caught = number;
}

static bool advance(void *bar, size_t done, size_t total) {
    progress_show(bar, done, total);
    return !caught;
}

progress long_job_begin(long_job *job, const char *label) {
    job->bar = progress_begin(label);
    signal(SIGXFSZ, SIG_IGN); /* a limit on file sizes is then an error like a full disk */
    const struct sigaction once = {.sa_handler = note_signal, .sa_flags = (int)SA_RESETHAND};
    for (int i = 0; i < N_STOP_SIGNALS; i++) {
        sigaction(stop_signals[i], NULL, &job->before[i]);
        if (job->before[i].sa_handler != SIG_IGN)
            sigaction(stop_signals[i], &once, NULL);
    }
    return (progress){advance, &job->bar};
}

void long_job_end(long_job *job) {
    progress_end(&job->bar);
    for (int i = 0; i < N_STOP_SIGNALS; i++)
        sigaction(stop_signals[i], &job->before[i], NULL);
    if (caught)
        raise(caught);
}

size_text size_in_words(size_t bytes) {
    const bool is_large = bytes >= 1000000000;
    size_text size;
    snprintf(size.text, sizeof size.text, is_large ? "%.2f GB" : "%.1f MB",
             (double)bytes / (is_large ? 1e9 : 1e6));
    return size;
}
