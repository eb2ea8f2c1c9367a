/* Everything that is written once, over the primitives of the path that includes this file. */
#include "draft.h"
#include "pack.h"
#include "pass.h"
#include "repack.h"
#include "self_check.h"
