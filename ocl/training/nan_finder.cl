/* Notes which arrays hold NaN or infinity in the first step whose loss does.
 *
 * Layout: `records` is an evaluator's (steps, record_count). `extents` has a pair for each of the WATCHED
 * arrays: (row length, 1) if it has a row for each sample, and otherwise (size, 0). `findings` has a row for
 * each work-item: the first bad step, or 0, and then a flag for each array. MEMBERS, ARRAYS and CHOICES are
 * placeholders for the list of arrays, as in bundles.cl.
 * Split: every work-item reads the step's few records. Only if one of those is bad do the work-items divide
 * the arrays' values among them.
 * Speed: a healthy step reads no array, and the host learns of a bad one when it next fetches the records,
 * without waiting for it.
 *
 * See "Reading a kernel" in docs/devices.rst for the words and the macros.
 */
int holds_bad_value(__global const dtype *values, const int first, const int count, const int stride) {
    if (values)
        for (long i = first; i < count; i += stride)
            if (values[i] - values[i] != 0) return 1; /* This holds only for NaN and infinity. */
    return 0;
}

__kernel void find_nan(const int step, const int slot, const int batch_size, const int record_count,
                       __global const dtype *records, __global const int *extents,
                       __global int *findings, MEMBERS) {
    const int item = get_global_id(0), items = get_global_size(0);
    __global int *own = findings + item * (1 + WATCHED);
    if (own[0] || !holds_bad_value(records + slot * record_count, 0, record_count, 1)) return;
    own[0] = step;
    for (int n = 0; n < WATCHED; n++) {
        ARRAYS
        switch (n) { CHOICES }
        own[1 + n] = holds_bad_value(values, item, extents[2 * n] * (extents[2 * n + 1] ? batch_size : 1), items);
    }
}
