// Choosing the positions that sparse attention sees. A task is one token.
#pragma once

#include "rowwise.h"
#include "sequence.h"
#include "tile.h"

namespace engine::ISA {

class SelectKeys : public Stage {
 public:
  SelectKeys(Rows queries, Rows weights, KvCache cache, Sequences sequences, Scoring scoring,
             Rows out)
      : queries_(queries),
        weights_(weights),
        out_(out),
        cache_(cache),
        sequences_(sequences),
        scoring_(scoring) {}

  int plan(int) override {
    owners_.clear();
    for (int index = 0; index < sequences_.lengths.count(); ++index)
      owners_.insert(owners_.end(), Sequence(sequences_, index).tokens, index);
    return owners_.size();
  }

  void run(int row) override {
    const Sequence sequence(sequences_, owners_[row]);
    const Range sight = sequence.sight(scoring_, row - sequence.start);
    const int heads = queries_.parts;
    const Encoding operand = operand_for(cache_.format);
    const int stride = ceil_div(cache_.head_size, kPanel) * group_bytes(operand);
    const Rows queries{scratch<Use::queries>(heads * stride), stride, heads, cache_.head_size,
                       operand};
    for (int head = 0; head < heads; ++head) put_floats(queries, head, 0, queries_.row(row, head));

    const bool all_fit = sight.end - sight.begin <= out_.width;
    uint64_t* ranks = scratch<Use::ranks, uint64_t>(sight.end - sight.begin);
    char* room = scratch<Use::keys>(cache_.half_bytes());
    int count = 0;
    for (int start = sight.begin / kPanel * kPanel; start < sight.end; start += kPanel) {
      const char* keys = sequence.panel(cache_, 0, start, all_fit ? start : sight.end, room);
      if (!keys) continue;
      alignas(64) float scores[kPanel] = {};
      if (!all_fit) score(queries, weights_.row(row), keys, scores);
      for (int at = max(start, sight.begin); at < min(start + kPanel, sight.end); ++at)
        ranks[count++] = rank_of(scores[at - start], at);
    }
    const int kept = min(count, out_.width);
    std::nth_element(ranks, ranks + kept, ranks + count);
    int32_t* chosen = out_.row<int32_t>(row);
    for (int i = 0; i < out_.width; ++i) chosen[i] = i < kept ? int32_t(ranks[i]) : -1;
    std::sort(chosen, chosen + kept);
  }

 private:
  void score(const Rows& queries, const float* weights, const char* keys, float* scores) const {
    const auto product = with_floats(cache_.format, []<Format Kv>() { return &multiply<Kv>; });
    for (int first = 0; first < queries.capacity; first += kFloatRows) {
      const int count = min(kFloatRows, queries.capacity - first);
      alignas(64) float dots[kFloatRows][kPanel];
      product(count, queries.row<char>(first), queries.stride, keys, cache_.head_size, dots[0],
              kPanel, {keys, 64});
      for (int head = 0; head < count; ++head)
        for (int i = 0; i < kPanel; i += kLanes) {
          const F active = max(F{}, load(dots[head] + i) * scoring_.scale);
          store(scores + i, fma(active, splat(weights[first + head]), load(scores + i)));
        }
    }
  }

  const Rows queries_, weights_, out_;
  const KvCache cache_;
  const Sequences sequences_;
  const Scoring scoring_;
  std::vector<int> owners_;  // Each token's sequence.
};

}  // namespace engine::ISA
