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
    if (scoring.compression > 1) return {0, (own + 1) / scoring.compression};
    Range seen{scoring.window ? max(own + 1 - scoring.window, 0) : 0,
               scoring.causal ? min(own + 1 + (lookahead ? lookahead[token] : 0), length) : length};
    if (scoring.window && !scoring.causal) seen.end = own + min(length - own, scoring.window);
    if (!scoring.chunk) return seen;
    const int first = own - own % scoring.chunk;
    return {max(seen.begin, first), first + min(seen.end - first, scoring.chunk)};
  }

  // The panel of keys from `first` on, or null if another worker holds it. Where a block is not
  // one panel, those before `end` are put together in `room`.
  const char* panel(const KvCache& cache, int head, int first, int end, char* room) const {
    const int columns = cache.columns, block = blocks[first / columns];
    if (columns == kPanel) return block < 0 ? nullptr : cache.keys(block, head);
    for (int at = first; at < min(first + kPanel, end); ++at)
      cache.copy_key(blocks[at / columns], head, at % columns, room, at - first);
    return room;
  }

  const int32_t* blocks;
  int start;  // The row of its first new token.
  int tokens, past;
  const int32_t* lookahead;
};

}  // namespace engine::ISA
