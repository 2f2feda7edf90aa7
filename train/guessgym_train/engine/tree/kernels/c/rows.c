/* The kernels that treat each row on its own: norm, gate and rotation, in one pass over memory. */
#include "calling.h"

INLINE float inverse_rms(Matrix rows, integer row, double epsilon) {
    vec squares = {0};
    EACH_VECTOR(c, left, rows.columns) {
        const vec numbers = load(rows, row, c, left);
        squares += numbers * numbers;
    }
    return 1 / sqrtf(sum_of(squares) / rows.columns + (float)epsilon);
}

KERNEL(norm, Matrix rows; Matrix weight; double epsilon; Matrix normed;) {
    const norm_args a = *args;
    EACH_ROW(row, a.rows.rows, 16) {
        const float scale = inverse_rms(a.rows, row, a.epsilon);
        EACH_VECTOR(c, left, a.rows.columns) {
            const vec normed = load(a.rows, row, c, left) * scale * load(a.weight, 0, c, left);
            store(a.normed, row, c, left, normed);
        }
    }
}

/* Write the normed rows again, and the gradient of `rows` added to `onto`. */
KERNEL(norm_back, Matrix rows; Matrix weight; double epsilon; Matrix gradient; Matrix onto;
       Matrix normed; Matrix for_rows;) {
    const norm_back_args a = *args;
    EACH_ROW(row, a.rows.rows, 16) {
        const float scale = inverse_rms(a.rows, row, a.epsilon);
        vec products = {0};
        EACH_VECTOR(c, left, a.rows.columns) {
            const vec normed = load(a.rows, row, c, left) * scale * load(a.weight, 0, c, left);
            store(a.normed, row, c, left, normed);
            products += normed * load(a.gradient, row, c, left);
        }
        /* A row's length has no effect, so the gradient loses its part along the row. */
        const float along = sum_of(products) / a.rows.columns * scale;
        EACH_VECTOR(c, left, a.rows.columns) {
            const vec weighted = load(a.gradient, row, c, left) * load(a.weight, 0, c, left);
            vec for_row = (weighted - load(a.rows, row, c, left) * along) * scale;
            if (a.onto.data) for_row += load(a.onto, row, c, left);
            store(a.for_rows, row, c, left, for_row);
        }
    }
}

INLINE vec sigmoid(vec x) { return 1 / (1 + exponential(-larger(splat(-60), x))); }

/* Write silu(gate) · up, where `inner` has the gate's columns and then those of up.
   Given the gradient of that, also write the gradient of `inner`. */
KERNEL(gate, Matrix inner; Matrix gated; Matrix gradient; Matrix for_inner;) {
    const gate_args a = *args;
    const integer width = a.gated.columns;
    EACH_ROW(row, a.inner.rows, 8) {
        EACH_VECTOR(c, left, width) {
            const vec x = load(a.inner, row, c, left);
            const vec up = load(a.inner, row, width + c, left);
            const vec opening = sigmoid(x);
            const vec silu = x * opening;
            store(a.gated, row, c, left, silu * up);
            if (a.gradient.data) {
                const vec gradient = load(a.gradient, row, c, left);
                const vec slope = opening + silu * (1 - opening);
                store(a.for_inner, row, c, left, gradient * up * slope);
                store(a.for_inner, row, width + c, left, gradient * silu);
            }
        }
    }
}

/* Apply the rotary embedding to each head. The opposite `direction` gives its gradient. */
KERNEL(rotate, Matrix heads; Matrix cosine; Matrix sine; double direction; Matrix rotated;) {
    const rotate_args a = *args;
    const integer half = a.cosine.columns / 2;
    EACH_ROW(row, a.heads.rows, 16) {
        EACH_VECTOR(c, left, half) {
            const vec cosine = load(a.cosine, row, c, left);
            const vec sine = load(a.sine, row, c, left) * (float)a.direction;
            for (integer column = c; column < a.heads.columns; column += 2 * half) {
                const vec x = load(a.heads, row, column, left);
                const vec y = load(a.heads, row, column + half, left);
                store(a.rotated, row, column, left, x * cosine - y * sine);
                store(a.rotated, row, column + half, left, y * cosine + x * sine);
            }
        }
    }
}
