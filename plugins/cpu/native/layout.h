// How weights, activations and KV lie in memory. The same for every instruction set.
#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <cstring>
#include <vector>

namespace engine {

// Columns in a panel, values in a quantisation group, and tokens in a KV block.
constexpr int kPanel = 32;

// A panel is read in lines of four bytes for each of its columns.
constexpr int kLine = 4 * kPanel;

constexpr int ceil_div(int a, int b) { return (a + b - 1) / b; }

// A matrix is a run of panels of 32 outputs, each a run of blocks of inputs; edges are padded with
// zeros. A column's share of a block is some words of four bytes, each in a line with those of the
// other columns, and then a tail of a byte or two, likewise side by side.
//   float32   word i is input i
//   bfloat16  word i is inputs 2i and 2i + 1
//   float16   two bytes a column, so half a line an input
//   fp8       a byte a column, so a quarter of a line an input, and then a float32 scale
// The others are whole numbers with scales, in the very words that a GGUF file has for them:
// kernels/formats says what those mean. So a matrix is as large as it was in its file.
//
// The columns are the name, a block's inputs, its words, and the tail's bytes: negative if a file
// has them before the words. kernels/formats has a class of each integer format's name.
#define FLOAT_FORMATS(X) \
  X(float32, 32, 32, 0)  \
  X(bfloat16, 32, 16, 0) \
  X(float16, 32, 16, 0)  \
  X(fp8, 128, 33, 0)
#define INTEGER_FORMATS(X) \
  X(int4, 32, 4, 3)        \
  X(Q4_0, 32, 4, -2)       \
  X(Q4_1, 32, 5, 0)        \
  X(Q5_0, 32, 5, -2)       \
  X(Q5_1, 32, 6, 0)        \
  X(Q8_0, 32, 8, -2)       \
  X(IQ4_NL, 32, 4, -2)     \
  X(MXFP4, 32, 4, -1)      \
  X(NVFP4, 32, 4, -2)      \
  X(Q2_K, 256, 21, 0)      \
  X(Q3_K, 256, 27, 2)      \
  X(Q4_K, 256, 36, 0)      \
  X(Q5_K, 256, 44, 0)      \
  X(Q6_K, 256, 52, 2)      \
  X(IQ4_XS, 256, 34, 0)    \
  X(IQ1_S, 256, 12, -2)    \
  X(IQ1_M, 256, 14, 0)     \
  X(IQ2_XXS, 256, 16, -2)  \
  X(IQ2_XS, 256, 18, -2)   \
  X(IQ2_S, 256, 20, -2)    \
  X(IQ3_XXS, 256, 24, -2)  \
  X(IQ3_S, 256, 27, -2)

#define NAME(name, ...) name,
enum class Format { FLOAT_FORMATS(NAME) INTEGER_FORMATS(NAME) };
#undef NAME

constexpr bool is_integer(Format format) { return format >= Format::int4; }

struct BlockShape {
  int inputs, words, tail;

  constexpr int tail_bytes() const { return tail < 0 ? -tail : tail; }
  constexpr int column_bytes() const { return 4 * words + tail_bytes(); }
  constexpr int bytes() const { return kPanel * column_bytes(); }
};

#define SHAPE(name, ...) {__VA_ARGS__},
constexpr BlockShape kShapes[] = {FLOAT_FORMATS(SHAPE) INTEGER_FORMATS(SHAPE)};
#undef SHAPE

constexpr BlockShape shape_of(Format format) { return kShapes[int(format)]; }

// Of a panel, for 32 inputs.
constexpr int group_bytes(Format format) {
  return shape_of(format).bytes() * kPanel / shape_of(format).inputs;
}

// Neighbouring outputs of a matrix that have one format. It lies on the panels of the whole matrix,
// so where it starts or ends inside one, the other columns of its own copy are zeros.
struct Band {
  char* data;
  Format format;
  int first, outputs, inputs;
  const float* factors = nullptr;      // For each column of its panels, on top of the scales.
  const uint32_t* codebook = nullptr;  // See kernels/formats/codebooks.h.

  int first_panel() const { return first / kPanel; }
  int end_panel() const { return ceil_div(first + outputs, kPanel); }
  int groups() const { return ceil_div(inputs, kPanel); }
  int blocks() const { return ceil_div(inputs, shape_of(format).inputs); }
  ptrdiff_t panel_bytes() const { return ptrdiff_t(blocks()) * shape_of(format).bytes(); }
  char* panel(int index) const { return data + (index - first_panel()) * panel_bytes(); }
};

// Bands, one below the other. Only integer formats share a matrix.
struct Matrix {
  std::vector<Band> bands;

  int outputs() const { return bands.back().first + bands.back().outputs; }
  int inputs() const { return bands[0].inputs; }

