#include "server/data_url.h"

#include <ctype.h>
#include <sodium.h>
#include <stdlib.h>

static bool decode_base64(buffer *bytes, text_view data) {
    uint8_t *room = buffer_extend(bytes, data.length + 1);
    size_t length = 0;
    /* Padding is skipped like white space, since some clients leave it off. */
    const bool is_valid =
        room && sodium_base642bin(room, data.length + 1, data.bytes, data.length, "= \r\n", &length,
                                  NULL, sodium_base64_VARIANT_ORIGINAL_NO_PADDING) == 0;
    buffer_truncate(bytes, length);
    return is_valid;
}

static void decode_percents(buffer *bytes, text_view data) {
    for (size_t i = 0; i < data.length; i++) {
        char byte = data.bytes[i];
        if (byte == '%' && i + 2 < data.length && isxdigit((uint8_t)data.bytes[i + 1]) &&
            isxdigit((uint8_t)data.bytes[i + 2])) {
            byte = (char)strtol((char[]){data.bytes[i + 1], data.bytes[i + 2], '\0'}, NULL, 16);
            i += 2;
        }
        buffer_append(bytes, &byte, 1);
    }
}

bool data_url_decode(buffer *bytes, text_view *media_type, text_view data) {
    if (!view_starts_with(data, view_of("data:")) || !view_contains(data, ","))
        return decode_base64(bytes, data);
    *media_type = (text_view){data.bytes, view_find(data, ",")};
    data = view_from(data, media_type->length + 1);
    if (view_ends_with(*media_type, view_of(";base64")))
        return decode_base64(bytes, data);
    decode_percents(bytes, data);
    return true;
}
