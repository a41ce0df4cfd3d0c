// Attention over the paged cache: one kernel for prefill and decode, and for every mask.
//
// The context is cut into spans at fixed absolute positions. A query gets a partial softmax from
// each span, and the partials are merged in order. Neither depends on how the work is shared out,
// so the bits are the same in any batch, with any prefill chunks and on any number of threads.
// Where a query has a list of selected positions, it is that list which is cut.
#pragma once

#include <vector>

#include "fp8.h"
#include "latent.h"
#include "scratch.h"
#include "span.h"

namespace engine::ISA {

template <Format Kv>
class Attend : public Stage {
 public:
  Attend(Rows queries, KvCache cache, Sequences sequences, Scoring scoring, Rows sinks,
         Rows selected, Rows bias, Rows out)
      : queries_(queries),
        sinks_(sinks),
        selected_(selected),
        bias_(bias),
        out_(out),
        cache_(cache),
        sequences_(sequences),
        scoring_(scoring),
        group_(queries.parts / cache.kv_heads),
        value_size_(out.width - scoring.partial),
        partials_(scoring, cache.head_size, value_size_) {}

  int plan(int threads) override {
    jobs_.clear();
    tasks_.clear();
    for (int index = 0; index < sequences_.lengths.count(); ++index) {
      const Sequence sequence(sequences_, index);
      const int dense = dense_tokens(sequence) * group_;
      for (int head = 0; head < cache_.kv_heads; ++head)
        for (int first = 0, all = sequence.tokens * group_; first < all; first += jobs_.back().rows)
          jobs_.push_back(job_from(sequence, head, first,
                                   first < dense ? dense - first : group_ - first % group_));
    }
    // Too few jobs to keep the threads busy are split by span.
    const bool split = threads > 1 && int(jobs_.size()) < 4 * threads;
    size_t saved = 0;
    for (int index = 0; index < int(jobs_.size()); ++index) {
      Job& job = jobs_[index];
      const int spans = job.unfinished = job.spans.end - job.spans.begin;
      const size_t needed = size_t(spans) * job.rows * partials_.size;
      if (!split || spans <= 1 || saved + needed > kMostSaved) {
        tasks_.push_back({index, job.spans});
        continue;
      }
      job.saved = saved;
      saved += needed;
      for (int span = job.spans.begin; span < job.spans.end; ++span)
        tasks_.push_back({index, {span, span + 1}});
    }
    if (saved > workspace->size()) workspace->resize(saved);
    return tasks_.size();
  }

  void run(int index) override {
    const Range spans = tasks_[index].spans;
    Job& job = jobs_[tasks_[index].job];
    const bool whole = spans.begin == job.spans.begin && spans.end == job.spans.end;
    const int size = partials_.size;

    constexpr Encoding operand = Partials<Kv>::kOperand;
    const int stride = ceil_div(cache_.head_size, kPanel) * group_bytes(operand);
    const Rows queries{scratch<Use::queries>(kJobRows * stride), stride, job.rows, cache_.head_size,
                       operand};
    float* totals = scratch<Use::totals, float>((kJobRows + kFloatRows) * size);
    Range sights[kJobRows];
    Bias biases[kJobRows];
    each_query(job, [&](int row, int token, int head) {
      put_floats(queries, row, 0, queries_.row(job.sequence.start + token, head));
      sights[row] = job.sequence.sight(scoring_, token);
      if (const int reach = bias_.width / 2; bias_.data)
        biases[row] = {bias_.row(head) + reach, reach, job.sequence.past + token};
      partials_.clear(totals + row * size);
    });

    const auto saved = [&](int span) {
      return workspace->data() + job.saved + size_t(span - job.spans.begin) * job.rows * size;
    };
    const auto merge_rows = [&](int first, int count, const float* partials) {
      for (int row = 0; row < count; ++row)
        partials_.merge(totals + (first + row) * size, partials + row * size);
    };
    for (int span = spans.begin; span < spans.end; ++span) {
      Pages pages = !job.selects       ? pages_of(job, span)
                    : cache_.keys_only ? gather(job, span, sights)
                                       : gather_groups(job, span, sights);
      const Task& after = tasks_[min(index + 1, int(tasks_.size()) - 1)];
      pages.next = span + 1 < spans.end ? first_keys(job, span + 1)
                                        : first_keys(jobs_[after.job], after.spans.begin);
      if (cache_.fp8) widen_pages(pages);
      if (cache_.keys_only) derive_values(pages);
      for (int row = 0; row < job.rows; row += kFloatRows) {
        const int count = min(kFloatRows, job.rows - row);
        float* partials = whole ? totals + kJobRows * size : saved(span) + row * size;
        partials_.compute(count, queries.row<char>(row), stride, sights + row,
                          bias_.data ? biases + row : nullptr, pages, partials);
        if (whole) merge_rows(row, count, partials);
      }
    }
    if (!whole) {
      if (__atomic_sub_fetch(&job.unfinished, 1, __ATOMIC_ACQ_REL)) return;
      for (int span = job.spans.begin; span < job.spans.end; ++span)
        merge_rows(0, job.rows, saved(span));
    }
    each_query(job, [&](int row, int token, int head) {
      const int at = job.sequence.start + token;
      float* total = totals + row * size;
      float* log_sum = scoring_.partial ? out_.row(at, head) + value_size_ : nullptr;
      const float factor = partials_.normalise(total, sinks_.row(head), log_sum);
      put(out_, at, head, 0, value_size_, [&](int i) { return load(total + i) * factor; });
    });
  }

