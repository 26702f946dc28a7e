/* Reads a request's tools and its choice among them, in any API. The model sees every tool as a
 * function. */
#ifndef GLOAM_SERVER_TOOLS_H
#define GLOAM_SERVER_TOOLS_H

#include "server/translation.h"

/* Reads a list of tools as the API's table says. `list` may be NULL. */
gloam_status tools_read(translation *, const json_t *list, gloam_error *);

/* Adds a tool in the form that has its members at the top, as in Messages and Responses. `name` is
 * its name in the prompt, and `parameters` may be NULL. */
gloam_status tools_add_function(translation *, const json_t *tool, json_t *name, json_t *parameters,
                                gloam_error *);

/* For the rows of tools that the API's own servers would run. Without their search for tools, the
 * model can only learn of deferred ones if they are shown from the start. */
gloam_status tools_leave_out_hosted(translation *, json_t *tool, gloam_error *);
gloam_status tools_leave_out_search(translation *, json_t *tool, gloam_error *);

/* The name in the prompt of a tool within a namespace, which may be NULL. */
json_t *tool_flat_name(const json_t *namespace_name, const json_t *name);

/* Once all tools have been added, checks them and reads the choice, which may be NULL. */
gloam_status tools_finish(translation *, json_t *chosen, gloam_error *);

#endif
