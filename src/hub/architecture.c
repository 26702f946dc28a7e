#include "hub/architecture.h"

#include "convert/convert.h"
#include "model/model.h"
#include "text/file.h"
#include "text/json.h"

enum { MAX_CONFIG_BYTES = 128 << 20 };

/* Every writer makes the architecture the first key. After 24 bytes of counts come the key's
 * length, the key, the type of its value, the value's length and the value. */
gloam_status hub_check_gguf_start(text_view start, gloam_error *error) {
    static const char key[] = "general.architecture";
    enum { KEY_AT = 32, LENGTH_AT = KEY_AT + sizeof key - 1 + 4, VALUE_AT = LENGTH_AT + 8 };
    if (start.length < VALUE_AT || !view_starts_with(view_from(start, KEY_AT), view_of(key)))
        return GLOAM_OK;
    uint64_t length;
    memcpy(&length, start.bytes + LENGTH_AT, sizeof length);
    if (length > start.length - VALUE_AT)
        return GLOAM_OK;
    return model_check_architecture((text_view){start.bytes + VALUE_AT, length}, error);
}

gloam_status hub_check_config(const char *path, gloam_error *error) {
    buffer text = {0};
    json_t *config = NULL;
    gloam_status status = text_read_file(&text, path, MAX_CONFIG_BYTES, error);
    if (status == GLOAM_OK)
        status = python_json_read(&config, view_of_buffer(&text), error);
    if (status == GLOAM_OK)
        status = convert_check_config(config, error);
    json_decref(config);
    buffer_free(&text);
    return status;
}
