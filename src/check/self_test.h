/* The self-test of a GPU's kernels, which runs when a model first starts on it. */
#ifndef GLOAM_CHECK_SELF_TEST_H
#define GLOAM_CHECK_SELF_TEST_H

#include "executor/plan.h"

/* For engine_options.self_test. Compares each kernel that the engine has chosen with the reference,
 * on a small case of the model's own types, and fails at the first that differs or does not
 * compile. A success is remembered in the user's cache folder, for that device, system and set of
 * kernels.
 */
gloam_status self_test_kernels(struct worker *, gloam_error *);

#endif
