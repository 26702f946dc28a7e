#ifndef GLOAM_SERVER_OPTIONS_H
#define GLOAM_SERVER_OPTIONS_H

#include "cache/store.h"
#include "server/guard.h"

/* What it points to must outlive the server. */
typedef struct {
    guard guard;
    const char *alias; /* the model's name for clients, or NULL for its own */
    int32_t port;      /* 0: any that is free */
    int32_t max_waiting, idle_seconds;
    disk_options disk;
    logger log;
} server_options;

#endif
