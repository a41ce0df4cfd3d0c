// Working memory of a thread's own, for what is too large for its stack.
#pragma once

#include <vector>

#include "vec.h"

namespace engine::ISA {

enum class Use { widened, sums, picked, queries, totals, keys, values, ranks, state };

struct alignas(64) Line {
  char bytes[64];
};

// Aligned to a cache line. It keeps its contents until the same use asks for more.
template <Use, class T = char>
T* scratch(size_t count) {
  thread_local std::vector<Line> lines;
  const size_t needed = count * sizeof(T) / sizeof(Line) + 1;
  if (lines.size() < needed) lines.resize(needed);
  return reinterpret_cast<T*>(lines.data());
}

}  // namespace engine::ISA
