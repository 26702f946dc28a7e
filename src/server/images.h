/* Opens the images of a request's messages, once its model is known. */
#ifndef GLOAM_SERVER_IMAGES_H
#define GLOAM_SERVER_IMAGES_H

#include "server/prompt.h"

/* Adds the images of a translated body to encoder->images, and gives each its "index" there. A
 * model without vision refuses them, but for those of tools' results, which are left out. */
gloam_status images_read(json_t *body, const prompt_encoder *, gloam_error *);

/* Adds the types of the body's images to its "left_out". */
gloam_status images_leave_out(json_t *body, gloam_error *);

#endif
