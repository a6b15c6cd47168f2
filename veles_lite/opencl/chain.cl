/* Runs a chain of recorded launches within one launch, by calling their machine code; see chains.py.
 *
 * Layout: `values` has each launch's context and arguments, and `offsets` says where in it each argument lies.
 * The offset -1 stands for the worker's local memory. Each launch has a row of counters, in cache lines of
 * their own: how many of its work-groups are done, and then how many have been claimed from each worker's
 * share. A last counter has the workers that have left. All are zero before and after a run.
 * Split: each core has one work-item, a worker. It takes the groups of its own share, so that it tends to read
 * what it wrote in the launch before, and then helps with the other shares. It waits only for groups that are
 * already running, so the chain also ends if the workers run one after another.
 * Speed: a worker spins between launches, whereas PoCL's threads sleep and have to be woken.
 */
#define COUNTER(launch, column) (counters + ((launch) * (workers + 1) + (column)) * COUNTER_STRIDE)
#define READ(counter) __atomic_load_n(counter, __ATOMIC_ACQUIRE)
#define ADD(counter, amount) __atomic_fetch_add(counter, amount, __ATOMIC_ACQ_REL)
#define SPINS 1000 /* the turns after which a waiting worker offers its core to other threads */

typedef struct { ulong function, context, groups, first_argument, argument_count; } Launch;

/* Calls `function` with the five arguments before it, since OpenCL C has no pointers to functions. */
__attribute__((naked, noinline)) void call(const ulong *arguments, ulong context, ulong x, ulong y, ulong z,
                                           ulong function) {
    __asm__ volatile("jmp *%r9");
}

__kernel void run_chain(__global const Launch *launches, __global const int *offsets,
                        __global const char *values, __global int *counters, const int count,
                        __local char *local_memory, const ulong sched_yield) {
    const int worker = get_global_id(0), workers = get_global_size(0);
    const ulong local_address = (ulong)local_memory;
    ulong arguments[MAX_ARGUMENTS];
    for (int index = 0; index < count; index++) {
        const Launch launch = launches[index];
        const int groups = launch.groups;
        __global int *done = COUNTER(index, 0);
        const ulong context = (ulong)(values + launch.context);
        for (int i = 0; i < launch.argument_count; i++) {
            const int offset = offsets[launch.first_argument + i];
            arguments[i] = offset < 0 ? (ulong)&local_address : (ulong)(values + offset);
        }
        for (int turn = 0; turn < workers && READ(done) < groups; turn++) {
            const int share = (worker + turn) % workers;
            const int first = groups * share / workers, size = groups * (share + 1) / workers - first;
            __global int *claimed = COUNTER(index, 1 + share);
            int finished = 0;
            for (int next; READ(claimed) < size && (next = ADD(claimed, 1)) < size; finished++)
                call(arguments, context, first + next, 0, 0, launch.function);
            if (finished) ADD(done, finished);
        }
        for (int spins = 0; READ(done) < groups; spins += spins < SPINS) {
            if (spins < SPINS) __builtin_ia32_pause();
            else call(0, 0, 0, 0, 0, sched_yield);
        }
    }
    if (ADD(COUNTER(count, 0), 1) == workers - 1)
        for (int i = 0; i <= count * (workers + 1); i++) counters[i * COUNTER_STRIDE] = 0;
}
