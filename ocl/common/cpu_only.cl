/* A file includes this one to mark itself as only for CPUs. The tests give all other files to GPU vendors'
 * compilers.
 *
 * See "Reading a kernel" in docs/devices.rst for the words and the macros.
 */
#if GPU_PROFILE
#error "This file is for the cpu profile only."
#endif
