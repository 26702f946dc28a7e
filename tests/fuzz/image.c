/* An input is a picture's file. Whatever is accepted fits its canvas, and every patch can be read.
 */
#include "fuzz/support.h"
#include "vision/canvas.h"

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size) {
    const image_processor processor = {2, 6, .deviation = {1, 1, 1}};
    canvas opened;
    if (canvas_open(&opened, &processor, data, size, NULL) == GLOAM_OK) {
        const int32_t n_tokens = opened.n_rows * opened.n_columns;
        REQUIRE(n_tokens > 0 && n_tokens <= processor.max_tokens);
        REQUIRE(opened.picture.width <= opened.n_columns * TOKEN_SIDE);
        REQUIRE(opened.picture.height <= opened.n_rows * TOKEN_SIDE);
        float values[PATCH_VALUES];
        for (int32_t patch = 0; patch < n_tokens * TOKEN_PATCHES; patch++)
            canvas_read_patch(values, &opened, &processor, patch);
    }
    bitmap_free(&opened.picture);
    return 0;
}
