// What LoRA's second matrix adds to a matmul, computed while the matmul's own sums are at hand.
#pragma once

#include <algorithm>
#include <vector>

#include "../kernel_set.h"
#include "scratch.h"
#include "tile.h"

namespace engine::ISA {

class Changes {
 public:
  // `panels` are those of one adapter.
  Changes(Adapters adapters, int panels)
      : adapters_(adapters), panels_(panels), bytes_(group_bytes(adapters.up.format) / kPanel) {
    // The matrix is mostly zeros: its rank is padded, and the modules of a stacked matrix lie along
    // its diagonal. Leaving them out changes no bit, and a copy of the rest is quicker to stream.
    constexpr int step = 8;  // inputs
    size_t total = 0;
    for (int index = 0; index < adapters.up.end_panel(); ++index) {
      const auto empty = [&](int from) {
        I bits{};
        for (int i = from * bytes_; i < (from + step) * bytes_; i += sizeof bits)
          bits |= load<I>(adapters.up.panel(index) + i);
        return !any(bits != 0);
      };
      int first = 0, end = adapters.up.groups() * kPanel;
      while (first < end && empty(first)) first += step;
      while (first < end && empty(end - step)) end -= step;
      pieces_.push_back({adapters.up.panel(index) + first * bytes_, first, end - first});
      total += (end - first) * bytes_;
    }
    kept_.resize(total / sizeof(Line));
    char* to = reinterpret_cast<char*>(kept_.data());
    for (Piece& piece : pieces_) {
      std::copy_n(std::exchange(piece.data, to), piece.inputs * bytes_, to);
      to += piece.inputs * bytes_;
    }
  }

  // Notes which adapters the live rows use.
  void plan() {
    in_use_.clear();
    for (int row = 0; row < adapters_.inner.count(); ++row)
      if (of(row) >= 0 && std::find(in_use_.begin(), in_use_.end(), of(row)) == in_use_.end())
        in_use_.push_back(of(row));
  }

  // The tiles of the panel before share this among them.
  void fetch(int panel, int tile, int tiles) const {
    for (size_t used = tile; used < in_use_.size(); used += tiles) {
      const Piece& piece = pieces_[in_use_[used] * panels_ + panel];
      for (int i = 0; i < piece.inputs * bytes_; i += 64) __builtin_prefetch(piece.data + i, 0, 2);
    }
  }

  void add(int first, int count, int panel, float (*sums)[kPanel]) const {
    with_floats(adapters_.up.format, [&]<Format Up>() { add_as<Up>(first, count, panel, sums); });
  }

 private:
  // The part of a panel that has any weight but zero.
  struct Piece {
    const char* data;
    int first, inputs;
  };

  // A row at a time, since neighbours seldom share an adapter in decode. The core overlaps them.
  template <Format Up>
  __attribute__((noinline)) void add_as(int first, int count, int panel,
                                        float (*sums)[kPanel]) const {
    for (int m = 0; m < count; ++m) {
      const int adapter = of(first + m);
      if (adapter < 0) continue;
      const Piece& piece = pieces_[adapter * panels_ + panel];
      const char* x = adapters_.inner.row<char>(first + m);
      Tile<Up, 1, kVectors> tile;
      tile.add(x + piece.first * (group_bytes(operand_for(Up)) / kPanel), 0, piece.data, 0,
               piece.inputs, NoPrefetch());
      UNROLL for (int v = 0; v < kVectors; ++v)
          store(sums[m] + v * kLanes, load(sums[m] + v * kLanes) + tile.sums[0][v]);
    }
  }

  int of(int row) const {
    const int adapter = *adapters_.chosen.row<int32_t>(row);
    return int64_t(adapter) * panels_ < int64_t(pieces_.size()) ? adapter : -1;
  }

  const Adapters adapters_;
  const int panels_;
  const int bytes_;  // Of a panel, for each input.
  std::vector<Line> kept_;
  std::vector<Piece> pieces_;
  std::vector<int> in_use_;
};

}  // namespace engine::ISA