 private:
  static constexpr int kJobRows = 48;
  static constexpr size_t kMostSaved = (256 << 20) / sizeof(float);

  // Queries that share a KV head. Their rows run over the group's heads, then over tokens.
  struct Job {
    Sequence sequence;
    int kv_head, first, rows;
    Range sight, spans;  // Of all of them together.
    bool selects;
    int unfinished = 0;
    size_t saved = 0;  // Where its partials are in the workspace, if it is split.
  };
  struct Task {
    int job;
    Range spans;
  };

  Job job_from(const Sequence& sequence, int kv_head, int first, int most) const {
    const int rows = min(kJobRows, most), last = (first + rows - 1) / group_;
    Range sight = sequence.sight(scoring_, first / group_);
    // Only a lookahead can take a token's sight beyond that of a later one.
    for (int token = sequence.lookahead ? first / group_ : last; token <= last; ++token)
      sight.cover(sequence.sight(scoring_, token));
    const bool selects = last >= dense_tokens(sequence);
    const Range cut = selects ? Range{0, selected_keys(sight.end)} : sight;
    const Range spans{cut.begin / kSpan, ceil_div(cut.end, kSpan)};
    return {sequence, kv_head, first, rows, sight, spans, selects};
  }

  // How many of the step's tokens need no list. Groups are all selected for as long as they fit.
  int dense_tokens(const Sequence& sequence) const {
    if (!selected_.data) return sequence.tokens;
    const int fit = cache_.keys_only ? 0 : (selected_.width + 1) * scoring_.selected_group - 1;
    return max(min(fit - sequence.past, sequence.tokens), 0);
  }

  // The most that a query with so many keys in sight can be left with.
  int selected_keys(int seen) const {
    const int group = scoring_.selected_group;
    return min(seen / group, selected_.width) * group + seen % group;
  }

  template <class Visit>
  INLINE void each_query(const Job& job, Visit visit) const {
    for (int row = 0, token = job.first / group_, head = job.first % group_; row < job.rows;
         ++row) {
      visit(row, token, job.kv_head * group_ + head);
      if (++head == group_) head = 0, ++token;
    }
  }

  const char* first_keys(const Job& job, int span) const {
    const int block = job.sequence.blocks[max(span * kSpan, job.sight.begin) / cache_.columns];
    return cache_.keys(max(block, 0), job.kv_head);
  }

  Pages pages_of(const Job& job, int span) const {
    Pages pages;
    const int end = min((span + 1) * kSpan, job.sight.end), half = cache_.half_bytes();
    for (int page = max(span * kSpan, job.sight.begin) / kPanel; page * kPanel < end; ++page) {
      char* room = cache_.columns == kPanel
                       ? nullptr
                       : scratch<Use::keys>(kSpanPages * half) + pages.count * half;
      const char* keys = job.sequence.panel(cache_, job.kv_head, page * kPanel, end, room);
      if (!keys) continue;
      pages.starts[pages.count] = page * kPanel;
      pages.keys[pages.count] = keys;
      pages.values[pages.count++] = keys + half;
    }
    return pages;
  }

