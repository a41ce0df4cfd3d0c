// The gated delta rule. A head's state is cut into panels of 32 of its elements, [depth, 32] each,
// which never meet. A panel stays in the first-level cache through a chunk of tokens, and one pass
// over it ends a token and begins the next. An element sees the same arithmetic in any chunk, so a
// decode, which is a chunk of one, gives the same bits.
#pragma once

#include "functions.h"
#include "recurrence.h"

namespace engine::ISA {

// Some tokens of one head, ready for all of its panels.
struct DeltaChunk {
  static constexpr int kMostTokens = 16;

  int tokens, depth;
  int decays;                     // For each token: 1, or `depth`.
  float *queries, *keys, *decay;  // [tokens, depth], the same, and [tokens, decays]
  const float* values[kMostTokens];
  float* results[kMostTokens];
  float strengths[kMostTokens];
};

// Two vectors of each of a panel's rows. `Whole`: none of their lanes is past the head's end.
template <bool Whole>
class DeltaStrip {
 public:
  // `first` is its place in the head, `count` its width, and `stride` the panel's.
  DeltaStrip(const DeltaChunk& chunk, int first, int count, int stride)
      : chunk_(chunk), first_(first), count_(count), stride_(stride) {}

  // `between` holds the state from one token to the next. Any of the three may be the same.
  void run(const float* from, float* between, float* to, const float* upcoming) {
    pass<false, true>(-1, from, between);
    for (int token = 0; token + 1 < chunk_.tokens; ++token)
      pass<true, true>(token, between, between);
    pass<true, false>(chunk_.tokens - 1, between, to, upcoming);
  }

 private:
  static constexpr int kChains = 2;  // Sums in flight.

  INLINE F get(const float* row, int v) const {
    if constexpr (Whole) return load(row + v * kLanes);
    return v * kLanes < count_ ? load_some(row + v * kLanes, count_ - v * kLanes) : F{};
  }
  INLINE void put(float* row, int v, F value) const {
    if constexpr (Whole) return store(row + v * kLanes, value);
    if (v * kLanes < count_) store_some(row + v * kLanes, value, count_ - v * kLanes);
  }

  // Ending `token` adds its change, and reads by its query. Beginning the next one decays the
  // state, and reads by its key.
  template <bool Ends, bool Begins>
  INLINE void pass(int token, const float* from, float* to, const float* upcoming = nullptr) {
    const int depth = chunk_.depth, next = token + 1, stride = Whole ? kPanel : stride_;
    const int decay_step = chunk_.decays > 1, own = max(token, 0) * depth;
    const float *query = chunk_.queries + own, *key = chunk_.keys + own;
    const float* next_key = chunk_.keys + next * depth;
    const float* decay = chunk_.decay + next * chunk_.decays;
    const F change[2] = {change_[0], change_[1]};
    F results[kChains][2] = {}, recalled[kChains][2] = {};
    const auto row = [&](int n, int chain) __attribute__((always_inline)) {
      UNROLL for (int v = 0; v < 2; ++v) {
        F state = get(from + n * stride, v);
        if constexpr (Ends) {
          state = fma(splat(key[n]), change[v], state);
          results[chain][v] = fma(state, splat(query[n]), results[chain][v]);
        }
        if constexpr (Begins) {
          state *= decay[n * decay_step];
          recalled[chain][v] = fma(state, splat(next_key[n]), recalled[chain][v]);
        } else {
          __builtin_prefetch(upcoming + n * stride + v * kLanes, 0, 2);
        }
        put(to + n * stride, v, state);
      }
    };
    for (int n = 0; n + 1 < depth; n += kChains) row(n, 0), row(n + 1, 1);
    if (depth % kChains) row(depth - 1, 0);
    UNROLL for (int v = 0; v < 2; ++v) {
      if constexpr (Ends) put(chunk_.results[token] + first_, v, results[0][v] + results[1][v]);
      if constexpr (Begins) {
        const F missing = get(chunk_.values[next] + first_, v) - (recalled[0][v] + recalled[1][v]);
        change_[v] = missing * chunk_.strengths[next];
      }
    }
  }

