/* The environment variables of huggingface_hub, with its defaults. */
#ifndef GLOAM_HUB_SETTINGS_H
#define GLOAM_HUB_SETTINGS_H

#include "base/os/file.h"

typedef struct {
    char endpoint[OS_MAX_PATH]; /* The hub's URL, without a slash at its end. */
    char home[OS_MAX_PATH], cache[OS_MAX_PATH];
    bool is_offline;
} hub_settings;

gloam_status hub_settings_read(hub_settings *, gloam_error *);

/* Appends the access token, if the user has one. */
gloam_status hub_read_token(buffer *token, const hub_settings *, gloam_error *);

#endif
