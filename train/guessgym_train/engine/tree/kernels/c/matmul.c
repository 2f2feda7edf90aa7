/* Rows times weights that are held in bf16, with a low-rank update in the same pass.

   Decoding waits for its weights, so float32 rows too gain from half the bytes. With bf16 rows, all
   operands are `paired`, and their depth is counted in words. All sums are float32.

   The weights lie in "panels" of a few columns each. The rows are copied into "tiles" of a few rows
   each, and the sums of one tile times one panel stay in the registers. */
#include "calling.h"

#define TILE (REGISTERS * 3 / 8) /* rows */
#define PANEL (2 * LANES)        /* columns */
#define LINE 16                  /* words of a row that lie together in a tile */

/* Make panels for float32 rows: depth × LANES words, each with one column in each half. */
KERNEL(pack, Matrix weights; Matrix panels;) {
    const pack_args a = *args;
    EACH_ROW(k, a.weights.rows, 16) {
        for (integer c = 0; c < a.weights.columns; c += PANEL) {
            const uvec low = (uvec)load(a.weights, k, c, a.weights.columns - c);
            const uvec high = (uvec)load(a.weights, k, c + LANES, a.weights.columns - c - LANES);
            ((uvec *)row_of(a.panels, c / PANEL))[k] = low >> 16 | (high & 0xffff0000);
        }
    }
}

/* result = onto + rows · weights + rows · down · up. All but `rows` may be absent. */
typedef struct {
    Matrix rows, panels;
    Matrix down, up; /* padded to whole lines and panels */
    Matrix onto, result;
    Matrix between; /* gets rows · down */
} Product;

INLINE integer lines_of(const Product *p) { return parts_of(words_of(p->rows).columns, LINE); }

/* Copy `count` rows, from `first` on, into a tile of lines × TILE × LINE. */
INLINE void stage_tile(const Product *p, float *tile, integer first, integer count) {
    const Matrix rows = words_of(p->rows);
    const integer depth = lines_of(p) * LINE;
    for (integer row = 0; row < TILE; row++) {
        for (integer k = 0; k < depth; k += LANES) {
            const integer left = row < count ? rows.columns - k : 0;
            float *line = tile + (k / LINE * TILE + row) * LINE;
            *(vec *)(line + k % LINE) = load(rows, first + row, k, left);
        }
    }
}

/* Append to a tile its product with `down`, as further lines. `between` gets it too. */
INLINE void append_narrow(const Product *p, int paired, float *tile, integer first, integer count,
                          Matrix between) {
    const integer lines = lines_of(p);
    const integer ranks_a_line = LINE << paired;
    for (integer rank = 0; rank < p->up.rows << paired; rank += PANEL) {
        vec sums[TILE][2];
        clear(sums, TILE);
        for (integer line = 0; line < lines; line++) {
            const float *down = (float *)row_of(p->down, line * LINE) + rank;
            add_products(sums, paired, TILE, LINE, tile + line * TILE * LINE, LINE, 1, down,
                         p->down.columns);
        }
        UNROLLED for (int row = 0; row < TILE; row++) {
            UNROLLED for (int v = 0; v < 2; v++) {
                const integer k = rank + v * LANES;
                float *appended = tile + (lines + k / ranks_a_line) * TILE * LINE;
                const Matrix line = {.data = (char *)appended, .stride = 4 * LINE, .bf16 = paired};
                store(line, row, k % ranks_a_line, LANES, sums[row][v]);
                if (between.data && row < count) {
                    store(between, first + row, k, between.columns - k, sums[row][v]);
                }
            }
        }
    }
}

/* While a tile works on one panel, it fetches its share of the next, by `pace` bytes a step. */
typedef struct {
    const char *next;
    integer pace;
} Prefetch;

/* Add to `sums` the first `rows` of a tile times a panel. */
INLINE void add_panel(vec sums[][2], int paired, int rows, const float *tile, integer lines,
                      const uvec *weights, Prefetch ahead) {
    for (integer line = 0; line < lines; line++) {
        _Pragma("GCC unroll 4") for (int k = 0; k < LINE; k++) {
            __builtin_prefetch(ahead.next, 0, 2);
            if (paired) __builtin_prefetch(ahead.next + ahead.pace / 2, 0, 2);
            const vec low = paired ? (vec)weights[0] : (vec)(*weights << 16);
            const vec high = paired ? (vec)weights[1] : (vec)(*weights & 0xffff0000);
            UNROLLED for (int row = 0; row < rows; row++) {
                sums[row][0] = add_product(sums[row][0], paired, tile[row * LINE + k], low);
                sums[row][1] = add_product(sums[row][1], paired, tile[row * LINE + k], high);
            }
            weights += paired ? 2 : 1;
            ahead.next += ahead.pace;
        }
        tile += TILE * LINE;
    }
}