  // Copies the keys that a span of the selection names into pages of their own, all in sight.
  Pages gather(const Job& job, int span, Range* sights) const {
    const int half = cache_.half_bytes(), columns = cache_.columns;
    const int32_t* chosen = selected_.row<int32_t>(job.sequence.start + job.first / group_);
    char* keys = scratch<Use::keys>(kSpanPages * half);
    int count = 0;
    for (int i = span * kSpan; i < min((span + 1) * kSpan, selected_.width); ++i) {
      if (chosen[i] < job.sight.begin || chosen[i] >= job.sight.end) continue;
      const int block = job.sequence.blocks[chosen[i] / columns];
      if (block < 0) continue;
      char* panel = keys + count / kPanel * half;
      cache_.copy_key(block, job.kv_head, chosen[i] % columns, panel, count % kPanel);
      ++count;
    }
    Pages pages;
    for (; pages.count * kPanel < count; ++pages.count) {
      pages.starts[pages.count] = pages.count * kPanel;
      pages.keys[pages.count] = keys + pages.count * half;
    }
    for (int row = 0; row < job.rows; ++row) sights[row] = {0, count};
    return pages;
  }

  // The same for groups of tokens, with their values. The one that is not yet complete comes last.
  Pages gather_groups(const Job& job, int span, Range* sights) const {
    const int half = cache_.half_bytes(), group = scoring_.selected_group;
    const int32_t* chosen = selected_.row<int32_t>(job.sequence.start + job.first / group_);
    const int count = min(selected_keys(job.sight.end) - span * kSpan, kSpan);
    const int complete = job.sight.end / group;
    char* room = scratch<Use::keys>(kSpanPages * 2 * half);
    for (int at = 0, rank = span * kSpan / group; at < count; at += group, ++rank) {
      const int first = group * (rank < selected_.width ? max(chosen[rank], 0) : complete);
      cache_.copy_tokens(job.sequence.blocks[first / kPanel], job.kv_head, first % kPanel, group,
                         room + at / kPanel * 2 * half, at % kPanel);
    }
    Pages pages;
    for (; pages.count * kPanel < count; ++pages.count, room += 2 * half) {
      pages.starts[pages.count] = pages.count * kPanel;
      pages.keys[pages.count] = room;
      pages.values[pages.count] = room + half;
    }
    for (int row = 0; row < job.rows; ++row) sights[row] = {0, count};
    return pages;
  }

  // These two are done once for all of a job's rows.
  void widen_pages(Pages& pages) const {
    const int half = cache_.half_bytes(), count = cache_.keys_only ? half : 2 * half;
    char* wide = scratch<Use::widened>(kSpanPages * 2 * count);
    for (int page = 0; page < pages.count; ++page, wide += 2 * count) {
      const char* ahead = page + 1 < pages.count ? pages.keys[page + 1] : pages.next;
      fp8_to_bfloat16(pages.keys[page], count, wide, ahead);
      pages.keys[page] = wide;
      pages.values[page] = wide + 2 * half;
    }
  }

  void derive_values(Pages& pages) const {
    const int groups = partials_.padded / kPanel, bytes = groups * group_bytes(Kv);
    char* values = scratch<Use::values>(kSpanPages * bytes);
    for (int page = 0; page < pages.count; ++page, values += bytes) {
      values_from_keys<Kv>(pages.keys[page], groups, values);
      pages.values[page] = values;
    }
  }

  const Rows queries_, sinks_, selected_, bias_, out_;
  const KvCache cache_;
  const Sequences sequences_;
  const Scoring scoring_;
  const int group_, value_size_;
  const Partials<Kv> partials_;
  std::vector<Job> jobs_;
  std::vector<Task> tasks_;
};

inline StagePtr attend(Rows queries, KvCache cache, Sequences sequences, Scoring scoring,
                       Rows sinks, Rows selected, Rows bias, Rows out) {
  return with_floats(cache.format, [&]<Format Kv>() -> StagePtr {
    return std::make_unique<Attend<Kv>>(queries, cache, sequences, scoring, sinks, selected, bias,
                                        out);
  });
}

}  // namespace engine::ISA
