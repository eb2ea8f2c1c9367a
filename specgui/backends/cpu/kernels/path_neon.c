/* 64-bit Arm with the dot-product extension. */
#include "neon.h"

#include "library.h"
