#ifndef GLOAM_SERVER_OPTIONS_H
#define GLOAM_SERVER_OPTIONS_H

#include "base/os/socket.h"
#include "cache/store.h"
#include "server/guard.h"

/* Called once clients can connect. If it fails, the server does not start. */
typedef gloam_status ready_hook(void *user, os_address, gloam_error *);

/* What it points to must outlive the server. */
typedef struct {
    guard guard;
    const char *alias; /* The model's name for clients, or NULL for its own. */
    int32_t port;      /* 0 takes any port that is free. */
    int32_t max_waiting, idle_seconds;
    disk_options disk;
    logger log;
    ready_hook *on_ready; /* It may be NULL. */
    void *user;
} server_options;

#endif
