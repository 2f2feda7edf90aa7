/* The softmax over a vocabulary: drawing tokens from it, and what an update needs of it. */
#include "vectors.h"

#define SPAN 256 /* tokens whose weights are summed in float32; the spans add up in float64 */

INLINE vec logits_at(Matrix logits, integer row, integer column) {
    vec x = load(logits, row, column, logits.columns - column);
    if (logits.columns - column < LANES)
        for (int lane = 0; lane < LANES; lane++)
            if (column + lane >= logits.columns) x[lane] = -INFINITY;
    return x;
}

INLINE integer likeliest(Matrix logits, integer row, float *most) {
    vec best = splat(-INFINITY);
    ivec place = {0};
    for (integer c = 0; c < logits.columns; c += LANES) {
        vec x = logits_at(logits, row, c);
        ivec better = x > best;
        best = where(better, x, best), place = (better & (int32_t)c) | (~better & place);
    }
    int top = 0;
    for (int lane = 1; lane < LANES; lane++)
        if (best[lane] > best[top] || (best[lane] == best[top] && place[lane] < place[top])) top = lane;
    *most = best[top];
    return place[top] + top;
}

/* For each point in (0, 1], the token at which the cumulative probability reaches it. */
KERNEL(draw, Matrix logits; double temperature; Matrix points; Matrix tokens;) {
    const draw_args p = *a;
    const integer width = p.logits.columns, spans = parts_of(width, SPAN);
    const float sharpness = 1 / p.temperature;
    double reached[spans + 1];
    EACH_ROW(row, p.logits.rows, 1) {
        float most;
        likeliest(p.logits, row, &most);
        reached[0] = 0;
        for (integer span = 0; span < spans; span++) {
            vec sum = {0};
            for (integer c = span * SPAN; c < least((span + 1) * SPAN, width); c += LANES)
                sum += exponential((logits_at(p.logits, row, c) - most) * sharpness);
            reached[span + 1] = reached[span] + sum_of(sum);
        }
        for (integer n = 0; n < p.points.columns; n++) {
            double point = ((float *)row_of(p.points, row))[n] * reached[spans];
            integer span = 0, token = width; /* past the end, if the logits are not numbers */
            while (span < spans && !(reached[span + 1] >= point)) span++;
            point -= reached[span];
            for (integer c = span * SPAN; c < least((span + 1) * SPAN, width) && point > 0; c += LANES) {
                vec weights = exponential((logits_at(p.logits, row, c) - most) * sharpness);
                for (int lane = 0; lane < LANES && point > 0; lane++)
                    if (weights[lane] > 0) token = c + lane, point -= weights[lane];
            }
            ((integer *)row_of(p.tokens, row))[n] = token;
        }
    }
}

/* The logits become each token's odds against the top one, whose own place gets 0.
   A row of `summary` has their sum, and their sum weighted by the log-odds. */
KERNEL(odds, Matrix logits; double temperature; Matrix top; Matrix summary;) {
    const odds_args p = *a;
    const integer width = p.logits.columns;
    const float sharpness = 1 / p.temperature;
    EACH_ROW(row, p.logits.rows, 1) {
        float most, *summary = row_of(p.summary, row);
        integer top = *(integer *)row_of(p.top, row) = likeliest(p.logits, row, &most);
        store(p.logits, row, top, 1, splat(-INFINITY));
        double total = 0, weighted = 0;
        for (integer start = 0; start < width; start += SPAN) {
            vec sum = {0}, products = {0};
            for (integer c = start; c < least(start + SPAN, width); c += LANES) {
                vec gap = larger(splat(-99), (logits_at(p.logits, row, c) - most) * sharpness);
                vec each = exponential(gap);
                store(p.logits, row, c, width - c, each);
                sum += each, products += each * gap;
            }
            total += sum_of(sum), weighted += sum_of(products);
        }
        summary[0] = total, summary[1] = weighted;
    }
}
