/* The softmax over a vocabulary: drawing tokens from it, and what an update needs of it. */
#include "calling.h"

#define SPAN 256 /* tokens whose weights are summed in float32; the spans add up in float64 */

/* Read a vector of logits. Those past the end of the row are -∞. */
INLINE vec logits_at(Matrix logits, integer row, integer column) {
    const integer left = logits.columns - column;
    vec numbers = load(logits, row, column, left);
    if (left < LANES) {
        for (int lane = 0; lane < LANES; lane++) {
            if (lane >= left) numbers[lane] = -INFINITY;
        }
    }
    return numbers;
}

/* Return the first of a row's likeliest tokens, and write its logit to `top_logit`. */
INLINE integer likeliest(Matrix logits, integer row, float *top_logit) {
    vec best = splat(-INFINITY);
    ivec column = {0}; /* of the vector in which each lane found its best */
    for (integer c = 0; c < logits.columns; c += LANES) {
        const vec numbers = logits_at(logits, row, c);
        const ivec better = numbers > best;
        best = where(better, numbers, best);
        column = (better & (int32_t)c) | (~better & column);
    }
    int top = 0;
    for (int lane = 1; lane < LANES; lane++) {
        const int is_earlier_tie = best[lane] == best[top] && column[lane] < column[top];
        if (best[lane] > best[top] || is_earlier_tie) top = lane;
    }
    *top_logit = best[top];
    return column[top] + top;
}

/* Return a vector of tokens' log-odds against the top one. `sharpness` is 1 / temperature. */
INLINE vec log_odds(Matrix logits, integer row, integer column, float top_logit, float sharpness) {
    return (logits_at(logits, row, column) - top_logit) * sharpness;
}

/* For each point in (0, 1], find the token at which the cumulative probability reaches it. */
KERNEL(draw, Matrix logits; double temperature; Matrix points; Matrix tokens;) {
    const draw_args a = *args;
    const integer width = a.logits.columns;
    const integer spans = parts_of(width, SPAN);
    const float sharpness = 1 / a.temperature;
    double before[spans + 1]; /* the odds of all tokens before each span */
    EACH_ROW(row, a.logits.rows, 1) {
        float top_logit;
        likeliest(a.logits, row, &top_logit);
        before[0] = 0;
        for (integer span = 0; span < spans; span++) {
            vec sum = {0};
            for (integer c = span * SPAN; c < least((span + 1) * SPAN, width); c += LANES) {
                sum += exponential(log_odds(a.logits, row, c, top_logit, sharpness));
            }
            before[span + 1] = before[span] + sum_of(sum);
        }
        for (integer n = 0; n < a.points.columns; n++) {
            const double point = ((float *)row_of(a.points, row))[n] * before[spans];
            integer span = 0;
            while (span < spans && !(before[span + 1] >= point)) span++;
            const integer end = least((span + 1) * SPAN, width);
            double missing = point - before[span];
            integer token = width; /* past the end, if the logits are not numbers */
            for (integer c = span * SPAN; c < end && missing > 0; c += LANES) {
                const vec odds = exponential(log_odds(a.logits, row, c, top_logit, sharpness));
                for (int lane = 0; lane < LANES && missing > 0; lane++) {
                    if (odds[lane] > 0) {
                        token = c + lane;
                        missing -= odds[lane];
                    }
                }
            }
            ((integer *)row_of(a.tokens, row))[n] = token;
        }
    }
}

/* Replace the logits by each token's odds against the top one, whose own place gets 0.
   A row of `sums` gets their sum, and their sum weighted by the log-odds. */
KERNEL(odds, Matrix logits; double temperature; Matrix top; Matrix sums;) {
    const odds_args a = *args;
    const integer width = a.logits.columns;
    const float sharpness = 1 / a.temperature;
    EACH_ROW(row, a.logits.rows, 1) {
        float top_logit;
        const integer top = likeliest(a.logits, row, &top_logit);
        *(integer *)row_of(a.top, row) = top;
        store(a.logits, row, top, 1, splat(-INFINITY));
        double total = 0, weighted_total = 0;
        for (integer start = 0; start < width; start += SPAN) {
            vec sum = {0}, weighted_sum = {0};
            for (integer c = start; c < least(start + SPAN, width); c += LANES) {
                vec gap = log_odds(a.logits, row, c, top_logit, sharpness);
                gap = larger(splat(-99), gap); /* since 0 · -∞ would be NaN */
                const vec each = exponential(gap);
                store(a.logits, row, c, width - c, each);
                sum += each;
                weighted_sum += each * gap;
            }
            total += sum_of(sum);
            weighted_total += sum_of(weighted_sum);
        }
        float *sums = row_of(a.sums, row);
        sums[0] = total;
        sums[1] = weighted_total;
    }
}
