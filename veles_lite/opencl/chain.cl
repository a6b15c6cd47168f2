/* Runs a chain of launches within one launch, by calling their machine code; see chains.py.
 *
 * Layout: each launch is a record in `block`. It has a Launch, the offset of each argument's value from the
 * record's start, and the values. The offset -1 stands for the worker's local memory. Its counters have a
 * cache line each: how many of its work-groups are done, and then how many have been claimed from each
 * worker's share.
 * Split: each core has one work-item, a worker. It takes the groups of its own share, so that it tends to
 * read what it wrote in the launch before, and then helps with the other shares. It waits only for groups
 * that are already running, so the chain also ends if the workers run one after another.
 * Speed: a worker spins between launches, whereas PoCL's threads sleep and have to be woken.
 */
#define COUNTER(index) ((__global int *)(record + launch->counters + (index) * LINE_BYTES))
#define READ(counter) __atomic_load_n(counter, __ATOMIC_ACQUIRE)
#define ADD(counter, amount) __atomic_fetch_add(counter, amount, __ATOMIC_ACQ_REL)
/* A waiting worker spins, then offers its core to other threads, and then naps, to spare a quota of time. */
#define SPINS 1000
#define YIELDS 1000
#define NAP_MICROSECONDS 20
#define CLOSED -1

/* The `gate` after the last record is OPEN. Either the host takes it and so adds the record behind it, or a
 * worker closes it and so ends the chain. */
typedef struct {
    int gate, size, groups, argument_count, counters, context;
    ulong function;
} Launch;

/* Calls `function` with the five arguments before it, since OpenCL C has no pointers to functions. */
__attribute__((naked, noinline)) void call(ulong a, ulong b, ulong c, ulong d, ulong e, ulong function) {
    __asm__ volatile("jmp *%r9");
}

__kernel void run_chain(__global char *block, const int start, __local char *local_memory,
                        const ulong sched_yield, const ulong usleep) {
    const int worker = get_global_id(0), workers = get_global_size(0);
    const ulong local_address = (ulong)local_memory;
    ulong arguments[MAX_ARGUMENTS];
    __global char *record = block + start;
    do {
        __global const Launch *launch = (__global const Launch *)record;
        __global const int *offsets = (__global const int *)(launch + 1);
        const int groups = launch->groups;
        const ulong context = (ulong)(record + launch->context);
        for (int i = 0; i < launch->argument_count; i++)
            arguments[i] = offsets[i] < 0 ? (ulong)&local_address : (ulong)(record + offsets[i]);
        for (int turn = 0; turn < workers && READ(COUNTER(0)) < groups; turn++) {
            const int share = (worker + turn) % workers;
            const int first = groups * share / workers, size = groups * (share + 1) / workers - first;
            __global int *claimed = COUNTER(1 + share);
            int finished = 0;
            for (int next; READ(claimed) < size && (next = ADD(claimed, 1)) < size; finished++)
                call((ulong)arguments, context, first + next, 0, 0, launch->function);
            if (finished) ADD(COUNTER(0), finished);
        }
        for (long turn = 0; READ(COUNTER(0)) < groups; turn++) {
            if (turn < SPINS) __builtin_ia32_pause();
            else call(NAP_MICROSECONDS, 0, 0, 0, 0, turn < SPINS + YIELDS ? sched_yield : usleep);
        }
        record += launch->size;
    } while (__sync_val_compare_and_swap((__global int *)record, OPEN, CLOSED) == TAKEN);
}
