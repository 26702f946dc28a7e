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
    const char *alias; /* the model's name for clients, or NULL for its own */
    int32_t port;      /* 0: any that is free */
    int32_t max_waiting, idle_seconds;
    disk_options disk;
    logger log;
    ready_hook *on_ready; /* or NULL */
    void *user;
} server_options;

#endif
