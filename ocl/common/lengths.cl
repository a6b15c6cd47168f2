/* These macros give a kernel the length of a padded sequence; see engine/lengths.py. `counts` has each
 * sample's number of steps at the net's input, and the table `lengths` maps that to its length at this layer.
 *
 * See "Reading a kernel" in docs/devices.rst for the words and the macros.
 */
#define LENGTHS __global const dtype *restrict counts, __global const int *restrict lengths
#define LENGTH_OF(sample) lengths[(int)counts[sample]]
