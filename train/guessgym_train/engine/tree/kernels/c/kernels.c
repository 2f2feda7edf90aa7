/* All kernels as one library, which library.py loads. ../plain.py says what they compute. */
#include "attention.c"
#include "decoding.c" /* on the types of attention.c */
#include "head.c"
#include "matmul.c"
#include "outer.c"
#include "rows.c"

const integer vector_lanes = LANES, has_pairs = HAS_PAIRS, interface_version = 3;
