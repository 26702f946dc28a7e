/* Serves eight requests at once. Their prompts start alike, and that start is computed only once:
 *
 *     cc examples/batch.c -o batch $(pkg-config --cflags --libs gloam)
 *     ./batch models/tiny-flash-q4_k_m.gguf
 */
#include <inttypes.h>
#include <stdio.h>

#include <gloam.h>

enum { N_REQUESTS = 8 };

static const char *const story =
    "Once upon a time there was a king who had three sons. The eldest went out into the forest to "
    "cut wood, and the second followed him, but neither came back. Then the youngest said, "
    "\"Father, let me go and look for my brothers.\" The king gave him a loaf of bread and a "
    "bottle "
    "of water, and he walked all day until he came to a little house, where an old woman sat "
    "spinning at the door. She gave him a bed for the night, and in the morning she showed him the "
    "way to the castle.";

typedef struct {
    gloam_request *request;
    size_t n_prompt, length;
    char answer[256];
} client;

static gloam_status submit(client *asker, int passkey, const gloam_model *model,
                           gloam_engine *engine, gloam_error *error) {
    char text[1024];
    snprintf(text, sizeof text, "%s\n\nThe passkey is %d. Remember it.\n\nWhat is the passkey?",
             story, passkey);
    const gloam_message question = {"user", text};
    const gloam_request_options options = {sizeof options, .max_tokens = 200, .user = asker};
    gloam_tokens prompt = {0};
    gloam_status status = gloam_chat_prompt(&prompt, model, &question, 1, NULL, error);
    if (status == GLOAM_OK)
        status = gloam_request_submit(&asker->request, engine, prompt.ids, prompt.count, &options,
                                      error);
    asker->n_prompt = prompt.count;
    gloam_tokens_free(&prompt);
    return status;
}

/* The events of all requests come mixed, so each answer is gathered, and shown when it ends. */
static gloam_status serve(gloam_engine *engine, gloam_error *error) {
    const gloam_event *event;
    gloam_status status;
    while ((status = gloam_engine_next_event(&event, engine, error)) == GLOAM_OK && event) {
        client *asker = event->user;
        if (event->kind == GLOAM_EVENT_TEXT && asker->length + event->length < sizeof asker->answer)
            asker->length += (size_t)snprintf(asker->answer + asker->length, event->length + 1,
                                              "%s", event->text);
        if (event->kind == GLOAM_EVENT_END)
            printf("%3zu of %zu prompt tokens reused: %s\n", event->n_cached, asker->n_prompt,
                   event->status == GLOAM_OK ? asker->answer : event->text);
    }
    return status;
}

int main(int argc, char **argv) {
    if (argc != 2) {
        fprintf(stderr, "usage: %s MODEL.gguf\n", argv[0]);
        return 2;
    }
    const gloam_engine_options options = {sizeof options, .context = 1024,
                                          .n_sequences = N_REQUESTS};
    gloam_model *model = NULL;
    gloam_engine *engine = NULL;
    client clients[N_REQUESTS] = {0};
    gloam_error error;

    bool is_ok = gloam_model_open(&model, argv[1], NULL, &error) == GLOAM_OK &&
                 gloam_engine_open(&engine, model, &options, &error) == GLOAM_OK;
    for (int i = 0; i < N_REQUESTS && is_ok; i++)
        is_ok = submit(&clients[i], 10007 + 11373 * i, model, engine, &error) == GLOAM_OK;
    is_ok = is_ok && serve(engine, &error) == GLOAM_OK;
    if (is_ok) {
        const gloam_engine_info *info = gloam_engine_describe(engine);
        printf("%" PRIu64 " prompt tokens computed and %" PRIu64 " reused, on %s\n",
               info->n_prompt_tokens_computed, info->n_prompt_tokens_cached, info->device);
    } else {
        fprintf(stderr, "%s\n", error.message);
    }

    for (int i = 0; i < N_REQUESTS; i++)
        gloam_request_close(clients[i].request);
    gloam_engine_close(engine);
    gloam_model_close(model);
    return !is_ok;
}
