/* Files within a request: base64, or a data URL. */
#ifndef GLOAM_SERVER_DATA_URL_H
#define GLOAM_SERVER_DATA_URL_H

#include "base/buffer.h"
#include "text/view.h"

/* Appends the bytes, and returns false if they are not valid base64. A data URL also replaces
 * `media_type` by all that precedes its comma. */
bool data_url_decode(buffer *bytes, text_view *media_type, text_view data);

#endif
