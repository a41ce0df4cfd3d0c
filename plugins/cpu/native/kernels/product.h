// A block of rows times one panel, and the epilogue: what all matmuls are made of.
#pragma once

#include "adapters.h"
#include "functions.h"
#include "scratch.h"
#include "tile.h"

namespace engine::ISA {

struct Place {
  int row, part;
};

// Evenly spaced activations that meet the same matrix of a stack, or none if that is -1.
struct Block {
  const char* x;
  ptrdiff_t stride;
  int rows, matrix;
  int first;            // Where their results go: to the rows from here on,
  const Place* places;  // or else to these.

  Place place(int row) const { return places ? places[row] : Place{first + row, 0}; }
};

class Product {
 public:
  // `outputs` are those of one matrix.
  Product(Matrix weight, int outputs, Epilogue epilogue, Rows out)
      : weight(weight),
        halves(epilogue.gated ? 2 : 1),
        panels(ceil_div(outputs, kPanel) / halves),
        epilogue_(epilogue),
        out_(out) {
    if (epilogue.adapters) changes_.emplace(*epilogue.adapters, panels * halves);
  }

  void plan() {
    if (changes_) changes_->plan();
  }

  // Into how many blocks to cut these rows, so that each stays in L2.
  int blocks_for(int rows) const {
    const int row_bytes = weight.groups() * group_bytes(operand_for(weight.format));
    return ceil_div(rows, max(kBlockBytes / row_bytes, kLeastBlockRows));
  }

  void run(const Block& block, int panel) const {
    if (block.matrix < 0) {
      for (int row = 0; row < block.rows; row += kFloatRows) {
        alignas(64) Sums zeros = {};
        finish(block, row, min(kFloatRows, block.rows - row), panel, zeros, 1);
      }
      return;
    }
    const char* const weights[2] = {stored(block, panel, 0), stored(block, panel, halves - 1)};
    switch (weight.format) {
      case Format::float32: return run_tiles<Format::float32>(block, panel, weights);
      case Format::bfloat16: return run_tiles<Format::bfloat16>(block, panel, weights);
      case Format::float16: return run_tiles<Format::float16>(block, panel, weights);
      case Format::int8: return run_tiles<Format::int8>(block, panel, weights);
      case Format::q5_k: return run_tiles<Format::q5_k>(block, panel, weights);
      case Format::q6_k: return run_tiles<Format::q6_k>(block, panel, weights);
      case Format::int4: break;
    }
    if (kNibblesAreFaster || block.rows <= 2 * kIntRows)
      return run_tiles<Format::int4>(block, panel, weights);
    const size_t bytes = size_t(weight.groups()) * group_bytes(Format::int8);
    char* wide = scratch<Use::widened>(2 * bytes);
    for (int half = 0; half < halves; ++half)
      widen(weights[half], weight.groups(), wide + half * bytes);
    run_tiles<Format::int8, Format::int4>(block, panel, {wide, wide + bytes});
  }

  const Matrix weight;
  const int halves;
  const int panels;  // In a row of the result.

 private:
  using Sums = float[2][kFloatRows][kPanel];
  static constexpr int kBlockBytes = 256 << 10;
  static constexpr int kLeastBlockRows = 32;
  static constexpr int kLeadBytes = 8 << 10;

  const char* stored(const Block& block, int panel, int half) const {
    return weight.panel((block.matrix * halves + half) * panels + panel);
  }

  template <Format As, Format Stored = As>
  void run_tiles(const Block& block, int panel, const char* const (&weights)[2]) const {
    const int tiles = ceil_div(block.rows, tile_rows(As));
    // A lone tile fetches just ahead of itself. Several share the fetching of the next panel.
    const ptrdiff_t bytes = weight.panel_bytes();
    const ptrdiff_t lead = tiles == 1 ? kLeadBytes : max<ptrdiff_t>(bytes, kLeadBytes);
    const int step = ceil_div(64 * group_bytes(Stored) / group_bytes(As), tiles);

    for (int tile = 0, row = 0; tile < tiles; ++tile) {
      const int count = share(block.rows, tile + 1, tiles) - row;
      alignas(64) Sums sums;
      for (int half = 0; half < halves; ++half) {
        if (changes_ && panel + 1 < panels) changes_->fetch(half * panels + panel + 1, tile, tiles);
        multiply<As>(count, block.x + row * block.stride, block.stride, weights[half],
                     weight.groups() * kPanel, sums[half][0], kPanel,
                     {stored(block, panel, half) + lead + bytes * tile / tiles, step});
      }
      finish(block, row, count, panel, sums, As == Stored ? 1 : 0.125f);
      row += count;
    }
  }

  // Each step is a pass over the tile, so a plain matmul pays nothing for those that it lacks.
  INLINE void finish(const Block& block, int first, int count, int panel, Sums& sums,
                     float factor) const {
    for (int half = 0; factor != 1 && half < halves; ++half)
      for (int m = 0; m < count; ++m)
        UNROLL for (int i = 0; i < kPanel; i += kLanes)
            store(sums[half][m] + i, load(sums[half][m] + i) * factor);
    if (epilogue_.bias.data || epilogue_.base.data) add_terms(block, first, count, panel, sums);
    for (int half = 0; changes_ && half < halves; ++half)
      changes_->add(block.first + first, count, half * panels + panel, sums[half]);
    if (epilogue_.activation) apply_activation(count, sums);
    write(out_, block, first, count, panel, sums[0]);
    if (epilogue_.also.data) write(epilogue_.also, block, first, count, panel, sums[0]);
  }

  __attribute__((noinline)) void add_terms(const Block& block, int first, int count, int panel,
                                           Sums& sums) const {
    const int columns = min(kPanel, out_.width - panel * kPanel);
    const float* bias = block.matrix < 0 ? nullptr : epilogue_.bias.row(block.matrix);
    for (int m = 0; m < count; ++m) {
      const Place place = block.place(first + m);
      for (const float* term : {bias, epilogue_.base.row<const float>(place.row, place.part)})
        for (int half = 0; term && half < halves; ++half)
          for (int i = 0, begin = (half * panels + panel) * kPanel; i < columns; i += kLanes)
            store(sums[half][m] + i,
                  load(sums[half][m] + i) + load_some(term + begin + i, columns - i));
    }
  }

  // The result replaces the first half.
  __attribute__((noinline)) void apply_activation(int count, Sums& sums) const {
    const Unary kind = *epilogue_.activation;
    const bool gated = epilogue_.gated;
    for (int m = 0; m < count; ++m) {
      UNROLL for (int i = 0; i < kPanel; i += kLanes) {
        const F active = activate(kind, load(sums[0][m] + i));
        store(sums[0][m] + i, gated ? active * load(sums[1][m] + i) : active);
      }
    }
  }

  __attribute__((noinline)) static void write(const Rows& to, const Block& block, int first,
                                              int count, int panel, const float (*sums)[kPanel]) {
    const Rows out = to;  // Any store might change the original.
    const int begin = panel * kPanel, columns = min(kPanel, out.width - begin);
    for (int m = 0; m < count; ++m) {
      const Place place = block.place(first + m);
      const auto value = [&](int i) { return load(sums[m] + i); };
      if (columns == kPanel)  // As a constant, it unrolls the loops.
        put(out, place.row, place.part, begin, kPanel, value);
      else
        put(out, place.row, place.part, begin, columns, value);
    }
  }

  const Epilogue epilogue_;
  const Rows out_;
  std::optional<Changes> changes_;
};

}  // namespace engine::ISA
