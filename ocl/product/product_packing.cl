/* The jobs of product_cpu.cl, and how a core packs their operands into the workspace.
 *
 * Layout: a tile of B is a chunk of steps by some panels. It is packed panel by panel, each as (steps, its
 * vectors). A band of A may be packed just before the tile, each block's rows as (steps, SLOT).
 * Speed: rows that lie a power of two apart, such as 1,024 floats, evict each other from the cache and span
 * many pages. Packed operands are contiguous, so they do neither.
 *
 * See "Reading a kernel" in docs/devices.rst for the words and the macros.
 */
#include "cpu_only.cl"
#include "product_job.cl"
#include "register_block.cl"
#include "square.cl"

#define STRIP 16 /* the steps of B that are copied side by side */

/* Steps that a row sums over: where they start in the table and in the tile, and their number. */
typedef struct {
    int step, line, count;
} Run;

typedef struct {
    int first_row, end_row, first_step, end_step, first_panel, end_panel, first_run, end_run;
    int a_base, b_base, c_base, bias_base;
    int starts, finishes; /* whether this is the first job, and the last, to add to its part of C */
    int tile_offset;           /* where in the workspace the tile is */
    int blocks_before, blocks; /* the register blocks of rows in the tile's earlier jobs, and in all of them */
    int next_tile;             /* how many jobs further on the core's next tile begins, or 0 */
    int strips_offset, shares_offset; /* where in `strips` the narrowed tile is; see pair_strips.cl */
} Job;

typedef struct {
    __global const operand *a, *b;
    __global const dtype *bias, *addend;
    __global dtype *c, *workspace, *strips;
    __global const int2 *rows, *steps;
    __global const Run *runs;
    __global const int *edges; /* the bounds of the panels' columns */
    int column_stride;         /* the distance of B's columns; unless it is 1, B's steps are adjacent */
    int adjacent_steps;        /* how many steps are adjacent in A, or 0 if its rows are */
    int packed_rows;           /* the number of rows of A if it is packed, else 0 */
    int packs_b;               /* false if the workspace still has all tiles from an earlier launch */
} Product;

#define JOB const Product *restrict p, __global const Job *restrict job
#define DEPTH (job->end_step - job->first_step)
#define JOB_STEPS (p->steps + job->first_step)
#define PANEL_AT(panel) \
    (p->workspace + job->tile_offset + (p->edges[panel] - p->edges[job->first_panel]) * DEPTH)
#define EACH_PANEL(panel) NO_UNROLL for (int panel = job->first_panel; panel < job->end_panel; panel++)

/* Packs the job's tile of a B whose columns are adjacent. */
APART void copy_tile(JOB) {
    __global const operand *b = p->b + job->b_base;
    __global const int2 *steps = JOB_STEPS;
    for (int strip = 0; strip < DEPTH; strip += STRIP) EACH_PANEL(panel) {
        const int first = p->edges[panel], end = p->edges[panel + 1], line = VECTORS(end - first) * WIDTH;
        __global dtype *to = PANEL_AT(panel) + strip * line;
        PLAIN_LOOP for (long k = strip, stop = MIN(strip + STRIP, DEPTH); k < stop; k++, to += line) {
            __global const operand *from = b + steps[k].y;
            vec values[COLUMNS];
            EACH_COLUMN(j) values[j] = LOAD_OPERANDS(from + COLUMN_START(j, first, end));
            EACH_COLUMN(j) if (j * WIDTH < line) STORE(to + j * WIDTH, values[j]);
        }
    }
}

/* Packs the job's tile of a B whose steps are adjacent. It transposes squares in registers, and copies
 * single values where the steps of a sum jump. */
APART void transpose_tile(JOB) {
    const long stride = p->column_stride;
    EACH_PANEL(panel) {
        const int first = p->edges[panel], end = p->edges[panel + 1], line = VECTORS(end - first) * WIDTH;
        PLAIN_LOOP for (int j = 0; j * WIDTH < line; j++) {
            __global const operand *columns = p->b + job->b_base + COLUMN_START(j, first, end) * stride;
            PLAIN_LOOP for (int k = 0; k < DEPTH;) {
                const int at = MIN(k, DEPTH - WIDTH);
                const bool is_square = at >= 0 && JOB_STEPS[at + WIDTH - 1].y - JOB_STEPS[at].y == WIDTH - 1;
                __global const operand *from = columns + JOB_STEPS[is_square ? at : k].y;
                __global dtype *to = PANEL_AT(panel) + (is_square ? at : k) * line + j * WIDTH;
                if (is_square) {
                    vec square[WIDTH];
                    EACH_LANE(i) square[i] = LOAD_OPERANDS(from), from += stride;
                    transpose_square(square);
                    EACH_LANE(i) STORE(to, square[i]), to += line;
                } else {
                    PLAIN_LOOP for (int i = 0; i < WIDTH; i++) to[i] = READ_OPERAND(from + i * stride);
                }
                k += is_square ? WIDTH : 1;
            }
        }
    }
}

INLINE void pack_tile(JOB) { p->column_stride == 1 ? copy_tile(p, job) : transpose_tile(p, job); }

/* A register block's rows are copied as one slot of 8. The last slot is moved back to end at the last row. */
#define SLOT 8
#define SLOT_START(row) MIN(row, p->packed_rows - SLOT)
#define SLOTS_APART (DEPTH * SLOT + 16)
#define BAND_AT (p->workspace + job->tile_offset - BAND / ROWS * SLOTS_APART)
#ifdef __clang__
typedef JOIN(dtype, SLOT) __attribute__((aligned(sizeof_dtype))) slot;
#else
typedef struct {
    dtype values[SLOT];
} slot;
#endif

/* Packs `count` adjacent rows of A. An A in float16 is never packed. */
APART void pack_band(JOB, const int row, const int count) {
    __global const dtype *first = (__global const dtype *)p->a + job->a_base + p->rows[0].x;
    __global const int2 *step = JOB_STEPS, *const end = step + DEPTH;
    const long apart = SLOTS_APART;
    long starts[BAND / ROWS];
    UNROLL for (int i = 0; i < BAND / ROWS; i++) starts[i] = SLOT_START(row + i * ROWS);
    __global dtype *to = BAND_AT;
    PLAIN_LOOP for (; step < end; step++, to += SLOT) {
        __global const dtype *from = first + step->x;
        UNROLL for (int i = 0; i < BAND / ROWS; i++) if (i * ROWS < count)
            *(__global slot *)(to + i * apart) = *(__global const slot *)(from + starts[i]);
    }
}
