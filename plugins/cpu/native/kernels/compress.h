// `Attention.compress`. A block has, for each head, its tokens' scores and then their values, each
// token's as one run of the cache's float type.
#pragma once

#include "each_row.h"
#include "encode.h"
#include "functions.h"
#include "scratch.h"
#include "sequence.h"
#include "tile.h"

namespace engine::ISA {

template <Format Kv>
struct TokenRuns {
  static constexpr int kElement = group_bytes(Kv) / (kPanel * kPanel);

  // Its values are `half_bytes` further on.
  static char* scores(const KvCache& cache, int block, int token, int head) {
    return cache.keys(block, head) + token * (cache.half_bytes() / kPanel);
  }
  INLINE static F read(const char* run, int i) {
    if constexpr (Kv == Format::float32) return load(run + kElement * i);
    if constexpr (Kv == Format::float16) return load_float16(run + kElement * i);
    return F(convert<U>(load<Vector<uint16_t>>(run + kElement * i)) << 16);
  }
  INLINE static void write(char* run, int i, F x) {
    if constexpr (Kv == Format::float32)
      store(run + kElement * i, x);
    else
      (Kv == Format::float16 ? store_float16 : store_bfloat16)(run + kElement * i, x);
  }
};

inline StagePtr store_runs(Rows scores, Rows values, Rows slots, KvCache cache) {
  return with_floats(cache.format, [&]<Format Kv>() {
    return each_part(scores, [=](int row, int head) {
      const int slot = *slots.row<int32_t>(row), size = cache.head_size;
      if (slot < 0) return;
      char* run = TokenRuns<Kv>::scores(cache, slot / kPanel, slot % kPanel, head);
      for (int i = 0; i < size; i += kLanes) {
        TokenRuns<Kv>::write(run, i, load_some(scores.row(row, head) + i, size - i));
        TokenRuns<Kv>::write(run + cache.half_bytes(), i,
                             load_some(values.row(row, head) + i, size - i));
      }
    });
  });
}

// A task is the tokens of one sequence that lie in one group.
template <Format Kv>
class Compress : public Stage {
 public:
  Compress(KvCache cache, Sequences sequences, int window, Rows out)
      : out_(out),
        cache_(cache),
        sequences_(sequences),
        window_(window),
        group_(window / cache.kv_heads) {}

  int plan(int) override {
    tasks_.clear();
    for (int index = 0; index < sequences_.lengths.count(); ++index) {
      const Sequence sequence(sequences_, index);
      for (int at = sequence.past, end = at + sequence.tokens; at < end; at = tasks_.back().stop)
        tasks_.push_back({index, at, min(end, (at / group_ + 1) * group_)});
    }
    return tasks_.size();
  }

  void run(int task) override {
    const auto [index, start, stop] = tasks_[task];
    const Sequence sequence(sequences_, index);
    const int row_of_zero = sequence.start - sequence.past, half = cache_.half_bytes();
    for (int at = start; at < stop; ++at)
      std::memset(out_.row(row_of_zero + at), 0, sizeof(float) * out_.width);
    if (stop % group_) return;

    const int first = stop - window_, count = stop - max(first, 0);
    const char** runs = scratch<Use::keys, const char*>(count);
    for (int i = 0, at = stop - count; i < count; ++i, ++at)
      runs[i] = TokenRuns<Kv>::scores(cache_, sequence.blocks[at / kPanel], at % kPanel,
                                      (at - first) / group_);
    put(out_, row_of_zero + stop - 1, 0, 0, out_.width, [&](int element) {
      F top = splat(-INFINITY), weights{}, sum{};
      for (int i = 0; i < count; ++i) top = max(top, TokenRuns<Kv>::read(runs[i], element));
      for (int i = 0; i < count; ++i) {
        const F weight = exp(TokenRuns<Kv>::read(runs[i], element) - top);
        weights += weight;
        sum = fma(weight, TokenRuns<Kv>::read(runs[i] + half, element), sum);
      }
      return sum / weights;
    });
  }

 private:
  struct Task {
    int sequence, start, stop;  // positions
  };

  const Rows out_;
  const KvCache cache_;
  const Sequences sequences_;
  const int window_, group_;
  std::vector<Task> tasks_;
};

inline StagePtr compress(KvCache cache, Sequences sequences, Scoring scoring, Rows out) {
  return with_floats(cache.format, [&]<Format Kv>() -> StagePtr {
    return std::make_unique<Compress<Kv>>(cache, sequences, scoring.window, out);
  });
}

}  // namespace engine::ISA
