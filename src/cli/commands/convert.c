/* `convert` and `quantize` do the same work, under the two names that llama.cpp has for it. */
#include "base/units.h"
#include "cli/commands/commands.h"
#include "cli/models/demo.h"
#include "cli/models/locate.h"
#include "cli/terminal/long_task.h"
#include "convert/checkpoint_config.h"

static void print_plan(const conversion *plan) {
    size_t n_weights = 0;
    for (size_t i = 0; i < source_count(&plan->source); i++) {
        const source_tensor *t = &source_tensors(&plan->source)[i];
        printf("%-40s %6zu x %6zu x %3zu  %-6s %10s%s\n", t->name, t->n_columns, t->n_rows,
               t->n_planes, quant_format_of(t->type)->name,
               size_in_words(source_tensor_bytes(t)).text, t->importance ? "  guided" : "");
        n_weights += t->n_columns * t->n_rows * t->n_planes;
    }
    printf("%s in %zu %s, %.2f bits a weight\n", size_in_words(plan->bytes).text, plan->n_parts,
           plan->n_parts == 1 ? "file" : "files", 8 * (double)plan->bytes / (double)n_weights);
    if (plan->vision.bytes > 0)
        printf("%s for the vision encoder, in a file of its own\n",
               size_in_words(plan->vision.bytes).text);
}

static void warn_of_requantising(const conversion *plan) {
    const gguf *file = plan->source.file;
    for (size_t i = 0; file && i < file->n_tensors; i++)
        if (quant_format_of(file->tensors[i].type)->block_weights > 1) {
            fputs("gloam: warning: the input is quantised already, and the errors will add up\n",
                  stderr);
            return;
        }
}

static void warn_of_unknown_settings(const conversion *plan) {
    for (size_t i = 0; i < metadata_count(&plan->source.keys); i++) {
        const gguf_string key = metadata_values(&plan->source.keys)[i].key;
        if (view_contains((text_view){key.data, key.length}, "." UNKNOWN_SETTING_KEY))
            fprintf(
                stderr,
                "gloam: warning: %.*s is a setting that gloam does not know, and does not apply\n",
                GGUF_PRINTED(key));
    }
}

static gloam_status write_plan(const conversion *plan, const char *path, gloam_error *error) {
    warn_of_requantising(plan);
    warn_of_unknown_settings(plan);
    long_task task;
    const gloam_status status = convert_write(plan, path, long_task_begin(&task, "Writing"), error);
    long_task_end(&task);
    for (size_t i = 0; status == GLOAM_OK && i < plan->n_parts; i++) {
        buffer part = {0};
        convert_part_path(&part, plan, path, i);
        puts(buffer_text(&part));
        buffer_free(&part);
    }
    buffer vision = {0};
    convert_vision_path(&vision, plan, path);
    if (status == GLOAM_OK && plan->vision.bytes > 0)
        puts(buffer_text(&vision));
    buffer_free(&vision);
    return status;
}

static gloam_status convert_located(const located_model *input, const options *args,
                                    convert_options how, gloam_error *error) {
    how.name = buffer_text(&input->title);
    if (!how.mix && input->mix.length > 0 && convert_is_folder(input->path.data))
        how.mix = input->mix.data;
    conversion plan;
    gloam_status status = convert_plan(&plan, buffer_text(&input->path), &how, error);
    if (status == GLOAM_OK && args->dry_run)
        print_plan(&plan);
    else if (status == GLOAM_OK)
        status = write_plan(&plan, args->operands.items[1], error);
    convert_close(&plan);
    return status;
}

static gloam_status convert_to(const char *mix, const options *args, gloam_error *error) {
    convert_options how = {.mtp = args->mtp_alone ? MTP_ALONE
                                  : args->no_mtp  ? MTP_DROP
                                                  : MTP_KEEP,
                           .no_mmproj = args->no_mmproj,
                           .mix = mix,
                           .overrides = args->overrides.items,
                           .n_overrides = args->overrides.count,
                           .importance = args->importance,
                           .part_bytes = args->part_bytes,
                           .n_threads = args->engine.n_threads};
    const char *name = args->operands.items[0];
    if (strcmp(name, DEMO_MODEL) == 0)
        how.in_memory = demo_file();
    located_model input = {0};
    gloam_status status = locate_files(&input, name, error);
    if (status == GLOAM_OK)
        status = convert_located(&input, args, how, error);
    located_free(&input);
    return status;
}

gloam_status command_convert(const options *args, gloam_error *error) {
    return convert_to(args->mix, args, error);
}

gloam_status command_quantize(const options *args, gloam_error *error) {
    return convert_to(args->operands.items[2], args, error);
}
