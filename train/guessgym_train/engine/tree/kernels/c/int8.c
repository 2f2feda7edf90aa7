/* Rows of int8 numbers times int8 weights, or times their transpose. See ../int8.py.

   Here a "word" is four int8 numbers that are neighbours along the depth. The weights are held
   once, as a plain matrix. Piece by piece they are copied into a "panel" in the first cache, from
   either direction. A panel has ROTATED columns, so its sums are rotated as they are written. */
#include "calling.h"
#include "hadamard.h"
#ifdef __ARM_FEATURE_DOTPROD
#include <arm_neon.h>
#endif

#define PANEL_DEPTH 384                 /* numbers; a multiple of ROTATED */
#define MOST_ROWS 256                   /* of a task */
#define ROWS_AT_ONCE 4                  /* whose sums stay in the registers */
#define VECTORS_AT_ONCE (REGISTERS / 8) /* of each of those rows */

/* x86's VNNI multiplies two words in one instruction. It is written in assembly so that one build
   serves processors with and without it. Its 256-bit form needs a recent assembler. */
#if defined(__AVX512F__)
#define VNNI "vpdpbusd %2, %1, %0"
#elif defined(__AVX2__) && (__GNUC__ >= 12 || __clang_major__ >= 13)
#define VNNI "%{vex%} vpdpbusd %2, %1, %0"
#endif

#ifdef VNNI
const integer knows_vnni = 1;
#else
const integer knows_vnni = 0;
#endif

/* VNNI takes the weights as unsigned. Flipping these bits adds 128 to each. */
#define SIGN_BITS ((int32_t)0x80808080)

/* Add to each lane of `sum` the dot product of its word of `weights` with that of `numbers`. */
INLINE ivec add_dots(ivec sum, int vnni, ivec weights, ivec numbers) {
#ifdef VNNI
    if (vnni) {
        __asm__(VNNI : "+v"(sum) : "v"(weights), "v"(numbers));
        return sum;
    }
#endif
#if defined(__AVX512F__) /* the numbers' signs move to the weights, as one factor must have none */
    const __m512i w = (__m512i)weights, n = (__m512i)numbers;
    const __m512i flipped = _mm512_mask_sub_epi8(w, _mm512_movepi8_mask(n), (__m512i){0}, w);
    const __m512i halves = _mm512_maddubs_epi16(_mm512_abs_epi8(n), flipped);
    return sum + (ivec)_mm512_madd_epi16(halves, _mm512_set1_epi16(1));
#elif defined(__AVX2__)
    const __m256i w = (__m256i)weights, n = (__m256i)numbers;
    const __m256i halves = _mm256_maddubs_epi16(_mm256_abs_epi8(n), _mm256_sign_epi8(w, n));
    return sum + (ivec)_mm256_madd_epi16(halves, _mm256_set1_epi16(1));
#elif defined(__ARM_FEATURE_DOTPROD)
    return (ivec)vdotq_s32((int32x4_t)sum, (int8x16_t)weights, (int8x16_t)numbers);
#else
    UNROLLED for (int shift = 0; shift < 32; shift += 8) {
        sum += ((ivec)((uvec)weights << shift) >> 24) * ((ivec)((uvec)numbers << shift) >> 24);
    }
    return sum;
#endif
}

/* result = onto + hadamard(rows · weights · row_scales · factors). All int8 sizes are padded. */
typedef struct {
    Matrix rows, row_scales;
    Matrix weights;     /* columns × depth, as a linear layer holds them */
    integer transposed; /* if so, they are depth × columns instead */
    Matrix factors, onto, result;
} Int8Product;

typedef ivec Panel[PANEL_DEPTH / 4][ROTATED_VECTORS]; /* words along the depth × columns */
typedef ivec RowSums[ROTATED_VECTORS];

/* The weights of one panel, as `lines` cache lines of the plain matrix. */
typedef struct {
    const char *start;
    integer stride, lines;
} Piece;

