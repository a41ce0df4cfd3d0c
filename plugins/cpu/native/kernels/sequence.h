// One sequence of a step, and which positions each of its new tokens sees.
#pragma once

#include "../kernel_set.h"
#include "vec.h"

namespace engine::ISA {

struct Range {
  int begin, end;

  void cover(Range other) { *this = {min(begin, other.begin), max(end, other.end)}; }
};

struct Sequence {
  Sequence(const Sequences& all, int index)
      : blocks(all.block_tables.row<int32_t>(index)),
        start(*all.query_starts.row<int32_t>(index)),
        tokens(*all.query_starts.row<int32_t>(index + 1) - start),
        past(*all.lengths.row<int32_t>(index) - tokens),
        lookahead(all.lookahead.row<int32_t>(start)) {}

  Range sight(const Scoring& scoring, int token) const {
    const int own = past + token, length = past + tokens;
    Range seen{scoring.window ? max(own + 1 - scoring.window, 0) : 0,
               scoring.causal ? min(own + 1 + (lookahead ? lookahead[token] : 0), length) : length};
    if (scoring.window && !scoring.causal) seen.end = own + min(length - own, scoring.window);
    if (!scoring.chunk) return seen;
    const int first = own - own % scoring.chunk;
    return {max(seen.begin, first), first + min(seen.end - first, scoring.chunk)};
  }

  const int32_t* blocks;
  int start;  // The row of its first new token.
  int tokens, past;
  const int32_t* lookahead;
};

}  // namespace engine::ISA
