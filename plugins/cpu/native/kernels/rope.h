// Rotary positions, and storing keys and values.
#pragma once

#include "../kernel_set.h"
#include "each_row.h"
#include "fp8.h"

namespace engine::ISA {

constexpr int kMostHeadSize = 1024;

INLINE void rotate(const float* x, const float* angles, int size, float* out) {
  for (int half = size / 2, i = 0; i < half; i += kLanes) {
    const int left = half - i;
    const F a = load_some(x + i, left), b = load_some(x + half + i, left);
    const F cos = load_some(angles + i, left), sin = load_some(angles + half + i, left);
    store_some(out + i, a * cos - b * sin, left);
    store_some(out + half + i, b * cos + a * sin, left);
  }
}

// Values are null if the cache holds only keys.
template <class Element>
void store_unpaired(const KvCache& cache, char* page, int token, const Element* key,
                    const Element* value) {
  constexpr int word = sizeof(Element);
  const int size = cache.head_size, half_bytes = cache.half_bytes(), line = word * cache.columns;
  for (int i = 0; i < size; ++i) store(page + i * line + word * token, key[i]);
  for (int first = 0; value && first < size; first += kPanel)
    std::memcpy(page + half_bytes + (first + token) * line, value + first,
                word * min(kPanel, size - first));
}

inline void store_halves(const KvCache& cache, char* page, int token, const float* key,
                         const float* value) {
  const int size = cache.head_size;
  uint16_t keys[kMostHeadSize], values[kMostHeadSize];
  for (int i = 0; i < size; i += kLanes) {
    store_float16(keys + i, load_some(key + i, size - i));
    if (value) store_float16(values + i, load_some(value + i, size - i));
  }
  store_unpaired(cache, page, token, keys, value ? values : nullptr);
}

// The same in pairs of bfloat16 or of fp8.
template <class Element>
void store_narrow(const KvCache& cache, char* page, int token, const float* key,
                  const float* value) {
  constexpr int word = 2 * sizeof(Element), line = word * kPanel;
  const int size = cache.head_size, half_bytes = cache.half_bytes();
  const int key_line = word * cache.columns;
  Element narrow[kMostHeadSize];
  const auto round = [&](const float* x) {
    for (int i = 0; i < size; i += kLanes)
      (sizeof(Element) == 1 ? store_fp8 : store_bfloat16)(narrow + i, load_some(x + i, size - i));
  };
  round(key);
  for (int i = 0; i < size; i += 2)
    std::memcpy(page + i / 2 * key_line + word * token, narrow + i, word);
  if (!value) return;
  round(value);
  // Two tokens share each word of values, and may be on two threads: write only our half.
  char* to = page + half_bytes + token / 2 * line + token % 2 * sizeof(Element);
  for (int first = 0; first < size; first += kPanel, to += kPanel / 2 * line)
    for (int i = 0; i < min(kPanel, size - first); ++i) store(to + word * i, narrow[first + i]);
}

inline StagePtr rope_write_kv(Rows x, Rows out, Rows positions, Rows table, Rows keys, Rows values,
                              Rows slots, std::optional<KvCache> cache) {
  return each_row(x.data ? x : keys, 8, [=](int row) {
    const float* angles = table.data ? table.row(*positions.row<int32_t>(row)) : nullptr;
    for (int head = 0; x.data && head < x.parts; ++head)
      rotate(x.row(row, head), angles, x.width, out.row(row, head));
    const int slot = cache ? *slots.row<int32_t>(row) : -1;
    if (slot < 0 || (slot + 1) % cache->compression) return;
    const int entry = slot / cache->compression;
    const auto store_head = cache->format == Format::float32   ? store_unpaired<float>
                            : cache->format == Format::float16 ? store_halves
                            : cache->fp8                       ? store_narrow<uint8_t>
                                                               : store_narrow<uint16_t>;
    for (int head = 0; head < cache->kv_heads; ++head) {
      float rotated[kMostHeadSize];
      if (angles) rotate(keys.row(row, head), angles, cache->head_size, rotated);
      store_head(*cache, cache->keys(entry / cache->columns, head), entry % cache->columns,
                 angles ? rotated : keys.row(row, head),
                 cache->keys_only ? nullptr : values.row(row, head));
    }
  });
}

}  // namespace engine::ISA
