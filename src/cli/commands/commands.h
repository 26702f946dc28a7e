/* The function that runs each command. */
#ifndef GLOAM_CLI_COMMANDS_COMMANDS_H
#define GLOAM_CLI_COMMANDS_COMMANDS_H

#include "cli/arguments/flags.h"

gloam_status command_run(const options *, gloam_error *);
gloam_status command_bench(const options *, gloam_error *);
gloam_status command_perplexity(const options *, gloam_error *);
gloam_status command_check(const options *, gloam_error *);
gloam_status command_info(const options *, gloam_error *);
gloam_status command_pull(const options *, gloam_error *);
gloam_status command_list(const options *, gloam_error *);
gloam_status command_remove(const options *, gloam_error *);
gloam_status command_convert(const options *, gloam_error *);
gloam_status command_quantize(const options *, gloam_error *);
gloam_status command_imatrix(const options *, gloam_error *);
gloam_status command_tokenize(const options *, gloam_error *);
gloam_status command_render(const options *, gloam_error *);
gloam_status command_parse(const options *, gloam_error *);
gloam_status command_serve(const options *, gloam_error *);
gloam_status command_launch_claude(const options *, gloam_error *);
gloam_status command_launch_codex(const options *, gloam_error *);
gloam_status command_launch_opencode(const options *, gloam_error *);
gloam_status command_clear_cache(const options *, gloam_error *);
gloam_status command_completion(const options *, gloam_error *);
gloam_status command_manual(const options *, gloam_error *);

#endif
