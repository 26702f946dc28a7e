/* The public image. */
#ifndef GLOAM_API_IMAGE_H
#define GLOAM_API_IMAGE_H

#include "vision/image.h"

struct gloam_image {
    gloam_engine *owner;
    image *inner; /* The engine's list holds it. */
};

#endif
