/* Including this marks a file as one for CPUs only. The tests give all other files to GPU vendors'
 * compilers. */
#if GPU_PROFILE
#error "This file is for the cpu profile only."
#endif
