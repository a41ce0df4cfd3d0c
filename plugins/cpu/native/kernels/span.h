// A few queries' softmax over one span of the context, and the merging of such partials.
#pragma once

#include <cmath>

#include "functions.h"
#include "sequence.h"
#include "tile.h"

namespace engine::ISA {

constexpr int kSpanPages = 8, kSpan = kSpanPages * kPanel;

// The blocks of a span that are worth reading, in order. One that a query does not see would add
// exact zeros to its sums, so leaving it out changes no bit.
struct Pages {
  int count = 0;
  int starts[kSpanPages];  // positions
  const char *keys[kSpanPages], *values[kSpanPages];
  const char* next;  // What will be read after them.
};

// What is added to one query's scaled scores, by how far each key is after it.
struct Bias {
  const float* middle;
  int reach, own;

  // `scores` are those of a page's keys, from the position `start` on.
  INLINE void add(float* scores, int start, float factor) const {
    const int first = start - own;
    alignas(64) float clamped[kPanel];
    const bool within = first >= -reach && first + kPanel - 1 <= reach;
    if (!within)
      for (int i = 0; i < kPanel; ++i) clamped[i] = middle[max(min(first + i, reach), -reach)];
    const float* added = within ? middle + first : clamped;
    UNROLL for (int i = 0; i < kPanel; i += kLanes)
        store(scores + i, load(scores + i) + load(added + i) * factor);
  }
};

// A partial is `padded` weighted sums of values, then these, in `size` floats.
enum Statistic { kTop, kWeight, kSeesAny };

template <Format Kv>
class Partials {
 public:
  static constexpr Encoding kOperand = operand_for(Kv);

  Partials(const Scoring& scoring, int head_size, int value_size)
      : padded(ceil_div(value_size, kPanel) * kPanel),
        size(padded + kLanes),
        head_size_(head_size),
        scale_(scoring.soft_cap ? scoring.soft_cap : scoring.scale),
        squash_(scoring.soft_cap ? scoring.scale / scoring.soft_cap : 0) {}

  // Up to kFloatRows queries, each with the positions that it sees.
  void compute(int rows, const char* queries, ptrdiff_t query_stride, const Range* sights,
               const Bias* biases, const Pages& pages, float* partials) const {
    Range all = sights[0];
    for (int row = 1; row < rows; ++row) all.cover(sights[row]);
    int from = 0, to = pages.count;
    while (from < to && pages.starts[from] + kPanel <= all.begin) ++from;
    while (from < to && pages.starts[to - 1] >= all.end) --to;
    const int used = to - from, *starts = pages.starts + from;
    const char *const *keys = pages.keys + from, *const *values = pages.values + from;
    if (!used) {
      for (int row = 0; row < rows; ++row) clear(partials + row * size);
      return;
    }

    // The keys are read, then the values, then the next span's keys. Each fetches the next.
    const auto ahead_of = [&](int index) -> Prefetch {
      const int page = index + 1;
      return {page < used ? keys[page] : page < 2 * used ? values[page - used] : pages.next, 64};
    };

    alignas(64) float scores[kFloatRows][kSpan];
    for (int page = 0; page < used; ++page)
      multiply<Kv>(rows, queries, query_stride, keys[page], head_size_, scores[0] + page * kPanel,
                   kSpan, ahead_of(page));
    for (int row = 0; biases && row < rows; ++row)
      for (int page = 0; page < used; ++page)
        biases[row].add(scores[row] + page * kPanel, starts[page], 1 / scale_);

    constexpr int group = group_bytes(kOperand), stride = kSpanPages * group;
    alignas(64) char weights[kFloatRows * stride];
    for (int row = 0; row < rows; ++row)
      softmax(scores[row], sights[row], starts, used, weights + row * stride,
              partials + row * size + padded);

    with_rows<kFloatRows>(rows, [&]<int M>() {
      const int columns = padded, partial_size = size;
      for (int page = 0; page < used; ++page) {
        const char *x = weights + page * group, *panel = values[page];
        const int count = min(kPanel, all.end - starts[page]);
        const int paired = Kv == Format::bfloat16 ? count & ~1 : count;
        Prefetch prefetch = ahead_of(used + page);
        prefetch.step /= kVectors / Tile<Kv, M>::kWidth;
        for (int column = 0; column < columns; column += kPanel, panel += group_bytes(Kv)) {
          for (int vector = 0; vector < kVectors; vector += Tile<Kv, M>::kWidth) {
            Tile<Kv, M> tile;
            if (page > 0) tile.resume(partials + column, partial_size, vector);
            tile.add(x, stride, panel, vector, paired, prefetch);
            if (paired < count) {
              // The last token's partner is unwritten, and even a weight of zero keeps a NaN.
              alignas(64) char line[kLine];
              for (int i = 0; i < kLine; i += sizeof(U))
                store(line + i, load<U>(panel + paired / 2 * kLine + i) & 0xffff);
              tile.add(x + paired * (group / kPanel), stride, line, vector, 2, prefetch);
            }
            tile.save(partials + column, partial_size, vector);
          }
        }
      }
    });
  }

