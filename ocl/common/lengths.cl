/* How a kernel learns the length of a padded sequence; see _engine/lengths.py. */
#define LENGTHS __global const dtype *restrict counts, __global const int *restrict lengths
#define LENGTH_OF(sample) lengths[(int)counts[sample]]
