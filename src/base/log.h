/* Lines for whoever runs the server. They never hold a prompt or an answer. */
#ifndef GLOAM_BASE_LOG_H
#define GLOAM_BASE_LOG_H

/* Called from any thread, as printf is, for one line without its newline. */
typedef void (*logger)(const char *format, ...) __attribute__((format(printf, 1, 2)));

#endif
