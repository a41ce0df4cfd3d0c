// Matrix multiplication, cut into tasks.
#pragma once

#include <atomic>
#include <vector>

#include "product.h"

namespace engine::ISA {

// A task is one panel times one block of rows.
class Linear : public Stage {
 public:
  Linear(Rows x, Matrix weight, Epilogue epilogue, Rows out)
      : x_(x), product_(weight, weight.outputs(), epilogue, out) {}

  int plan(int) override {
    rows_ = x_.count();
    product_.plan();
    blocks_ = product_.blocks_for(rows_);
    return blocks_ * product_.panels;
  }

  Bytes opening(int thread, int threads) const override {
    const int panel = share(product_.panels, thread, threads);
    const char* begin = product_.weight.band_at(panel)->panel(panel);
    return {begin, begin + kOpeningBytes};
  }

  void run(int task) override {
    const int block = task / product_.panels;
    const int begin = share(rows_, block, blocks_), rows = share(rows_, block + 1, blocks_) - begin;
    product_.run({x_.row<char>(begin), x_.stride, rows, 0, begin, nullptr}, task % product_.panels);
  }

 private:
  static constexpr int kOpeningBytes = 128 << 10;

  const Rows x_;
  Product product_;
  int rows_ = 0, blocks_ = 0;
};

// The rows are sorted by the matrix that they chose, so each chosen matrix is read once.
class SegmentLinear : public Stage {
 public:
  SegmentLinear(Rows x, Matrix weight, Rows segments, int outputs, Epilogue epilogue, Rows out)
      : x_(x),
        segments_(segments),
        out_(out),
        product_(weight, outputs, epilogue, out),
        matrices_(weight.outputs() / outputs),
        cuts_(ceil_div(product_.panels,
                       max<int>(kTaskBytes / product_.halves / weight.bands[0].panel_bytes(), 1))) {
  }

  int plan(int) override {
    const auto each_choice = [&](auto visit) {
      for (int row = 0, rows = out_.count(); row < rows; ++row)
        for (int part = 0; part < out_.parts; ++part) {
          const int matrix = segments_.row<int32_t>(row)[part];
          visit(Place{row, part}, matrix >= 0 && matrix < matrices_ ? matrix : matrices_);
        }
    };
    ends_.assign(matrices_ + 2, 0);
    each_choice([&](Place, int matrix) { ++ends_[matrix + 1]; });
    for (int matrix = 0; matrix <= matrices_; ++matrix) ends_[matrix + 1] += ends_[matrix];
    places_.resize(ends_.back());
    each_choice([&](Place place, int matrix) { places_[ends_[matrix]++] = place; });

    // Rows that chose nothing are little work, so they go in the middle of the threads' shares.
    blocks_.clear();
    for (int matrix = 0, begin = 0; matrix <= matrices_; begin = ends_[matrix++]) {
      const int rows = ends_[matrix] - begin, blocks = rows ? product_.blocks_for(rows) : 0;
      for (int block = 0; block < blocks; ++block) {
        const int first = share(rows, block, blocks);
        const bool chose = matrix < matrices_;
        blocks_.insert(chose ? blocks_.end() : blocks_.begin() + blocks_.size() / 2,
                       block_of(chose ? matrix : -1, &places_[begin + first],
                                share(rows, block + 1, blocks) - first));
      }
    }
    static std::atomic<uint64_t> serials{1};
    serial_ = serials.fetch_add(blocks_.size(), std::memory_order_relaxed);
    return blocks_.size() * cuts_;
  }

  void run(int task) override {
    const int index = task / cuts_, cut = task % cuts_;
    Block block = blocks_[index];
    if (!block.x && block.matrix >= 0) {
      // A thread's tasks are neighbours, so it seldom copies a block twice.
      thread_local uint64_t held = 0;
      const Encoding operand = product_.operand;
      const int bytes = product_.row_bytes;
      block.stride = bytes % 1024 ? bytes : bytes + 64;  // Rows must not share a cache set.
      char* picked = scratch<Use::picked>(block.rows * block.stride);
      const bool stale = std::exchange(held, serial_ + index) != serial_ + index;
      for (int row = 0; stale && row < block.rows; ++row) {
        const char* from = input(block.places[row]);
        if (x_.encoding == operand)
          std::memcpy(picked + row * block.stride, from, bytes);
        else
          put_floats({picked, block.stride, block.rows, x_.width, operand}, row, 0,
                     reinterpret_cast<const float*>(from));
      }
      block.x = picked;
    }
    const int end = share(product_.panels, cut + 1, cuts_);
    for (int panel = share(product_.panels, cut, cuts_); panel < end; ++panel)
      product_.run(block, panel);
  }

 private:
  static constexpr int kTaskBytes = 32 << 10;  // Of weights, at the least.

  const char* input(Place place) const {
    return x_.row<char>(place.row, x_.parts > 1 ? place.part : 0);
  }

  // Its `x` is null unless the rows are encoded, and happen to be evenly spaced where they are.
  Block block_of(int matrix, const Place* places, int rows) const {
    if (x_.encoding == Encoding::float32) return {nullptr, 0, rows, matrix, 0, places};
    const char* x = input(places[0]);
    const ptrdiff_t stride = rows > 1 ? input(places[1]) - x : 0;
    for (int row = 2; row < rows && x; ++row)
      if (input(places[row]) != x + row * stride) x = nullptr;
    return {x, stride, rows, matrix, 0, places};
  }

  const Rows x_, segments_, out_;
  const Product product_;
  const int matrices_;
  const int cuts_;  // Tasks for each block.
  std::vector<int> ends_;
  std::vector<Place> places_;
  std::vector<Block> blocks_;
  uint64_t serial_ = 0;  // Its first block's. No two blocks ever have the same.
};

}  // namespace engine::ISA
