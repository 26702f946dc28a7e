#include "cli/commands/commands.h"
#include "cli/models/load.h"
#include "cli/terminal/input.h"
#include "cli/terminal/output.h"
#include "text/utf8.h"

/* Escapes bytes as a C string would, since a token may hold part of a character. */
static void print_quoted(text_view text) {
    putchar('"');
    while (text.length > 0) {
        const utf8_character next = utf8_read(text.bytes, text.length);
        const uint32_t c = next.code_point;
        const bool is_printable = c >= 0xA0 || (c >= 0x20 && c < 0x7F);
        if (c == '"' || c == '\\' || c == '\n')
            printf("\\%c", c == '\n' ? 'n' : (int)c);
        else if (is_printable)
            fwrite(text.bytes, 1, next.length, stdout);
        else
            for (size_t i = 0; i < next.length; i++)
                printf("\\x%02x", (uint8_t)text.bytes[i]);
        text = view_from(text, next.length);
    }
    puts("\"");
}

static gloam_status print_tokens(const token_list *tokens, const tokenizer *t, bool as_json,
                                 gloam_error *error) {
    if (as_json)
        return output_json(json_of_tokens(tokens), error);
    for (size_t i = 0; i < tokens->count && !ferror(stdout); i++) {
        printf("%7d ", tokens->ids[i]);
        print_quoted(tokenizer_text(t, tokens->ids[i]));
    }
    return GLOAM_OK;
}

gloam_status command_tokenize(const options *args, gloam_error *error) {
    gloam_model *model;
    TRY(load_model(&model, args->model, NULL, &args->engine, error));
    buffer text = {0};
    token_list tokens = {0};
    gloam_status status = input_read(&text, args, error);
    if (status == GLOAM_OK)
        status = tokenizer_encode(&tokens, model->tokenizer, view_of_buffer(&text), error);
    if (status == GLOAM_OK)
        status = print_tokens(&tokens, model->tokenizer, args->json, error);
    token_list_free(&tokens);
    buffer_free(&text);
    model_close(model);
    return status;
}