INLINE Piece piece_at(const Int8Product *p, integer column, integer k) {
    const integer lines = least(PANEL_DEPTH, p->rows.columns - k);
    const integer row = p->transposed ? k : column, byte = p->transposed ? column : k;
    return (Piece){p->weights.data + row * p->weights.stride + byte, p->weights.stride, lines};
}

/* Start to fetch a piece's lines from `first` to `end`. */
INLINE void prefetch_lines(Piece piece, int transposed, uint32_t first, uint32_t end) {
    for (uint32_t line = first; line < least(end, piece.lines); line++) {
        const integer row = transposed ? line : line % ROTATED;
        const integer byte = transposed ? 0 : line / ROTATED * CACHE_LINE;
        __builtin_prefetch(piece.start + row * piece.stride + byte, 0, 2);
    }
}

/* Fill a panel from a piece whose rows are its columns. Its words are already whole. */
INLINE void stage_words(Panel panel, Piece piece, int32_t flip) {
    for (int v = 0; v < ROTATED_VECTORS; v++) {
        for (integer word = 0; word < piece.lines / 4; word += LANES) {
            vec square[LANES];
            UNROLLED for (int n = 0; n < LANES; n++) {
                square[n] = *(vec *)(piece.start + (v * LANES + n) * piece.stride + 4 * word);
            }
            transpose(square);
            UNROLLED for (int n = 0; n < LANES; n++) panel[word + n][v] = (ivec)square[n] ^ flip;
        }
    }
}

/* Fill a panel from a piece whose rows go along the depth. Four of them make a row of words. */
INLINE void stage_bytes(Panel panel, Piece piece, int32_t flip) {
    for (integer word = 0; word < piece.lines / 4; word++) {
        UNROLLED for (int v = 0; v < ROTATED_VECTORS; v++) {
            uvec words = {0};
            UNROLLED for (int n = 0; n < 4; n++) {
                const char *bytes = piece.start + (4 * word + n) * piece.stride + v * LANES;
                words |= widened_bytes(*(bytevec *)bytes) << 8 * n;
            }
            panel[word][v] = (ivec)words ^ flip;
        }
    }
}

/* Return what VNNI's 128 in every weight adds to the sums of a row. */
INLINE int32_t surplus_of(Matrix rows, integer row) {
    const ivec *numbers = row_of(rows, row);
    ivec sums = {0};
    for (integer n = 0; n < rows.columns / (4 * LANES); n++) {
        sums = add_dots(sums, 1, SIGN_BITS + (ivec){0}, numbers[n]);
    }
    int32_t sum = 0;
    for (int lane = 0; lane < LANES; lane++) sum += sums[lane];
    return sum;
}

/* Add to the sums of ROWS_AT_ONCE rows their product with a panel of so many `words`. */
INLINE void add_tile(RowSums *sums, int vnni, const int32_t **rows, const Panel panel,
                     integer words) {
    for (int first = 0; first < ROTATED_VECTORS; first += VECTORS_AT_ONCE) {
        ivec own[ROWS_AT_ONCE][VECTORS_AT_ONCE];
        UNROLLED for (int row = 0; row < ROWS_AT_ONCE; row++) {
            UNROLLED for (int v = 0; v < VECTORS_AT_ONCE; v++) own[row][v] = sums[row][first + v];
        }
        for (integer word = 0; word < words; word++) {
            UNROLLED for (int row = 0; row < ROWS_AT_ONCE; row++) {
                const ivec numbers = rows[row][word] + (ivec){0};
                UNROLLED for (int v = 0; v < VECTORS_AT_ONCE; v++) {
                    own[row][v] = add_dots(own[row][v], vnni, panel[word][first + v], numbers);
                }
            }
        }
        UNROLLED for (int row = 0; row < ROWS_AT_ONCE; row++) {
            UNROLLED for (int v = 0; v < VECTORS_AT_ONCE; v++) sums[row][first + v] = own[row][v];
        }
    }
}

/* This is not inlined, so that the sums have all the registers. */
static __attribute__((noinline)) void multiply_rows(RowSums *sums, int vnni, const int32_t **rows,
                                                    const Panel panel, integer words) {
    if (vnni) add_tile(sums, 1, rows, panel, words);
    else add_tile(sums, 0, rows, panel, words);
}

