int setenv(const char *name, const char *value, int overwrite);
