// How weights, activations and KV lie in memory. The same for every instruction set.
#pragma once

#include <cstddef>
#include <cstdint>

namespace engine {

// Columns in a panel, values in a quantisation group, and tokens in a KV block.
constexpr int kPanel = 32;

// A panel is read in lines of four bytes for each of its columns.
constexpr int kLine = 4 * kPanel;

constexpr int ceil_div(int a, int b) { return (a + b - 1) / b; }

// A matrix is a run of panels of 32 outputs, each a run of groups of 32 inputs; edges are padded
// with zeros. In a group, a column's four bytes in line i hold:
//   float32   input i                                              32 lines
//   bfloat16  inputs 2i and 2i + 1                                 16 lines
//   int8      inputs 4i to 4i + 3                                  8 lines, 32 float16 scales
//   int4      the same in the low nibbles, and 16 further on in    4 lines, 32 float16 scales,
//             the high ones                                        32 zero points in eighths
// An int8 weight is scale * q; an int4 weight is scale * (q - zero).
// float16 has the layout of float32 at half the size: two bytes a column, half a line an input.
// The K-quants have int4's 4 lines, a line with bits 4 and 5 for each 16 inputs, and 2 lines of
// float32 factors. A q5_k weight, which may come from Q4_K, is first * q - second. A q6_k weight is
// factor * (q - 32), with a factor for each 16 inputs.
enum class Format { float32, bfloat16, float16, int8, int4, q5_k, q6_k };

constexpr bool is_k_quant(Format format) { return format == Format::q5_k || format == Format::q6_k; }
constexpr bool is_integer(Format format) {
  return format == Format::int8 || format == Format::int4 || is_k_quant(format);
}

constexpr int group_bytes(Format format) {
  switch (format) {
    case Format::float32: return 32 * kLine;
    case Format::bfloat16:
    case Format::float16: return 16 * kLine;
    case Format::int8: return 8 * kLine + 2 * kPanel;
    case Format::q5_k:
    case Format::q6_k: return 8 * kLine;
    default: return 4 * kLine + 3 * kPanel;
  }
}

struct Matrix {
  char* data;
  Format format;
  int outputs, inputs;

  int panels() const { return ceil_div(outputs, kPanel); }
  int groups() const { return ceil_div(inputs, kPanel); }
  ptrdiff_t panel_bytes() const { return ptrdiff_t(groups()) * group_bytes(format); }
  char* panel(int index) const { return data + index * panel_bytes(); }
};

// What a row holds. `float32` is a plain tensor. The others are operands that only a matmul
// reads, padded with zeros to whole groups.
enum class Encoding { float32, padded, bfloat16, quantized };

// 32 activations, each scale * q.
struct QuantizedGroup {
  int8_t q[kPanel];
  float scale;
  float sum;  // sum(q), for zero points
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

  int half_bytes() const { return ceil_div(head_size, kPanel) * group_bytes(format) >> fp8; }
  char* keys(int block, int head) const {
    return data + block * block_stride + ptrdiff_t(head) * (keys_only ? 1 : 2) * half_bytes();
  }
};

// One recurrent layer's view of the cache. A state is float32 [heads, state_size, head_size].
struct States {
  char* data;
  ptrdiff_t block_stride;
  int block_size;

  float* in(int block) const { return reinterpret_cast<float*>(data + block * block_stride); }
};

}  // namespace engine
