/* How ../library.py calls a kernel, and how a kernel reads and writes PyTorch's matrices. */
#pragma once
#include "vectors.h"

/* An absent matrix has no data. `stride` is in bytes, from one row to the next. */
typedef struct {
    char *data;
    integer rows, columns, stride, bf16;
} Matrix;

/* Define a kernel, whose `fields` its body finds in `args`. Each is a Matrix, an integer or a
   double. Every one of PyTorch's threads calls the kernel once, and takes tasks until none is
   left, so a slow core takes fewer. */
#define KERNEL(name, fields)          \
    typedef struct {                  \
        integer tasks_taken, threads; \
        fields                        \
    } name##_args;                    \
    void name(integer thread, integer next_thread, name##_args *args)

#define NEXT_TASK() __atomic_fetch_add(&args->tasks_taken, 1, __ATOMIC_RELAXED)

/* Loop over those of `count` tasks that this thread takes. */
#define EACH_TASK(task, count) for (integer task = NEXT_TASK(); task < (count); task = NEXT_TASK())

/* Loop over those of `count` rows that this thread takes, `at_once` of them to a task. */
#define EACH_ROW(row, count, at_once)          \
    EACH_TASK(task_, parts_of(count, at_once)) \
    for (integer row = task_ * (at_once); row < least((task_ + 1) * (at_once), count); row++)

/* Loop over `count` columns, a vector at a time. `left` counts the columns from there on. */
#define EACH_VECTOR(column, left, count) \
    for (integer column = 0, left = (count); left > 0; column += LANES, left -= LANES)

INLINE integer item_size(Matrix matrix) { return matrix.bf16 ? 2 : 4; }
INLINE void *row_of(Matrix matrix, integer row) { return matrix.data + row * matrix.stride; }

INLINE char *address_of(Matrix matrix, integer row, integer column) {
    return matrix.data + row * matrix.stride + column * item_size(matrix);
}

/* View a bf16 matrix as one of words. A float32 matrix stays as it is. */
INLINE Matrix words_of(Matrix matrix) {
    return (Matrix){matrix.data, matrix.rows, matrix.columns >> matrix.bf16, matrix.stride, 0};
}

/* Read the next `count` numbers of a row, at most a vector. The other lanes are 0. */
INLINE vec load(Matrix matrix, integer row, integer column, integer count) {
    const char *source = address_of(matrix, row, column);
    float part[LANES];
    if (__builtin_expect(count < LANES, 0)) {
        memset(part, 0, sizeof part);
        if (count > 0) memcpy(part, source, count * item_size(matrix));
        source = (const char *)part;
    }
    if (matrix.bf16) return from_bf16(*(bf16vec *)source);
    return *(vec *)source;
}

/* Write the next `count` numbers of a row, at most a vector. */
INLINE void store(Matrix matrix, integer row, integer column, integer count, vec v) {
    float part[LANES];
    char *address = address_of(matrix, row, column);
    char *target = __builtin_expect(count < LANES, 0) ? (char *)part : address;
    if (matrix.bf16) *(bf16vec *)target = to_bf16(v);
    else *(vec *)target = v;
    if (count < LANES && count > 0) memcpy(address, part, count * item_size(matrix));
}

/* Start to fetch `count` numbers of a row into the second cache. */
INLINE void prefetch(Matrix matrix, integer row, integer column, integer count) {
    const char *start = address_of(matrix, row, column);
    for (integer byte = 0; byte < count * item_size(matrix); byte += CACHE_LINE) {
        __builtin_prefetch(start + byte, 0, 2);
    }
}