  const DeltaChunk& chunk_;
  const int first_, count_, stride_;
  F change_[2] = {};  // What the token that has begun adds to the state, times its key.
};

// A head's state through a chunk. `passing` is room for one, and may be `from` or `to`.
inline void advance(const DeltaChunk& chunk, int size, const float* from, float* passing,
                    float* to) {
  for (int first = 0; first < size; first += 2 * kLanes) {
    const int panel = first - first % kPanel, stride = min(kPanel, size - panel);
    const int at = panel * chunk.depth + first - panel, count = min(2 * kLanes, size - first);
    // A decode waits for memory, so it has one panel's room for all, and fetches the next early.
    float* between = from == passing || to == passing ? passing + at : passing;
    const float* upcoming = from + at + kPanel * chunk.depth;
    if (stride == kPanel)
      DeltaStrip<true>(chunk, first, count, stride).run(from + at, between, to + at, upcoming);
    else
      DeltaStrip<false>(chunk, first, count, stride).run(from + at, between, to + at, upcoming);
  }
}

inline void scale_to_length(const float* x, int size, float length, float* out) {
  F squares{};
  for (int i = 0; i < size; i += kLanes) {
    const F some = load_some(x + i, size - i);
    squares = fma(some, some, squares);
  }
  const float gain = length / __builtin_sqrtf(sum_of(squares) + 1e-6f);
  for (int i = 0; i < size; i += kLanes)
    store_some(out + i, load_some(x + i, size - i) * gain, size - i);
}

inline StagePtr delta_rule(Rows queries, Rows keys, Rows values, Rows log_decay, Rows strengths,
                           States states, Sequences sequences, Rows out) {
  const int size = values.width, depth = keys.width, area = size * depth;
  const int group = values.parts / keys.parts, decays = log_decay.width;

  const auto append = [=](DeltaChunk& chunk, int row, int head) {
    const int token = chunk.tokens++;
    scale_to_length(queries.row(row, head / group), depth, 1 / __builtin_sqrtf(depth),
                    chunk.queries + token * depth);
    scale_to_length(keys.row(row, head / group), depth, 1, chunk.keys + token * depth);
    for (int i = 0; i < decays; i += kLanes) {
      const F logs = load_some(log_decay.row(row, head) + i, decays - i);
      // Next to nothing is nothing: it would make slow subnormal numbers of the state.
      store_some(chunk.decay + token * decays + i, logs < -50 ? F{} : exp(logs), decays - i);
    }
    chunk.values[token] = values.row(row, head);
    chunk.results[token] = out.row(row, head);
    chunk.strengths[token] = strengths.row(row)[head];
  };

  const auto body = [=](const Sequence& sequence, Range heads) {
    const int room = DeltaChunk::kMostTokens * depth;
    float *passing = scratch<Use::state, float>(area), *ready = scratch<Use::keys, float>(3 * room);
    DeltaChunk chunk{0, depth, decays, ready, ready + room, ready + 2 * room};
    const float* before = state_before(sequence, states);
    for (int head = heads.begin; head < heads.end; ++head) {
      if (!before) std::memset(passing, 0, 4 * area);
      const float* from = before ? before + head * area : passing;
      for (int token = 0; token < sequence.tokens; ++token) {
        append(chunk, sequence.start + token, head);
        float* after = state_after(sequence, states, token);
        if (!after && chunk.tokens < chunk.kMostTokens && token + 1 < sequence.tokens) continue;
        float* to = after ? after + head * area : passing;
        advance(chunk, size, from, passing, to);
        from = to, chunk.tokens = 0;
      }
    }
  };
  return each_sequence(sequences, values.parts, int64_t(4) * values.parts * area, body);
}

}  // namespace engine::ISA
