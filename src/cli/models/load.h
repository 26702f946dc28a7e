/* Opening the model that the command line names, and an engine for it. */
#ifndef GLOAM_CLI_MODELS_LOAD_H
#define GLOAM_CLI_MODELS_LOAD_H

#include "cli/arguments/options.h"
#include "model/model.h"

/* `name` is DEMO_MODEL, or whatever locate_gguf finds. Prints the model's warnings. */
gloam_status load_model(gloam_model **, const char *name, const char *draft_path,
                        const engine_options *limits, gloam_error *);

/* The same with the MTP block and the vision encoder that the flags choose. */
gloam_status load_whole_model(gloam_model **, const char *name, const options *, gloam_error *);

/* What someone who is about to talk to the model should know. */
void load_print_notes(const options *, const gloam_model *);

engine_options engine_options_of(const options *);

/* What the flags ask for, and the model's own settings where they ask nothing. */
sampling sampling_of(const options *, const gloam_model *);

/* Calls engine_open, and shows a progress bar. */
gloam_status load_engine(engine **, const gloam_model *, engine_options, gloam_error *);

/* Also measures the back end's limits: before the load, which may leave no room for that. */
gloam_status load_measured_engine(engine **, peak_rates *, const gloam_model *, engine_options,
                                  gloam_error *);

#endif
