/* The server's paths. */
#ifndef GLOAM_SERVER_ROUTES_H
#define GLOAM_SERVER_ROUTES_H

#include "server/exchange.h"

/* The route for a path, or NULL. */
const route *route_at(const char *path);

/* Answers a browser that asks whether its page may send a request. */
extern const route preflight_route;

#endif
