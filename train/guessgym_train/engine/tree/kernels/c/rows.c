/* What treats each row on its own: norm, gate and rotation, each in one pass over memory. */
#include "vectors.h"

#define EACH_VECTOR(column, left, count) \
    for (integer column = 0, left = (count); left > 0; column += LANES, left -= LANES)

INLINE float inverse_rms(Matrix rows, integer row, double epsilon) {
    vec squares = {0};
    EACH_VECTOR(c, left, rows.columns) {
        vec x = load(rows, row, c, left);
        squares += x * x;
    }
    return 1 / sqrtf(sum_of(squares) / rows.columns + (float)epsilon);
}

KERNEL(norm, Matrix rows; Matrix weight; double epsilon; Matrix normed;) {
    const norm_args p = *a;
    EACH_ROW(row, p.rows.rows, 16) {
        float scale = inverse_rms(p.rows, row, p.epsilon);
        EACH_VECTOR(c, left, p.rows.columns)
            store(p.normed, row, c, left,
                  load(p.rows, row, c, left) * scale * load(p.weight, 0, c, left));
    }
}

KERNEL(norm_back, Matrix rows; Matrix weight; double epsilon; Matrix gradient; Matrix onto;
       Matrix normed; Matrix result;) {
    const norm_back_args p = *a;
    EACH_ROW(row, p.rows.rows, 16) {
        float scale = inverse_rms(p.rows, row, p.epsilon);
        vec products = {0};
        EACH_VECTOR(c, left, p.rows.columns) {
            vec normed = load(p.rows, row, c, left) * scale * load(p.weight, 0, c, left);
            store(p.normed, row, c, left, normed);
            products += normed * load(p.gradient, row, c, left);
        }
        float along = sum_of(products) / p.rows.columns * scale;
        EACH_VECTOR(c, left, p.rows.columns) {
            vec weighted = load(p.gradient, row, c, left) * load(p.weight, 0, c, left);
            vec result = (weighted - load(p.rows, row, c, left) * along) * scale;
            if (p.onto.data) result += load(p.onto, row, c, left);
            store(p.result, row, c, left, result);
        }
    }
}

INLINE vec sigmoid(vec x) { return 1 / (1 + exponential(-larger(splat(-60), x))); }

/* `inner` has the gate's columns, then those of up. With a gradient, it also goes back. */
KERNEL(gate, Matrix inner; Matrix gated; Matrix gradient; Matrix result;) {
    const gate_args p = *a;
    const integer width = p.gated.columns;
    EACH_ROW(row, p.inner.rows, 8) EACH_VECTOR(c, left, width) {
        vec x = load(p.inner, row, c, left), up = load(p.inner, row, width + c, left);
        vec open = sigmoid(x), silu = x * open;
        store(p.gated, row, c, left, silu * up);
        if (p.gradient.data) {
            vec gradient = load(p.gradient, row, c, left);
            store(p.result, row, c, left, gradient * up * (open + silu * (1 - open)));
            store(p.result, row, width + c, left, gradient * silu);
        }
    }
}

/* Turns the halves of each head into each other. The opposite `direction` is its gradient. */
KERNEL(rotate, Matrix heads; Matrix cosine; Matrix sine; double direction; Matrix turned;) {
    const rotate_args p = *a;
    const integer half = p.cosine.columns / 2;
    EACH_ROW(row, p.heads.rows, 16) EACH_VECTOR(c, left, half) {
        vec cosine = load(p.cosine, row, c, left);
        vec sine = load(p.sine, row, c, left) * (float)p.direction;
        for (integer at = c; at < p.heads.columns; at += 2 * half) {
            vec x = load(p.heads, row, at, left), y = load(p.heads, row, at + half, left);
            store(p.turned, row, at, left, x * cosine - y * sine);
            store(p.turned, row, at + half, left, y * cosine + x * sine);
        }
    }
}
