/* Public images. An engine lists those that are open, and finds among them a prompt's images. */
#include "api/image.h"

#include <stdlib.h>

#include "api/engine.h"
#include "model/vision.h"

gloam_status gloam_image_open(gloam_image **opened, gloam_engine *owner, const void *bytes,
                              size_t size, gloam_error *error) {
    *opened = NULL;
    TRY(vision_require(owner->model, error));
    image *inner;
    TRY(image_open(&inner, &owner->model->config.vision.processor, bytes, size, error));
    gloam_image *self = malloc(sizeof *self);
    const gloam_status status =
        self ? image_list_add(&owner->images, inner, error) : FAIL_MEMORY(error);
    image_release(inner);
    if (status != GLOAM_OK) {
        free(self);
        return status;
    }
    *self = (gloam_image){owner, inner};
    *opened = self;
    return GLOAM_OK;
}

void gloam_image_close(gloam_image *self) {
    if (self)
        image_list_remove(&self->owner->images, self->inner);
    free(self);
}
