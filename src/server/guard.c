#include "server/guard.h"

#include <sodium.h>
#include <stdio.h>
#include <strings.h>

#include "base/os/socket.h"

/* A web page can point its own name at this machine, but cannot make that name an address or
 * localhost. */
static bool is_own_host(const guard *rules, const char *host) {
    char name[256];
    const bool is_ipv6 = host[0] == '[';
    snprintf(name, sizeof name, "%.*s", (int)strcspn(host + is_ipv6, is_ipv6 ? "]" : ":"),
             host + is_ipv6);
    bool is_own = os_is_ip_address(name, is_ipv6) || strcasecmp(name, "localhost") == 0 ||
                  strcasecmp(name, rules->host) == 0;
    for (size_t i = 0; i < rules->n_other_hosts; i++)
        is_own |= strcasecmp(name, rules->other_hosts[i]) == 0;
    return is_own;
}

static const char *after_prefix(const char *text, const char *prefix) {
    return text && strncasecmp(text, prefix, strlen(prefix)) == 0 ? text + strlen(prefix) : NULL;
}

digest guard_hash_key(text_view key) {
    return digest_extend((digest){0}, key.bytes, key.length);
}

/* Hashes are compared, so that the time tells nothing of a key's length either. */
static bool is_accepted(const guard *rules, digest key) {
    bool is_known = rules->n_keys == 0;
    for (size_t i = 0; i < rules->n_keys; i++)
        is_known |= sodium_memcmp(&key, &rules->keys[i], sizeof key) == 0;
    return is_known;
}

/* A client may fill both headers. Keys that the server does not have count for nothing. */
static bool find_key(digest *scope, const guard *rules, credentials given) {
    const char *keys[] = {given.api_key, after_prefix(given.authorization, "Bearer ")};
    digest found[2];
    size_t n_found = 0;
    for (size_t i = 0; i < 2; i++) {
        if (!keys[i] || !keys[i][0])
            continue;
        found[n_found] = guard_hash_key(view_of(keys[i]));
        n_found += is_accepted(rules, found[n_found]);
    }
    if (n_found == 2 && digest_equals(found[0], found[1]))
        n_found = 1;
    *scope = digest_extend((digest){0}, found, n_found * sizeof *found);
    return n_found > 0 || rules->n_keys == 0;
}

bool guard_allows_origin(const guard *rules, const char *origin) {
    for (size_t i = 0; origin && i < rules->n_origins; i++) {
        const text_view allowed = view_of(rules->origins[i]);
        const bool is_prefix = view_ends_with(allowed, view_of("*"));
        const size_t length = allowed.length - (is_prefix || view_ends_with(allowed, view_of("/")));
        if (strncasecmp(origin, allowed.bytes, length) == 0 && (is_prefix || !origin[length]))
            return true;
    }
    return false;
}

failure guard_check(digest *scope, const guard *rules, credentials given, bool needs_key) {
    const char *behind_proxy = after_prefix(given.origin, "https://");
    const char *origin_host = behind_proxy ? behind_proxy : after_prefix(given.origin, "http://");
    if (given.host && !is_own_host(rules, given.host))
        return (failure){403, "forbidden",
                         "the Host header names another server; allow that name with --allow-host"};
    if (given.origin && !guard_allows_origin(rules, given.origin) &&
        !(origin_host && given.host && strcasecmp(origin_host, given.host) == 0))
        return (failure){
            403, "forbidden",
            "requests from other web pages are refused; let one in with --allow-origin"};
    if (!find_key(scope, rules, given) && needs_key)
        return (failure){401, "invalid_api_key", "the API key is missing or wrong"};
    return (failure){0};
}
