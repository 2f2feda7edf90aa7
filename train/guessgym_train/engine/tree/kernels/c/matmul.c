/* Rows times weights that are held in bf16, with a low-rank update in the same pass.

   Decoding waits for its weights, and so float32 rows gain from half the bytes. With bf16 rows, all
   operands are `paired`: their depth is counted in words. All sums are float32. */
#include "vectors.h"

#define TILE (REGISTERS * 3 / 8) /* rows whose sums fit in the registers */
#define PANEL (2 * LANES)        /* columns */
#define LINE 16                  /* words of a row that lie together in a tile */

/* For float32 rows: panels of depth × LANES words, each with one column in each half. */
KERNEL(pack, Matrix weights; Matrix panels;) {
    const pack_args p = *a;
    EACH_ROW(k, p.weights.rows, 16) for (integer c = 0; c < p.weights.columns; c += PANEL) {
        uvec low = (uvec)load(p.weights, k, c, p.weights.columns - c);
        uvec high = (uvec)load(p.weights, k, c + LANES, p.weights.columns - c - LANES);
        ((uvec *)row_of(p.panels, c / PANEL))[k] = low >> 16 | (high & 0xffff0000);
    }
}

typedef struct {
    Matrix rows, panels, down, up, onto, result, between; /* the last is rows · down */
} Product;

/* Copies rows into lines × TILE × LINE, and appends their product with `down` in the same form. */
INLINE void stage(const Product *p, int paired, float *tile, integer first, integer count, Matrix between) {
    const Matrix rows = words_of(p->rows);
    const integer lines = parts_of(rows.columns, LINE);
    for (integer row = 0; row < TILE; row++)
        for (integer k = 0; k < lines * LINE; k += LANES)
            *(vec *)(tile + (k / LINE * TILE + row) * LINE + k % LINE) =
                load(rows, first + row, k, row < count ? rows.columns - k : 0);
    for (integer rank = 0; rank < p->up.rows << paired; rank += PANEL) {
        vec sums[TILE][2];
        clear(sums, TILE);
        for (integer line = 0; line < lines; line++)
            add_products(sums, paired, TILE, LINE, tile + line * TILE * LINE, LINE, 1,
                         (float *)row_of(p->down, line * LINE) + rank, p->down.columns);
        UNROLLED for (int row = 0; row < TILE; row++) UNROLLED for (int v = 0; v < 2; v++) {
            const integer k = rank + v * LANES, numbers = LINE << paired;
            const Matrix line = {(char *)(tile + (lines + k / numbers) * TILE * LINE), .stride = 4 * LINE, paired};
            store(line, row, k % numbers, LANES, sums[row][v]);
            if (between.data && row < count) store(between, first + row, k, between.columns - k, sums[row][v]);
        }
    }
}

/* Meanwhile it fetches its part of the next panel, `ahead`, by `pace` bytes a step. */
INLINE void multiply_tile(const Product *p, int paired, int rows, const float *tile, integer panel,
                          integer first, integer count, const char *ahead, integer pace) {
    const uvec *weights = row_of(p->panels, panel);
    vec sums[TILE][2], spilled[TILE][2];
    clear(sums, rows);
    for (integer line = parts_of(p->rows.columns >> paired, LINE); line--; tile += TILE * LINE)
        _Pragma("GCC unroll 4") for (int k = 0; k < LINE; k++, weights += 1 + paired, ahead += pace) {
            __builtin_prefetch(ahead, 0, 2);
            if (paired) __builtin_prefetch(ahead + pace / 2, 0, 2);
            const vec low = paired ? (vec)weights[0] : (vec)(*weights << 16);
            const vec high = paired ? (vec)weights[1] : (vec)(*weights & 0xffff0000);
            UNROLLED for (int row = 0; row < rows; row++) {
                sums[row][0] = add_product(sums[row][0], paired, tile[row * LINE + k], low);
                sums[row][1] = add_product(sums[row][1], paired, tile[row * LINE + k], high);
            }
        }
    for (integer rank = 0; rank < p->up.rows; rank += LINE, tile += TILE * LINE)
        add_products(sums, paired, rows, least(LINE, p->up.rows - rank), tile, LINE, 1,
                     (float *)row_of(p->up, rank) + panel * PANEL, p->up.columns);
    UNROLLED for (int row = 0; row < rows; row++)
        spilled[row][0] = sums[row][0], spilled[row][1] = sums[row][1];
    const Matrix onto = p->onto, result = p->result;
    for (integer row = 0; row < count; row++) for (int v = 0; v < 2; v++) {
        integer c = panel * PANEL + v * LANES, left = result.columns - c;
        if (onto.data) spilled[row][v] += load(onto, first + row, c, left);
        store(result, first + row, c, left, spilled[row][v]);
    }
}

/* `rows` from `first` on, times the panels from `panel` to `end`. */
INLINE void multiply_chunk(const Product *p, int paired, float *tiles, integer first, integer rows,
                           integer panel, integer end) {
    const integer tile_size = TILE * (padded(p->rows.columns >> paired, LINE) + p->down.columns);
    const integer count = parts_of(rows, TILE), pace = parts_of(sizeof(uvec) << paired, count);
    const integer bytes = PANEL * (p->result.bf16 ? 2 : 4);
    for (integer n = 0; n < count; n++)
        stage(p, paired, tiles + n * tile_size, first + n * TILE, rows - n * TILE, panel ? (Matrix){0} : p->between);
    for (; panel < end; panel++) for (integer n = 0; n < count; n++) {
        const integer at = first + n * TILE, own = least(TILE, rows - n * TILE);
        const char *ahead = (char *)row_of(p->panels, panel + 1) + p->panels.stride * n / count;
        const float *tile = tiles + n * tile_size;
        for (integer row = at; row < at + own; row++) /* else the stores would wait */
            for (int c = 0; c < bytes; c += 64)
                __builtin_prefetch((char *)row_of(p->result, row) + panel * bytes + c, 1, 2);
        if (own > TILE * 2 / 3) multiply_tile(p, paired, TILE, tile, panel, at, own, ahead, pace);
        else if (own > TILE / 3) multiply_tile(p, paired, TILE * 2 / 3, tile, panel, at, own, ahead, pace);
        else multiply_tile(p, paired, TILE / 3, tile, panel, at, own, ahead, pace);
    }
}

/* result = onto + rows · weights + rows · down · up, where down and up are padded.
   A task is `chunk` rows, which stay in the cache, times one of `parts` of the panels. */
KERNEL(multiply, Product product; integer chunk; integer parts; Matrix scratch;) {
    const Product *p = &a->product;
    const integer panels = p->panels.rows, chunk = a->chunk, parts = a->parts;
    float *tiles = row_of(a->scratch, thread);
    for (integer task; (task = NEXT_TASK(a)) < parts_of(p->rows.rows, chunk) * parts;) {
        const integer first = task / parts * chunk, rows = least(chunk, p->rows.rows - first);
        const integer start = panels * (task % parts) / parts, end = panels * (task % parts + 1) / parts;
        if (HAS_PAIRS && p->rows.bf16) multiply_chunk(p, 1, tiles, first, rows, start, end);
        else multiply_chunk(p, 0, tiles, first, rows, start, end);
    }
}
