#include "convert/convert.h"

#include <stdlib.h>

#include "base/os/file.h"
#include "base/random.h"
#include "base/sizes.h"
#include "convert/checkpoint_config.h"
#include "convert/encoder.h"
#include "convert/mix.h"
#include "model/vision_search.h"

enum { QUANTIZATION_VERSION = 2 };

bool convert_is_folder(const char *path) {
    return os_path_info(path).kind == OS_FOLDER;
}

gloam_status convert_check_config(const json_t *config, gloam_error *error) {
    model_source source = {0};
    const gloam_status status = checkpoint_read_config(&(model_config){0}, &source, config, error);
    source_close(&source);
    return status;
}

/* Where the part that starts at tensor `first` ends. It has at least one tensor. */
static size_t part_end(const conversion *self, size_t first) {
    const size_t limit = self->options.part_bytes ? self->options.part_bytes : SIZE_MAX;
    size_t end = first;
    for (size_t bytes = 0; end < source_count(&self->source); end++) {
        bytes += source_tensor_bytes(&source_tensors(&self->source)[end]);
        if (bytes > limit && end > first)
            break;
    }
    return end;
}

static gloam_status plan_vision(conversion *self, gloam_error *error) {
    const gloam_status status =
        mmproj_plan(&self->vision, self->source.checkpoint, self->options.name, error);
    if (status != GLOAM_OK)
        error_prefix(error, "the vision encoder, which `convert --no-mmproj` leaves out");
    return status;
}

gloam_status convert_plan(conversion *self, const char *input, const convert_options *options,
                          gloam_error *error) {
    *self = (conversion){.options = *options};
    model_source *source = &self->source;
    const type_mix *mix = NULL;
    if (options->mix)
        TRY(mix_named(&mix, options->mix, error));
    if (!options->in_memory.length && convert_is_folder(input))
        TRY(source_open_checkpoint(source, input, options->mtp, error));
    else if (options->mtp != MTP_KEEP)
        return FAIL(error, GLOAM_ERROR_INPUT, "the MTP block can be split off only from a folder");
    else
        TRY(source_open_gguf(source, input, options->in_memory, error));
    if (source->checkpoint && options->name)
        metadata_add_text(&source->keys, "general.name", view_of(options->name));
    if (source->checkpoint && options->mtp != MTP_ALONE && !options->no_mmproj)
        TRY(plan_vision(self, error));
    if (options->importance)
        TRY(importance_read(&self->importance, source, options->importance, error));
    self->file_type = mix_apply(source, mix, options->importance != NULL);
    TRY(mix_override(source, options->overrides, options->n_overrides, error));

    for (size_t i = 0; i < metadata_count(&source->keys); i++)
        self->bytes += metadata_values(&source->keys)[i].bytes;
    for (size_t i = 0; i < source_count(source); i++)
        self->bytes += source_tensor_bytes(&source_tensors(source)[i]);
    for (size_t first = 0; first < source_count(source); first = part_end(self, first))
        self->n_parts++;
    if (self->n_parts == 0 || self->n_parts > UINT16_MAX)
        return FAIL(error, GLOAM_ERROR_INPUT, "%s has no tensors, or would need too many parts",
                    input);
    return metadata_status(&source->keys, error);
}

void convert_close(conversion *self) {
    mmproj_free(&self->vision);
    source_close(&self->source);
    importance_close(&self->importance);
}

void convert_part_path(buffer *part_path, const conversion *self, const char *path, size_t part) {
    buffer_append_text(part_path, path);
    if (self->n_parts == 1)
        return;
    if (view_ends_with(view_of(path), view_of(".gguf")))
        buffer_truncate(part_path, part_path->length - strlen(".gguf"));
    buffer_format(part_path, GGUF_PART_SUFFIX, (int)part + 1, (int)self->n_parts);
}

void convert_vision_path(buffer *vision_path, const conversion *self, const char *path) {
    buffer first = {0};
    convert_part_path(&first, self, path, 0);
    vision_default_path(vision_path, buffer_text(&first));
    vision_path->failed |= first.failed;
    buffer_free(&first);
}

static gloam_status refuse_input(const char *path, const mapped_file *input, gloam_error *error) {
    if (os_mapping_is_of(input, path))
        return FAIL(error, GLOAM_ERROR_INPUT, "%s is an input; write to another file", path);
    return GLOAM_OK;
}

gloam_status convert_check_target(const char *path, const gguf *input, gloam_error *error) {
    if (!os_exists(path))
        return GLOAM_OK;
    for (size_t i = 0; input && i < input->n_parts; i++)
        TRY(refuse_input(path, &input->parts[i], error));
    mapped_file old;
    TRY(os_map_file(&old, path, error));
    const bool is_replaceable =
        old.size == 0 || (old.size >= 4 && memcmp(old.bytes, "GGUF", 4) == 0);
    os_unmap_file(&old);
    if (!is_replaceable)
        return FAIL(error, GLOAM_ERROR_INPUT, "%s exists, and is not a GGUF file to replace", path);
    return GLOAM_OK;
}

/* The keys that describe the old file, not the model. */
static bool is_outdated(const conversion *self, gguf_string key) {
    const text_view text = {key.data, key.length};
    return view_starts_with(text, view_of("split.")) || gguf_string_is(key, "general.file_type") ||
           gguf_string_is(key, "general.quantization_version") ||
           (self->options.importance && view_starts_with(text, view_of("quantize.imatrix.")));
}

