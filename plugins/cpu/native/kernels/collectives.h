// Collectives through shared memory. Every rank sums in the order of rank, so all get the same
// bits.
#pragma once

#include "../kernel_set.h"
#include "each_row.h"
#include "encode.h"

namespace engine::ISA {

// Visits the live ones among `most` rows from `first` on. If there are any, and it has peers, it
// first meets them. `body(row, part, index)` is also given the part's number within the round.
template <class Body>
class Round : public Stage {
 public:
  Round(std::optional<Exchange> peers, Rows rows, int first, int most, Body body)
      : peers_(peers), rows_(rows), first_(first), most_(most), body_(body) {}

  int plan(int threads) override {
    count_ = min(rows_.count() - first_, most_);
    if (count_ <= 0) return 0;
    if (peers_) peers_->meet(upcoming ? upcoming->opening(0, threads) : Bytes{});
    return tasks_ = ceil_div(count_, rows_per_task(rows_));
  }

  void run(int task) override {
    for (int row = share(count_, task, tasks_); row < share(count_, task + 1, tasks_); ++row)
      for (int part = 0; part < rows_.parts; ++part)
        body_(first_ + row, part, row * rows_.parts + part);
  }

 private:
  const std::optional<Exchange> peers_;
  const Rows rows_;
  const int first_, most_;
  const Body body_;
  int count_ = 0, tasks_ = 0;
};

template <class Body>
StagePtr in_round(std::optional<Exchange> peers, Rows rows, int first, int most, Body body) {
  return std::make_unique<Round<Body>>(peers, rows, first, most, body);
}

inline StagePtr publish(Exchange peers, Rows x, int first, int most) {
  return in_round({}, x, first, most, [=](int row, int part, int index) {
    std::memcpy(peers.outgoing() + index * x.width, x.row(row, part), 4 * x.width);
  });
}

inline StagePtr all_reduce(Exchange peers, Rows out, int first, int most) {
  return in_round(peers, out, first, most, [=](int row, int part, int index) {
    const int width = out.width, size = peers.size;
    const float* from = peers.incoming(0) + index * width;
    put(out, row, part, 0, width, [&](int i) {
      F sum = load_some(from + i, width - i);
      for (int rank = 1; rank < size; ++rank)
        sum += load_some(from + rank * (Exchange::kRankBytes / 4) + i, width - i);
      return sum;
    });
  });
}

inline StagePtr all_gather(Exchange peers, Rows out, int first, int most) {
  const int width = out.width / peers.size;
  return in_round(peers, out, first, most, [=](int row, int part, int index) {
    for (int rank = 0; rank < peers.size; ++rank)
      std::memcpy(out.row(row, part) + rank * width, peers.incoming(rank) + index * width,
                  4 * width);
  });
}

}  // namespace engine::ISA
