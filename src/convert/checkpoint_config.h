/* Reads config.json into a model's configuration, and into the keys that llama.cpp's converter
 * writes. */
#ifndef GLOAM_CONVERT_CHECKPOINT_CONFIG_H
#define GLOAM_CONVERT_CHECKPOINT_CONFIG_H

#include "convert/source.h"

/* The key of a setting that gloam does not know is the architecture, this, and the setting. */
#define UNKNOWN_SETTING_KEY "config_json."

/* Reads config.json's object, and adds the model's keys to the source, but for the count of blocks.
 * Of the configuration it fills what the tables of tensors need. */
gloam_status checkpoint_read_config(model_config *, model_source *, const json_t *json,
                                    gloam_error *);

/* Adds the settings that generation_config.json, which may be NULL, suggests. */
void checkpoint_read_sampling(metadata *keys, const json_t *suggested);

/* Adds the keys that have an entry for each block, once the blocks are counted. */
void checkpoint_list_layers(model_source *, const model_config *);

#endif
