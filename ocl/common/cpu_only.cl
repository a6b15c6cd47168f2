/* A file includes this if the gpu profile never builds it. All others go through the GPU vendors' compilers. */
#if GPU_PROFILE
#error "This file is for the cpu profile only."
#endif