  // The first band that reaches into this panel.
  const Band* band_at(int panel) const {
    const auto before = [&](const Band& band) { return band.end_panel() <= panel; };
    return &*std::partition_point(bands.begin(), bands.end() - 1, before);
  }
};

// Rows of a checkpoint's matrix. Those of a GGUF file have their tails among their words.
struct StoredRows {
  const char* words;
  ptrdiff_t stride;  // bytes
  int count;
  const char* scales = nullptr;  // Only where a checkpoint keeps them apart from the values.
  ptrdiff_t scale_stride = 0;
};

// What a row holds. `float32` is a plain tensor. The others are operands that only a matmul
// reads, padded with zeros to whole groups.
enum class Encoding { float32, padded, bfloat16, quantized };

// 32 activations, each scale * q.
struct QuantizedGroup {
  int8_t q[kPanel];
  float scale;
  float sum, half_sums[2];  // -128 * scale * sum(q), of all and of each 16, for zero points
  // An int8 dot product starts from `start`: the bits of the float 1.5 * 2^23, less 128 * sum(q)
  // where weights are unsigned. It then ends as that float plus the product, with no conversion,
  // and `offset` takes the scaled excess off again.
  int32_t start;
  float offset;
};

constexpr int group_bytes(Encoding encoding) {
  return encoding == Encoding::quantized  ? sizeof(QuantizedGroup)
         : encoding == Encoding::bfloat16 ? 2 * kPanel
                                          : 4 * kPanel;
}

// A value as [rows, parts, width]: `width` is its last axis, and `parts` all those in between.
// Each part of an operand is padded by itself.
struct Rows {
  char* data = nullptr;  // Null: an optional argument that was left out.
  ptrdiff_t stride = 0;  // bytes; 0 broadcasts
  int capacity = 0, width = 0;
  Encoding encoding = Encoding::float32;
  const int32_t* live = nullptr;  // Read anew at every run. Null: all rows are live.
  int parts = 1;
  ptrdiff_t part_stride = 0;

  int count() const { return live ? *live : capacity; }
  template <class T = float>
  T* row(int index, int part = 0) const {
    return reinterpret_cast<T*>(data + index * stride + part * part_stride);
  }
};

// One layer's view of the cache. In a block, each KV head has its keys, then its values. The keys
// are one panel (tokens are its columns), and the values are one panel for every 32 elements of the
// head (tokens are their inputs), so attention is two matmuls on the kernels that weights use.
struct KvCache {
  char* data;
  ptrdiff_t block_stride;
  Format format;
  int kv_heads, head_size;
  bool keys_only = false;
  bool fp8 = false;  // The layout of bfloat16, with an e4m3 byte in place of every two.
  // A block holds `columns` keys, one for every `compression` tokens. Unless that makes a whole
  // panel, there is one head and no values, and each line is that much shorter.
  int compression = 1, columns = kPanel;

  int half_bytes() const { return ceil_div(head_size, kPanel) * group_bytes(format) >> fp8; }
  char* keys(int block, int head) const {
    return data + block * block_stride + ptrdiff_t(head) * (keys_only ? 1 : 2) * half_bytes();
  }

  // Copies a block's key into a column of a whole panel.
  void copy_key(int block, int head, int from, char* panel, int to) const {
    const int word = fp8 || format == Format::float16 ? 2 : 4, step = word * columns;
    const char *source = keys(block, head) + from * word, *end = panel + half_bytes();
    for (char* target = panel + to * word; target < end; target += word * kPanel, source += step)
      word == 2 ? std::memcpy(target, source, 2) : std::memcpy(target, source, 4);
  }

  // Copies the keys and values of `count` tokens into a page. All three numbers are even.
  void copy_tokens(int block, int head, int from, int count, char* page, int to) const {
    const int word = fp8 || format == Format::float16 ? 2 : 4, half = half_bytes();
    const int panel = group_bytes(format) >> fp8, token = panel / kPanel, bytes = count * word;
    const char* source = keys(block, head);
    for (int line = 0; line < half; line += word * kPanel) {
      const char* own = source + line + from * word;
      char* target = page + line + to * word;
      bytes == 16 ? std::memcpy(target, own, 16) : std::memcpy(target, own, bytes);
    }
    for (int at = half; at < 2 * half; at += panel)
      std::memcpy(page + at + to * token, source + at + from * token, count * token);
  }
};

// One recurrent layer's view of the cache. A state is float32 [heads, state_size, head_size],
// which the delta rule cuts into panels.
struct States {
  char* data;
  ptrdiff_t block_stride;
  int block_size;

  float* in(int block) const { return reinterpret_cast<float*>(data + block * block_stride); }
};

}  // namespace engine
