/* All kernels as one library, which ../library.py loads. ../plain.py says what they compute. */
#include "attention.c"
#include "decoding.c"
#include "head.c"
#include "int8.c"
#include "matmul.c"
#include "outer.c"
#include "quantize.c"
#include "ranks.c"
#include "rows.c"

/* library.py looks for this name. Raise its number in both when a kernel's arguments change. */
const integer interface_4 = 1;
const integer vector_lanes = LANES;
const integer has_pairs = HAS_PAIRS;
