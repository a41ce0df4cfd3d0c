// A block of rows times one panel, and the epilogue: what all matmuls are made of.
#pragma once

#include <array>

#include "adapters.h"
#include "functions.h"
#include "integer_product.h"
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
        operand(operand_for(weight.bands[0].format)),
        row_bytes(weight.bands[0].groups() * group_bytes(operand)),
        epilogue_(epilogue),
        out_(out) {
    if (epilogue.adapters) changes_.emplace(*epilogue.adapters, panels * halves);
  }

  void plan() {
    if (changes_) changes_->plan();
  }

  // Into how many blocks to cut these rows, so that each stays in L2.
  int blocks_for(int rows) const {
    return ceil_div(rows, max(kBlockBytes / row_bytes, kLeastBlockRows));
  }

  void run(const Block& block, int panel) const {
    if (block.matrix < 0) {
      for (int row = 0; row < block.rows; row += kFloatRows) {
        alignas(64) float zeros[2][kFloatRows][kPanel] = {};
        finish(block, row, min(kFloatRows, block.rows - row), panel, {zeros[0], zeros[1]});
      }
      return;
    }
    switch (weight.bands[0].format) {
      case Format::float32: return run_floats<Format::float32>(block, panel);
      case Format::bfloat16: return run_floats<Format::bfloat16>(block, panel);
      case Format::float16: return run_floats<Format::float16>(block, panel);
      case Format::fp8: return run_floats<Format::fp8>(block, panel);
      default: return run_integers(block, panel);
    }
  }

  const Matrix weight;
  const int halves;
  const int panels;  // In a row of the result.
  const Encoding operand;
  const int row_bytes;  // Of the operand.

 private:
  using Sums = std::array<float (*)[kPanel], 2>;  // The rows of each half.
  static constexpr int kBlockBytes = 256 << 10;
  static constexpr int kLeastBlockRows = 32;

  // Which of the whole stack's panels it is.
  int index_of(const Block& block, int panel, int half) const {
    return (block.matrix * halves + half) * panels + panel;
  }

  template <Format Weights>
  void run_floats(const Block& block, int panel) const {
    const Band& band = weight.bands[0];
    const int tiles = ceil_div(block.rows, kFloatRows);
    // A lone tile fetches just ahead of itself. Several share the fetching of the next panel.
    const ptrdiff_t bytes = band.panel_bytes();
    const ptrdiff_t lead = tiles == 1 ? kLeadBytes : max<ptrdiff_t>(bytes, kLeadBytes);

    for (int tile = 0, row = 0; tile < tiles; ++tile) {
      const int count = share(block.rows, tile + 1, tiles) - row;
      alignas(64) float sums[2][kFloatRows][kPanel];
      for (int half = 0; half < halves; ++half) {
        if (changes_ && panel + 1 < panels) changes_->fetch(half * panels + panel + 1, tile, tiles);
        const char* stored = band.panel(index_of(block, panel, half));
        multiply<Weights>(count, block.x + row * block.stride, block.stride, stored,
                          band.groups() * kPanel, sums[half][0], kPanel,
                          {stored + lead + bytes * tile / tiles, ceil_div(64, tiles)});
      }
      finish(block, row, count, panel, {sums[0], sums[1]});
      row += count;
    }
  }

  void run_integers(const Block& block, int panel) const {
    const auto sums = scratch<Use::sums, float[kPanel]>(2 * block.rows);
    std::memset(sums, 0, halves * block.rows * sizeof *sums);
    const Band* const end = weight.bands.data() + weight.bands.size();
    for (int half = 0; half < halves; ++half) {
      if (changes_ && panel + 1 < panels) changes_->fetch(half * panels + panel + 1, 0, 1);
      const int index = index_of(block, panel, half);
      for (const Band* band = weight.band_at(index); band < end && band->first_panel() <= index;)
        add_products(*band++, index, {block.x, block.stride, block.rows}, sums + half * block.rows);
    }
    finish(block, 0, block.rows, panel, {sums, sums + block.rows});
  }

  // Each step is a pass over the tile, so a plain matmul pays nothing for those that it lacks.
  INLINE void finish(const Block& block, int first, int count, int panel, Sums sums) const {
    if (epilogue_.bias.data || epilogue_.base.data) add_terms(block, first, count, panel, sums);
    for (int half = 0; changes_ && half < halves; ++half)
      changes_->add(block.first + first, count, half * panels + panel, sums[half]);
    if (epilogue_.activation) apply_activation(count, sums);
    write(out_, block, first, count, panel, sums[0]);
    if (epilogue_.also.data) write(epilogue_.also, block, first, count, panel, sums[0]);
  }

  __attribute__((noinline)) void add_terms(const Block& block, int first, int count, int panel,
                                           Sums sums) const {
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
  __attribute__((noinline)) void apply_activation(int count, Sums sums) const {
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