  void clear(float* partial) const { partial[padded + kSeesAny] = false; }

  INLINE void merge(float* total, const float* partial) const {
    float* stats = total + padded;
    if (!partial[padded + kSeesAny]) return;
    if (!stats[kSeesAny]) {
      for (int i = 0; i < size; i += kLanes) store(total + i, load(partial + i));
      return;
    }
    const float old_top = stats[kTop], new_top = partial[padded + kTop];
    const F lower = exp(splat(-std::fabs(old_top - new_top) * scale_)), one = splat(1.f);
    const F keep = old_top < new_top ? lower : one, take = old_top < new_top ? one : lower;
    for (int i = 0; i < padded; i += kLanes)
      store(total + i, fma(load(total + i), keep, load(partial + i) * take));
    stats[kTop] = max(old_top, new_top);
    stats[kWeight] = stats[kWeight] * keep[0] + partial[padded + kWeight] * take[0];
  }

  // What to multiply the merged sums by. The log of the softmax's denominator is given if asked
  // for.
  INLINE float normalise(float* total, const float* sink, float* log_sum) const {
    const float* stats = total + padded;
    if (!stats[kSeesAny]) {
      std::memset(total, 0, sizeof(float) * padded);
      if (log_sum) *log_sum = sink ? *sink : -INFINITY;
      return 0;
    }
    float top = stats[kTop] * scale_, weight = stats[kWeight], keep = 1;
    if (sink) {
      const float higher = max(*sink, top);
      keep = exp(splat(top - higher))[0];
      weight = weight * keep + exp(splat(*sink - higher))[0];
      top = higher;
    }
    if (log_sum) *log_sum = top + std::log(weight);
    return keep / weight;
  }

  const int padded, size;

 private:
  // Encodes the weights of the scores in sight, and zeros for the others.
  INLINE void softmax(float* scores, Range sight, const int* starts, int pages, char* weights,
                      float* stats) const {
    if (squash_)
      for (int i = 0; i < pages * kPanel; i += kLanes)
        store(scores + i, tanh(load(scores + i) * squash_));
    F largest = splat(-INFINITY), sum{};
    bool sees_any = false;
    for (int page = 0; page < pages; ++page) {
      const int begin = sight.begin - starts[page], end = sight.end - starts[page];
      float* own = scores + page * kPanel;
      sees_any |= begin < kPanel && end > 0;
      if (begin > 0 || end < kPanel) {
        UNROLL for (int i = 0; i < kPanel; i += kLanes) {
          const I seen = (lane_numbers() >= begin - i) & (lane_numbers() < end - i);
          store(own + i, seen ? load(own + i) : splat(-INFINITY));
        }
      }
      UNROLL for (int i = 0; i < kPanel; i += 2 * kLanes) largest =
          max(largest, max(load(own + i), load(own + i + kLanes)));
    }
    const float top = max_of(largest), scale = scale_;
    for (int page = 0; page < pages; ++page) {
      F x[kVectors];
      UNROLL for (int v = 0; v < kVectors; ++v) {
        const F below = load(scores + page * kPanel + v * kLanes) - top;
        x[v] =
            Kv == Format::bfloat16 ? rough_exp2(below * (scale * 1.44269504f)) : exp(below * scale);
        sum += x[v];
      }
      encode(kOperand, x, weights + page * group_bytes(kOperand));
    }
    stats[kTop] = top;
    stats[kWeight] = sum_of(sum);
    stats[kSeesAny] = sees_any;
  }

  const int head_size_;
  const float scale_;   // Of what is kept as a score: the dot product, or under a cap its tanh.
  const float squash_;  // What the tanh's argument is scaled by. 0: there is no cap.
};

}  // namespace engine::ISA
