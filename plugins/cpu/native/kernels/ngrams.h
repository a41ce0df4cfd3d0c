// Hashing each token with those just before it. A state is those tokens, oldest first.
#pragma once

#include "recurrence.h"

namespace engine::ISA {

inline StagePtr hash_ngrams(Rows ids, Rows multipliers, Rows moduli, int separator, States states,
                            Sequences sequences, Rows out) {
  const int kept = multipliers.capacity - 1;
  const auto body = [=](const Sequence& sequence, Range) {
    int32_t* earlier = scratch<Use::state, int32_t>(kept);
    std::fill_n(earlier, kept, separator);
    if (const float* before = state_before(sequence, states))
      std::memcpy(earlier, before, 4 * kept);
    for (int token = 0, row = sequence.start; token < sequence.tokens; ++token, ++row) {
      const int32_t id = *ids.row<int32_t>(row);
      uint64_t hash = id * *multipliers.row<uint64_t>(0);
      int32_t* results = out.row<int32_t>(row);
      for (int back = 1; back <= kept; ++back) {
        hash ^= earlier[kept - back] * *multipliers.row<uint64_t>(back);
        for (int head = 0; head < moduli.width; ++head) {
          const int64_t modulus = moduli.row<int32_t>(back - 1)[head];
          *results++ = (int64_t(hash) % modulus + modulus) % modulus;
        }
      }
      std::copy(earlier + 1, earlier + kept, earlier);
      std::fill(id == separator ? earlier : earlier + kept - 1, earlier + kept, id);
      if (float* after = state_after(sequence, states, token))
        std::memcpy(after, earlier, 4 * kept);
    }
  };
  return each_sequence(sequences, 1, out.width, body);
}

}  // namespace engine::ISA
