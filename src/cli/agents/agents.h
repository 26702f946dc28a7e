/* How each coding agent is pointed at a server for one run, with none of its own files changed. */
#ifndef GLOAM_CLI_AGENTS_AGENTS_H
#define GLOAM_CLI_AGENTS_AGENTS_H

#include "text/json.h"

typedef struct {
    const char *url; /* Without a path. */
    const char *key;
    json_t *model;
    int32_t context;
    const char *file; /* Where the setup's file will be. */
    bool has_vision;
} agent_server;

/* A NULL member stands for a lack of memory, but a setup may have JSON's null for its file. The
 * key is never among the arguments, which other users can see. */
typedef struct {
    json_t *arguments; /* A list of texts. */
    json_t *variables; /* An object of texts, for the environment. */
    json_t *file;
} agent_setup;

typedef struct {
    const char *program;
    agent_setup (*make_setup)(const agent_server *);
} agent;

extern const agent claude_agent, codex_agent, opencode_agent;

#endif