static void add_model_keys(metadata *keys, const conversion *self) {
    const gguf_value *given = metadata_values(&self->source.keys);
    for (size_t i = 0; i < metadata_count(&self->source.keys); i++)
        if (!is_outdated(self, given[i].key))
            metadata_add(keys, given[i]);
    metadata_add_count(keys, "general.quantization_version", QUANTIZATION_VERSION);
    metadata_add_count(keys, "general.file_type", self->file_type);
    const char *path = self->options.importance;
    if (!path)
        return;
    metadata_add_text(keys, "quantize.imatrix.file", view_of(os_file_name(path)));
    metadata_add_text(keys, "quantize.imatrix.dataset", view_of_buffer(&self->importance.dataset));
    metadata_add_count(keys, "quantize.imatrix.entries_count", self->importance.n_entries);
    metadata_add_count(keys, "quantize.imatrix.chunks_count", self->importance.n_chunks);
}

typedef struct {
    buffer path;
    size_t first, end; /* Its range of tensors. */
    gguf_writer *writer;
} output_part;

static gloam_status open_part(output_part *part, const conversion *self, size_t index,
                              gloam_error *error) {
    metadata keys = {0};
    if (index == 0)
        add_model_keys(&keys, self);
    if (self->n_parts > 1) {
        metadata_add_number(&keys, "split.no", GGUF_U16, &(uint16_t){index});
        metadata_add_number(&keys, "split.count", GGUF_U16, &(uint16_t){self->n_parts});
        metadata_add_number(&keys, "split.tensors.count", GGUF_I32,
                            &(int32_t){source_count(&self->source)});
        metadata_add_number(&keys, GGUF_SPLIT_ID_KEY, GGUF_U64, &(uint64_t){0});
    }
    buffer tensors = {0};
    for (size_t i = part->first; i < part->end; i++) {
        const source_tensor *t = &source_tensors(&self->source)[i];
        const gguf_tensor header = {.name = gguf_string_of(t->name),
                                    .type = t->type,
                                    .n_dims = t->n_dims,
                                    .ne = {t->n_columns, t->n_rows, t->n_planes, 1}};
        buffer_append(&tensors, &header, sizeof header);
    }
    keys.failed |= tensors.failed;
    gloam_status status = metadata_status(&keys, error);
    if (status == GLOAM_OK)
        status = gguf_writer_open(&part->writer, part->path.data, metadata_values(&keys),
                                  metadata_count(&keys), (const gguf_tensor *)tensors.data,
                                  part->end - part->first, error);
    buffer_free(&tensors);
    metadata_free(&keys);
    return status;
}

static gloam_status open_parts(output_part *parts, const conversion *self, const char *path,
                               gloam_error *error) {
    for (size_t i = 0; i < self->n_parts; i++) {
        output_part *part = &parts[i];
        part->first = i > 0 ? parts[i - 1].end : 0;
        part->end = part_end(self, part->first);
        convert_part_path(&part->path, self, path, i);
        TRY(buffer_status(&part->path, error));
        TRY(refuse_input(part->path.data, &self->importance.file, error));
        TRY(convert_check_target(part->path.data, self->source.file, error));
    }
    /* Opening a part frees the room that an interrupted run has left taken. */
    for (size_t i = 0; i < self->n_parts; i++)
        TRY(open_part(&parts[i], self, i, error));
    return os_check_room(path, self->bytes + self->vision.bytes, error);
}

static gloam_status write_parts(output_part *parts, const conversion *self, tensor_encoder *encoder,
                                const char *vision_path, gloam_error *error) {
    uint64_t split_id = 0;
    for (size_t i = 0; i < self->n_parts; i++) {
        const gloam_status status =
            encoder_write(encoder, parts[i].writer, parts[i].first, parts[i].end, error);
        TRY(source_check_files(&self->source, error)); /* It may be why encoding failed. */
        TRY(status);
        split_id = random_at(split_id, gguf_writer_hash(parts[i].writer));
    }
    for (size_t i = 0; self->n_parts > 1 && i < self->n_parts; i++)
        TRY(gguf_writer_set_split_id(parts[i].writer, split_id, error));
    if (self->vision.bytes > 0)
        TRY(mmproj_write(&self->vision, self->source.checkpoint, vision_path, error));
    for (size_t i = 0; i < self->n_parts; i++) {
        const gloam_status status = gguf_writer_commit(parts[i].writer, error);
        for (size_t named = 0; status != GLOAM_OK && named < i; named++)
            os_remove(buffer_text(&parts[named].path));
        TRY(status);
    }
    return GLOAM_OK;
}

gloam_status convert_write(const conversion *self, const char *path, progress report,
                           gloam_error *error) {
    output_part *parts = calloc(self->n_parts, sizeof *parts);
    if (!parts)
        return FAIL_MEMORY(error);
    tensor_encoder *encoder = NULL;
    buffer vision_path = {0};
    convert_vision_path(&vision_path, self, path);
    gloam_status status = buffer_status(&vision_path, error);
    if (status == GLOAM_OK && self->vision.bytes > 0)
        status = convert_check_target(vision_path.data, NULL, error);
    if (status == GLOAM_OK)
        status = open_parts(parts, self, path, error);
    if (status == GLOAM_OK)
        status = encoder_open(&encoder, &self->source, self->options.n_threads, report, error);
    if (status == GLOAM_OK)
        status = write_parts(parts, self, encoder, vision_path.data, error);
    buffer_free(&vision_path);
    encoder_close(encoder);
    for (size_t i = 0; i < self->n_parts; i++) {
        gguf_writer_close(parts[i].writer);
        buffer_free(&parts[i].path);
    }
    free(parts);
    return status;
}
