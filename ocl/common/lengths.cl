/* These macros give a kernel the length of a padded sequence. See engine/lengths.py. */
#define LENGTHS __global const dtype *restrict counts, __global const int *restrict lengths
#define LENGTH_OF(sample) lengths[(int)counts[sample]]
