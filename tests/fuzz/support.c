#include "fuzz/support.h"

#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

#include "base/sizes.h"

void fuzz_fail(const char *file, int line, const char *property) {
    fprintf(stderr, "%s:%d: false: %s\n", file, line, property);
    abort();
}

text_view fuzz_add_weights(text_view header) {
    static _Alignas(64) char file[MAX_HEADER_BYTES + (1 << 20)];
    const size_t n_filled = file[sizeof file - 1] ? MAX_HEADER_BYTES : sizeof file;
    REQUIRE(header.length <= MAX_HEADER_BYTES);
    const size_t start = MAX_HEADER_BYTES - ROUND_UP(header.length, 64);
    for (size_t i = start; i < n_filled; i++)
        file[i] = (char)(0x38 | (random_at(0, i) & 0x83));
    memcpy(file + start, header.bytes, header.length);
    return (text_view){file + start, sizeof file - start};
}

const gloam_model *fuzz_model(void) {
    static gloam_model *model;
    if (model)
        return model;
    mapped_file header;
    REQUIRE_OK(os_map_file(&header, "seeds/gguf/glm-5.2-bf16", NULL));
    const text_view file = fuzz_add_weights((text_view){(const char *)header.bytes, header.size});
    REQUIRE_OK(model_open_memory(&model, file.bytes, file.length, NULL, NULL));
    os_unmap_file(&header);
    return model;
}

static char folder[256];

static void remove_folder(void) {
    rmdir(folder);
}

fuzz_path fuzz_scratch(const char *name) {
    if (!folder[0]) {
        const char *parent = getenv("TMPDIR");
        snprintf(folder, sizeof folder, "%s/gloam-fuzz-XXXXXX", parent ? parent : P_tmpdir);
        REQUIRE(mkdtemp(folder) && atexit(remove_folder) == 0);
    }
    fuzz_path path;
    snprintf(path.text, sizeof path.text, "%s/%s", folder, name);
    return path;
}

void fuzz_write_file(const char *path, text_view contents) {
    FILE *stream = fopen(path, "wb");
    REQUIRE(stream);
    REQUIRE(fwrite(contents.bytes, 1, contents.length, stream) == contents.length);
    REQUIRE(fclose(stream) == 0);
}
