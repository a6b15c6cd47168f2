/* One step of an LSTM (GATES is 4) or a GRU (3), for a vector of units. znicz/compute/recurrence.py has the
 * same cells in NumPy.
 *
 * See "Reading a kernel" in docs/devices.rst for the words and the macros.
 */
#include "vector_math.cl"

#define EACH_GATE(g) UNROLL for (int g = 0; g < GATES; g++)

typedef struct {
    vec of[GATES];
} Gates;

/* This is the state that goes from step to step, or its gradient. A GRU has no `cell`. */
typedef struct {
    vec hidden, cell;
} State;

INLINE vec sigmoid(const vec x) { return 1 / (1 + vec_exp(-x)); }

/* cell_forward turns `gates` from the input's part of the pre-activations into the activated gates, and
 * updates `state`. It returns the one further value that the backward step needs.
 * cell_backward turns `gates` into the gradients of the input's part, and writes those of the state's part to
 * `recurrent`. It leaves in `errors` what reaches the previous state without passing the recurrent
 * weights. */
#if GATES == 4
enum { INPUT, FORGET, CANDIDATE, OUTPUT };

INLINE vec cell_forward(Gates *gates, const Gates *recurrent, State *state) {
    vec *gate = gates->of;
    EACH_GATE(g) gate[g] += recurrent->of[g];
    EACH_GATE(g) gate[g] = g == CANDIDATE ? vec_tanh(gate[g]) : sigmoid(gate[g]);
    const vec previous_cell = state->cell;
    state->cell = gate[FORGET] * previous_cell + gate[INPUT] * gate[CANDIDATE];
    state->hidden = gate[OUTPUT] * vec_tanh(state->cell);
    return previous_cell;
}

INLINE void cell_backward(Gates *gates, Gates *recurrent, State *errors, const vec previous_cell,
                          const vec earlier) {
    const vec i = gates->of[INPUT], f = gates->of[FORGET], g = gates->of[CANDIDATE], o = gates->of[OUTPUT];
    const vec tanh_cell = vec_tanh(f * previous_cell + i * g);
    const vec err_cell = errors->cell + errors->hidden * o * (1 - tanh_cell * tanh_cell);
    gates->of[INPUT] = err_cell * g * i * (1 - i);
    gates->of[FORGET] = err_cell * previous_cell * f * (1 - f);
    gates->of[CANDIDATE] = err_cell * i * (1 - g * g);
    gates->of[OUTPUT] = errors->hidden * tanh_cell * o * (1 - o);
    EACH_GATE(each) recurrent->of[each] = gates->of[each];
    errors->hidden = 0, errors->cell = err_cell * f;
}
#else
enum { RESET, UPDATE, CANDIDATE };

INLINE vec cell_forward(Gates *gates, const Gates *recurrent, State *state) {
    vec *gate = gates->of;
    gate[RESET] = sigmoid(gate[RESET] + recurrent->of[RESET]);
    gate[UPDATE] = sigmoid(gate[UPDATE] + recurrent->of[UPDATE]);
    gate[CANDIDATE] = vec_tanh(gate[CANDIDATE] + gate[RESET] * recurrent->of[CANDIDATE]);
    state->hidden = gate[CANDIDATE] + gate[UPDATE] * (state->hidden - gate[CANDIDATE]);
    return recurrent->of[CANDIDATE];
}

INLINE void cell_backward(Gates *gates, Gates *recurrent, State *errors, const vec before_reset,
                          const vec earlier) {
    const vec r = gates->of[RESET], z = gates->of[UPDATE], n = gates->of[CANDIDATE];
    const vec delta_candidate = errors->hidden * (1 - z) * (1 - n * n);
    recurrent->of[RESET] = gates->of[RESET] = delta_candidate * before_reset * r * (1 - r);
    recurrent->of[UPDATE] = gates->of[UPDATE] = errors->hidden * (earlier - n) * z * (1 - z);
    gates->of[CANDIDATE] = delta_candidate, recurrent->of[CANDIDATE] = delta_candidate * r;
    errors->hidden *= z;
}
#endif