/* Scale a row's sums, rotate them, and write them to ROTATED columns of the result. */
INLINE void finish_row(const Int8Product *p, const RowSums sums, integer row, integer column) {
    const float scale = *(float *)row_of(p->row_scales, row);
    vec numbers[ROTATED_VECTORS];
    UNROLLED for (int v = 0; v < ROTATED_VECTORS; v++) {
        numbers[v] = __builtin_convertvector(sums[v], vec) * scale;
        if (p->factors.data) numbers[v] *= ((vec *)p->factors.data)[column / LANES + v];
    }
    hadamard(numbers);
    UNROLLED for (int v = 0; v < ROTATED_VECTORS; v++) {
        const integer c = column + v * LANES;
        const integer left = p->result.columns - c;
        if (p->onto.data) numbers[v] += load(p->onto, row, c, left);
        store(p->result, row, c, left, numbers[v]);
    }
}

/* Write ROTATED columns of `count` rows of the result. */
INLINE void multiply_columns(const Int8Product *p, int vnni, integer first_row, integer count,
                             integer column, const int32_t *surplus) {
    const integer depth = p->rows.columns;
    const integer tiles = parts_of(count, ROWS_AT_ONCE);
    const integer lines_a_tile = parts_of(PANEL_DEPTH, tiles);
    Panel panel ALIGNED;
    RowSums sums[MOST_ROWS] ALIGNED;
    for (integer row = 0; row < tiles * ROWS_AT_ONCE; row++) {
        UNROLLED for (int v = 0; v < ROTATED_VECTORS; v++) sums[row][v] = (ivec){0} - surplus[row];
    }
    for (integer k = 0; k < depth; k += PANEL_DEPTH) {
        const Piece piece = piece_at(p, column, k);
        Piece next = piece_at(p, column + ROTATED, 0);
        if (k + PANEL_DEPTH < depth) next = piece_at(p, column, k + PANEL_DEPTH);
        if (p->transposed) stage_bytes(panel, piece, vnni ? SIGN_BITS : 0);
        else stage_words(panel, piece, vnni ? SIGN_BITS : 0);
        for (integer tile = 0; tile < tiles; tile++) {
            const int32_t *rows[ROWS_AT_ONCE]; /* past the end, the last is repeated */
            for (int n = 0; n < ROWS_AT_ONCE; n++) {
                const integer row = first_row + least(tile * ROWS_AT_ONCE + n, count - 1);
                rows[n] = (int32_t *)row_of(p->rows, row) + k / 4;
            }
            prefetch_lines(next, p->transposed, tile * lines_a_tile, (tile + 1) * lines_a_tile);
            multiply_rows(sums + tile * ROWS_AT_ONCE, vnni, rows, panel, piece.lines / 4);
        }
    }
    for (integer row = 0; row < count; row++) finish_row(p, sums[row], first_row + row, column);
}

/* A task is up to MOST_ROWS rows times one of `parts` of the columns. */
KERNEL(multiply_int8, Int8Product product; integer parts; integer has_vnni;) {
    const Int8Product *p = &args->product;
    const integer runs = parts_of(p->result.columns, ROTATED);
    const integer chunks = parts_of(p->rows.rows, MOST_ROWS);
    const int vnni = knows_vnni && args->has_vnni;
    EACH_TASK(task, chunks * args->parts) {
        const integer chunk = task / args->parts, part = task % args->parts;
        const integer first_row = p->rows.rows * chunk / chunks;
        const integer count = p->rows.rows * (chunk + 1) / chunks - first_row;
        int32_t surplus[MOST_ROWS] = {0};
        if (vnni) {
            for (int n = 0; n < count; n++) surplus[n] = surplus_of(p->rows, first_row + n);
        }
        const integer end = runs * (part + 1) / args->parts;
        for (integer run = runs * part / args->parts; run < end; run++) {
            multiply_columns(p, vnni, first_row, count, run * ROTATED, surplus);
        }
    }
}
