/* The standard asks for this header even of a library, like this one, that has no extensions. */
#include "shmem.h"