/* Write one panel's columns of `count` rows of the result. The constant `rows` is no less. */
INLINE void multiply_tile(const Product *p, int paired, int rows, const float *tile, integer panel,
                          integer first, integer count, Prefetch ahead) {
    const integer lines = lines_of(p);
    vec sums[TILE][2];
    clear(sums, rows);
    if (p->panels.data) add_panel(sums, paired, rows, tile, lines, row_of(p->panels, panel), ahead);
    for (integer rank = 0; rank < p->up.rows; rank += LINE) {
        const float *narrow = tile + (lines * LINE + rank) * TILE;
        const float *up = (float *)row_of(p->up, rank) + panel * PANEL;
        add_products(sums, paired, rows, least(LINE, p->up.rows - rank), narrow, LINE, 1, up,
                     p->up.columns);
    }

    vec spilled[TILE][2]; /* an index that varies would keep `sums` out of the registers */
    UNROLLED for (int row = 0; row < rows; row++) {
        spilled[row][0] = sums[row][0];
        spilled[row][1] = sums[row][1];
    }
    const Matrix onto = p->onto, result = p->result;
    for (integer row = 0; row < count; row++) {
        for (int v = 0; v < 2; v++) {
            const integer c = panel * PANEL + v * LANES;
            const integer left = result.columns - c;
            if (onto.data) spilled[row][v] += load(onto, first + row, c, left);
            store(result, first + row, c, left, spilled[row][v]);
        }
    }
}

/* Multiply `rows` rows, from `first_row` on, with the panels from `first_panel` to `end_panel`. */
INLINE void multiply_chunk(const Product *p, int paired, float *tiles, integer first_row,
                           integer rows, integer first_panel, integer end_panel) {
    const integer tile_size = TILE * (lines_of(p) * LINE + p->down.columns);
    const integer tile_count = parts_of(rows, TILE);
    const integer pace = parts_of(sizeof(uvec) << paired, tile_count);
    const Matrix between = first_panel == 0 ? p->between : (Matrix){0}; /* one task writes it */
    for (integer n = 0; n < tile_count; n++) {
        float *tile = tiles + n * tile_size;
        stage_tile(p, tile, first_row + n * TILE, rows - n * TILE);
        append_narrow(p, paired, tile, first_row + n * TILE, rows - n * TILE, between);
    }
    for (integer panel = first_panel; panel < end_panel; panel++) {
        const char *next_panel = row_of(p->panels, panel + 1);
        for (integer n = 0; n < tile_count; n++) {
            const float *tile = tiles + n * tile_size;
            const integer first = first_row + n * TILE;
            const integer count = least(TILE, rows - n * TILE);
            const Prefetch ahead = {next_panel + p->panels.stride * n / tile_count, pace};
            for (integer row = first; row < first + count; row++) { /* else the stores would wait */
                prefetch(p->result, row, panel * PANEL, PANEL);
            }
            if (count > TILE * 2 / 3) {
                multiply_tile(p, paired, TILE, tile, panel, first, count, ahead);
            } else if (count > TILE / 3) {
                multiply_tile(p, paired, TILE * 2 / 3, tile, panel, first, count, ahead);
            } else {
                multiply_tile(p, paired, TILE / 3, tile, panel, first, count, ahead);
            }
        }
    }
}

/* A task is `chunk` rows, which stay in the cache, times one of `parts` of the panels. */
KERNEL(multiply, Product product; integer chunk; integer parts; Matrix scratch;) {
    const Product *p = &args->product;
    const integer panels = parts_of(p->result.columns, PANEL);
    const integer chunk = args->chunk, parts = args->parts;
    float *tiles = row_of(args->scratch, thread);
    EACH_TASK(task, parts_of(p->rows.rows, chunk) * parts) {
        const integer first_row = task / parts * chunk;
        const integer rows = least(chunk, p->rows.rows - first_row);
        const integer first_panel = panels * (task % parts) / parts;
        const integer end_panel = panels * (task % parts + 1) / parts;
        if (HAS_PAIRS && p->rows.bf16) {
            multiply_chunk(p, 1, tiles, first_row, rows, first_panel, end_panel);
        } else {
            multiply_chunk(p, 0, tiles, first_row, rows, first_panel, end_panel);
        }
    }
}
