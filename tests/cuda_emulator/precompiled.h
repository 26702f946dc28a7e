/* Nearly every file of the back end includes these, and they take a second to parse. */
#include <cuda_runtime.h>

#include <atomic>
#include <unordered_set>
