// Runs one transformer block on the best kernel set, for CPUs that have no Python at hand.
// Reads the matrices as float32 from stdin; writes the set's name, then logits and logprobs.
#include <cstdio>
#include <cstdlib>
#include <deque>

#include "kernel_set.h"
#include "pool.h"

using namespace engine;

constexpr int kTokens = 301, kHidden = 72, kHeads = 4, kKvHeads = 2, kHead = 40, kMlp = 64,
              kVocab = 333;
std::deque<std::vector<char>> memory;

char* bytes(size_t size) { return memory.emplace_back(size).data(); }

Rows rows(int count, int width, Encoding encoding = Encoding::float32) {
  const int stride =
      encoding == Encoding::float32 ? 4 * width : ceil_div(width, kPanel) * group_bytes(encoding);
  return {bytes(size_t(count) * stride), stride, count, width, encoding};
}

Rows read(int count, int width) {
  const Rows in = rows(count, width);
  if (fread(in.data, in.stride, count, stdin) != size_t(count)) exit(2);
  return in;
}

Rows part(Rows whole, int first, int count, int column = 0, int width = 0) {
  return {whole.row<char>(first) + 4 * column, whole.stride, count, width ? width : whole.width,
          whole.encoding};
}

Rows heads(Rows flat) {
  flat.parts = flat.width / kHead, flat.width = kHead, flat.part_stride = 4 * kHead;
  return flat;
}

// In place of the block: a head, read as a checkpoint's bytes, times some rows. Each row has `words`
// words of values, and `scales` of scales. Writes only the logits.
int multiply_stored(const KernelSet& k, Pool& pool, Format format, int chunk, int words,
                    int scales) {
  constexpr int kInputs = 512, kRows = 19;
  const auto run = [&](StagePtr stage) { pool.run({&stage, 1}); };
  Band band{nullptr, format, 0, kVocab, kInputs};
  band.data = bytes(band.end_panel() * band.panel_bytes());
  const Rows values = read(kVocab, words), apart = scales ? read(kVocab, scales) : Rows{};
  band.codebook = read(1, 2048).row<uint32_t>(0);
  run(k.pack_stored({{values.data, values.stride, kVocab, apart.data, apart.stride}}, band));
  const Matrix head{{band}};
  const Rows x = read(kRows, kInputs), logits = rows(kRows, kVocab);
  for (int first = 0; first < kRows; first += chunk) {
    const int n = std::min(chunk, kRows - first);
    const Rows encoded = rows(n, kInputs, k.operand(format));
    run(k.copy(part(x, first, n), {}, encoded));
    run(k.linear(encoded, head, {}, part(logits, first, n)));
  }
  return fwrite(logits.data, logits.stride, kRows, stdout) != kRows;
}

int main(int count, char** argv) {
  const Format format = Format(atoi(argv[1]));
  const int chunk = atoi(argv[2]);
  Pool pool(atoi(argv[3]));
  const KernelSet& k = *kernel_sets().front();
  if (count > 5) return multiply_stored(k, pool, format, chunk, atoi(argv[4]), atoi(argv[5]));
  const auto run = [&](StagePtr stage) { pool.run({&stage, 1}); };
  const auto matrix = [&](int outputs, int inputs) {
    Band packed{nullptr, format, 0, outputs, inputs};
    packed.data = bytes(packed.end_panel() * packed.panel_bytes());
    run(k.pack(read(outputs, inputs), packed));
    return Matrix{{packed}};
  };
  const int queries = kHeads * kHead, keys = kKvHeads * kHead;
  const Matrix table = matrix(kVocab, kHidden), qkv = matrix(queries + 2 * keys, kHidden);
  const Matrix gate_up = matrix(2 * kMlp, queries), head = matrix(kVocab, kMlp);
  Rows gains = read(1, kHidden), angles = read(kTokens, kHead);
  gains.stride = 0;

  const Rows all = rows(kTokens, 1), logits = rows(kTokens, kVocab), best = rows(kTokens, 1);
  for (int i = 0; i < kTokens; ++i) *all.row<int32_t>(i) = i;  // Ids, positions, slots and blocks.
  const Format kv = is_integer(format) ? Format::bfloat16 : format;
  KvCache cache{nullptr, 0, kv, kKvHeads, kHead, bool(atoi(argv[4]))};
  cache.block_stride = kKvHeads * 2 * cache.half_bytes();
  cache.data = bytes(ceil_div(kTokens, kPanel) * cache.block_stride);

  const Encoding operand = k.operand(format);
  for (int first = 0; first < kTokens; first += chunk) {
    const int n = std::min(chunk, kTokens - first);
    const Rows ids = part(all, first, n), x = rows(n, kHidden), normed = rows(n, kHidden, operand);
    const Rows mixed = rows(n, qkv.outputs()), q = rows(n, queries), attended = rows(n, queries);
    const Rows encoded = rows(n, queries, operand), inner = rows(n, kMlp, operand);
    const Rows starts = rows(2, 1), lengths = rows(1, 1), token = rows(n, 1),
               out = part(logits, first, n);
    *starts.row<int32_t>(1) = n;
    *lengths.row<int32_t>(0) = first + n;
    run(k.embed(ids, table, x));
    run(k.norm(x, {}, {gains, {}, 1e-5f}, {}, normed, {}));
    run(k.linear(normed, qkv, {}, mixed));
    run(k.rope_write_kv(heads(part(mixed, 0, n, 0, queries)), heads(q), ids, angles,
                        heads(part(mixed, 0, n, queries, keys)),
                        heads(part(mixed, 0, n, queries + keys, keys)), ids, cache));
    run(k.attend(heads(q), cache, {starts, lengths, all},
                 {.scale = 0.15f, .soft_cap = 2, .window = 70}, {}, {}, {}, heads(attended)));
    run(k.copy(attended, {}, encoded));
    run(k.linear(encoded, gate_up, {.activation = Unary::silu, .gated = true}, inner));
    run(k.linear(inner, head, {}, out));
    run(k.sample(out, {}, token));
    run(k.logprobs(out, token, part(best, first, n), {}, {}));
  }
  printf("%s\n", k.name);
  fwrite(logits.data, logits.stride, kTokens, stdout);
  fwrite(best.data, best.stride, kTokens, stdout);
}
