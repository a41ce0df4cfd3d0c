// Every kernel, as compiled for one instruction set. They know ops, never architectures.
#pragma once

#include <optional>
#include <vector>

#include "exchange.h"
#include "stage.h"

namespace engine {

// The first four are the activations.
enum class Unary { silu, gelu, gelu_tanh, relu, rsqrt, sqrt, exp, sigmoid, tanh, softplus };
enum class Binary { add, sub, mul, div, max, min, at_least };
enum class Reduction { mean, sum, max };

// The second half of `lora`: `inner` is what the first matrix gave, as an operand for `up`.
struct Adapters {
  Rows inner, chosen;
  Band up;  // float32 or bfloat16
};

// What a matmul does to its results before they leave the core, in this order.
struct Epilogue {
  Rows bias;                         // A row for each matrix.
  Rows base;                         // Added row by row.
  std::optional<Adapters> adapters;  // For `linear` only.
  std::optional<Unary> activation;
  bool gated = false;  // As `gated_act`. The halves must be whole panels.
  Rows also;           // A second copy of the result, in another encoding.
};

struct Norm {
  Rows weight, bias;
  float eps;
  bool centred = false;  // `layer_norm`, not `rms_norm`.
};

// See `BatchArrays` in the plugin API.
struct Sequences {
  Rows query_starts, lengths, block_tables, lookahead;
};

// See `AttentionSpec`. Zero stands for None.
struct Scoring {
  float scale, soft_cap = 0;
  int window = 0, chunk = 0;
  bool causal = true, partial = false;
  int compression = 1, selected_group = 1;
};

// Arguments are as in the `Ops` method of the same name. Where the result is called `encoded` it
// may have any encoding, which is how a conversion for the next matmul is fused into its producer.
struct KernelSet {
  const char* name;

  // How a matmul with weights of this format wants its activations.
  Encoding (*operand)(Format format);

  // `source` is float32 or bfloat16, and not padded. It is rounded to a float format other than
  // fp8, or to Q8_0, int4, Q4_K or Q5_K.
  StagePtr (*pack)(Rows source, Band target);
  // A byte for each weight, q + 128 in Q8_0, and for each group what the format stores.
  StagePtr (*pack_integers)(Rows values, Rows scales, Rows zeros, Band target);
  // A checkpoint's own bits: the sources, one below the other.
  StagePtr (*pack_stored)(std::vector<StoredRows> sources, Band target);
  StagePtr (*embed)(Rows ids, Matrix weight, Rows encoded);

  StagePtr (*linear)(Rows x, Matrix weight, Epilogue epilogue, Rows encoded);
  // Its x may also be plain.
  StagePtr (*segment_linear)(Rows x, Matrix weight, Rows segments, int outputs, Epilogue epilogue,
                             Rows encoded);

  // Copies x: its rows at `rows`, or else all of them.
  StagePtr (*copy)(Rows x, Rows rows, Rows encoded);
  StagePtr (*unary)(Unary kind, Rows x, Rows encoded);
  StagePtr (*binary)(Binary kind, Rows a, Rows b, Rows encoded);  // b's width may be 1.
  StagePtr (*gated_act)(Unary kind, Rows x, Rows encoded);
  StagePtr (*concat)(std::vector<Rows> pieces, Rows out);
  StagePtr (*gather)(Rows x, Rows indices, Rows out);
  StagePtr (*reduce)(Reduction kind, Rows x, Rows out);
  StagePtr (*top_k)(Rows x, Rows values, Rows indices);
  StagePtr (*weighted_sum)(Rows x, Rows weights, Rows encoded);
  StagePtr (*sinkhorn)(Rows x, int iterations, float eps, Rows out);

  // With a residual, x + residual is normalised, and stored in `sum`. `also` is a second copy of
  // the result, in another encoding.
  StagePtr (*norm)(Rows x, Rows residual, Norm norm, Rows sum, Rows encoded, Rows also);

  // Rotates x into `out`, and stores keys and values; either half may be left out. Keys are
  // rotated if there is a table.
  StagePtr (*rope_write_kv)(Rows x, Rows out, Rows positions, Rows table, Rows keys, Rows values,
                            Rows slots, std::optional<KvCache> cache);
  // A partial result is not encoded.
  StagePtr (*attend)(Rows queries, KvCache cache, Sequences sequences, Scoring scoring, Rows sinks,
                     Rows selected, Rows bias, Rows encoded);
  StagePtr (*select_keys)(Rows queries, Rows weights, KvCache cache, Sequences sequences,
                          Scoring scoring, Rows out);
  // `Ops.compress` is these two, one after the other.
  StagePtr (*store_runs)(Rows scores, Rows values, Rows slots, KvCache cache);
  StagePtr (*compress)(KvCache cache, Sequences sequences, Scoring scoring, Rows out);
  StagePtr (*convolve)(Rows x, Rows taps, States states, Sequences sequences, Rows out);
  StagePtr (*scan)(Rows x, Rows decay, Rows b, Rows c, States states, Sequences sequences,
                   Rows out);
  StagePtr (*delta_rule)(Rows queries, Rows keys, Rows values, Rows log_decay, Rows strengths,
                         States states, Sequences sequences, Rows out);
  StagePtr (*hash_ngrams)(Rows ids, Rows multipliers, Rows moduli, int separator, States states,
                          Sequences sequences, Rows out);

  // A collective is `publish`, then one of the others, over up to `most` rows from `first` on.
  StagePtr (*publish)(Exchange peers, Rows x, int first, int most);
  StagePtr (*all_reduce)(Exchange peers, Rows encoded, int first, int most);
  StagePtr (*all_gather)(Exchange peers, Rows out, int first, int most);

  StagePtr (*sample)(Rows logits, Rows settings, Rows tokens);
  StagePtr (*logprobs)(Rows logits, Rows tokens, Rows chosen, Rows top_ids, Rows top_values);
  StagePtr (*mask_logits)(Rows logits, Rows rows, Rows bits);  // In place.

  // Loops that do nothing else, for measuring the machine: read every row, or do this many
  // multiply-adds with the instructions that `format` uses.
  StagePtr (*read_peak)(Rows data);
  StagePtr (*multiply_peak)(Format format, double multiply_adds);
};

// Those that this CPU can run, best first.
std::vector<const KernelSet*> kernel_sets();

}  // namespace engine
