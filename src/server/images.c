#include "server/images.h"

#include "model/vision.h"
#include "server/data_url.h"
#include "server/fields.h"

/* An agent sends all of its screenshots again with every turn, so what each file decodes to is
 * remembered. A hit is quicker, so only the same scope can have one. */
static gloam_status summarize(image_summary *summary, const prompt_encoder *encoder,
                              const buffer *file, gloam_error *error) {
    enum { N_WORDS = sizeof *summary / sizeof(int32_t) };
    const image_processor *processor = &encoder->model->config.vision.processor;
    const digest key = digest_extend(
        digest_extend(digest_extend_text(encoder->scope, "images"), processor, sizeof *processor),
        buffer_text(file), file->length);
    token_list known = {0};
    const bool is_known = encoder->turns &&
                          turn_cache_get(&known, encoder->turns, key, NULL) == GLOAM_OK &&
                          known.count == N_WORDS;
    if (is_known)
        memcpy(summary, known.ids, sizeof *summary);
    token_list_free(&known);
    if (is_known)
        return GLOAM_OK;
    os_lock(encoder->decoder_lock);
    const gloam_status status =
        image_summarize(summary, processor, buffer_text(file), file->length, error);
    os_unlock(encoder->decoder_lock);
    if (status == GLOAM_OK && encoder->turns)
        turn_cache_put(encoder->turns, key, (const int32_t *)summary, N_WORDS);
    return status;
}

static gloam_status decode_source(buffer *file, const json_t *source, gloam_error *error) {
    const text_view data = view_of_json(source);
    if (!json_is_string(source) ||
        (!view_starts_with(data, view_of("data:")) && memchr(data.bytes, ':', data.length)))
        return FAIL(
            error, GLOAM_ERROR_INPUT,
            "the server fetches no URL and keeps no files: send the image itself, in base64");
    const bool is_decoded = data_url_decode(file, &(text_view){0}, data);
    TRY(buffer_status(file, error));
    return is_decoded ? GLOAM_OK : FAIL(error, GLOAM_ERROR_INPUT, "its data is not base64");
}

static gloam_status read_image(json_t *entry, const prompt_encoder *encoder, gloam_error *error) {
    buffer file = {0};
    image_summary summary;
    image *opened = NULL;
    gloam_status status = decode_source(&file, json_object_get(entry, "source"), error);
    if (status == GLOAM_OK)
        status = summarize(&summary, encoder, &file, error);
    if (status == GLOAM_OK)
        status = image_create(&opened, summary, file.data, file.length, error);
    buffer_free(&file);
    if (status == GLOAM_OK)
        status = image_list_add(encoder->images, opened, error);
    image_release(opened);
    TRY(status);
    json_object_del(entry, "source");
    return set_member(entry, "index", json_integer((json_int_t)encoder->images->count - 1), error);
}

/* No more are decoded than the context has room for. */
static gloam_status read_images(size_t *n_tokens, const json_t *entries,
                                const prompt_encoder *encoder, gloam_error *error) {
    const image_list *images = encoder->images;
    for (size_t i = 0; i < json_array_size(entries); i++) {
        const size_t number = images->count + 1;
        if (number > MAX_PROMPT_IMAGES)
            return FAIL(error, GLOAM_ERROR_INPUT, "the request has more than %d images",
                        MAX_PROMPT_IMAGES);
        if (*n_tokens > (size_t)encoder->context + encoder->n_extra_tokens)
            return FAIL(
                error, GLOAM_ERROR_CONTEXT,
                "prompt is too long: %zu tokens > %d maximum, counting only its first images",
                *n_tokens, encoder->context);
        const gloam_status status = read_image(json_array_get(entries, i), encoder, error);
        if (status != GLOAM_OK) {
            error_prefix(error, "image %zu of the request", number);
            return status;
        }
        *n_tokens += images->at[images->count - 1].image->summary.n_tokens;
    }
    return GLOAM_OK;
}

gloam_status images_read(json_t *body, const prompt_encoder *encoder, gloam_error *error) {
    if (encoder->images->count > 0) /* An earlier choice has read them. */
        return GLOAM_OK;
    const json_t *messages = json_object_get(body, "messages");
    const bool has_vision = encoder->model->vision_file != NULL;
    size_t n_tokens = 0;
    for (size_t i = 0; i < json_array_size(messages); i++) {
        const json_t *message = json_array_get(messages, i);
        const json_t *entries = json_object_get(message, "images");
        if (has_vision)
            TRY(read_images(&n_tokens, entries, encoder, error));
        /* An agent resends a result with every turn, so a refusal would end its conversation. */
        else if (entries && !member_is(message, "role", "tool"))
            return vision_require(encoder->model, error);
    }
    return has_vision ? GLOAM_OK : images_leave_out(body, error);
}

gloam_status images_leave_out(json_t *body, gloam_error *error) {
    const json_t *messages = json_object_get(body, "messages");
    buffer names = {0};
    buffer_append_text(&names, view_of_json(json_object_get(body, "left_out")).bytes);
    for (size_t i = 0; i < json_array_size(messages); i++) {
        const json_t *entries = json_object_get(json_array_get(messages, i), "images");
        for (size_t j = 0; j < json_array_size(entries); j++)
            left_out_add(&names, "",
                         view_of_json(json_object_get(json_array_get(entries, j), "type")));
    }
    gloam_status status = buffer_status(&names, error);
    if (status == GLOAM_OK && names.length > 0)
        status = set_member(body, "left_out", json_of_view(view_of_buffer(&names)), error);
    buffer_free(&names);
    return status;
}
