/* bitsandbytes' FP4. nf4.h describes it, and is compiled into the kernels of both formats. */
#include "formats/nf4.h"
