// Compiled once for each instruction set, into the namespace ISA.
#include "attention.h"
#include "collectives.h"
#include "compress.h"
#include "delta_rule.h"
#include "elementwise.h"
#include "embed.h"
#include "indexer.h"
#include "linear.h"
#include "ngrams.h"
#include "pack.h"
#include "pack_stored.h"
#include "peaks.h"
#include "recurrence.h"
#include "rope.h"
#include "rowwise.h"
#include "sampling.h"
#include "sinkhorn.h"

#define QUOTE(text) #text
#define NAME_OF(isa) QUOTE(isa)

namespace engine::ISA {
namespace {

template <class Kind, class... Args>
StagePtr make(Args... args) {
  return std::make_unique<Kind>(args...);
}

StagePtr any_multiply_peak(Format format, double multiply_adds) {
  switch (format) {
    case Format::fp8:  // These two are multiplied as float32.
    case Format::float16:
    case Format::float32: return multiply_peak<Format::float32>(multiply_adds);
    case Format::bfloat16: return multiply_peak<Format::bfloat16>(multiply_adds);
    case Format::Q8_0: return multiply_peak<Format::Q8_0>(multiply_adds);
    default: return multiply_peak<Format::int4>(multiply_adds);
  }
}

}  // namespace

const KernelSet* kernels() {
  static constexpr KernelSet set{
      .name = NAME_OF(ISA),
      .operand = operand_for,
      .pack = pack,
      .pack_integers = pack_integers,
      .pack_stored = pack_stored,
      .embed = embed,
      .linear = make<Linear>,
      .segment_linear = make<SegmentLinear>,
      .copy = copy,
      .unary = unary,
      .binary = binary,
      .gated_act = gated_act,
      .concat = concat,
      .gather = gather,
      .reduce = reduce,
      .top_k = top_k,
      .weighted_sum = weighted_sum,
      .sinkhorn = make<Sinkhorn>,
      .norm = norm,
      .rope_write_kv = rope_write_kv,
      .attend = attend,
      .select_keys = make<SelectKeys>,
      .store_runs = store_runs,
      .compress = compress,
      .convolve = convolve,
      .scan = scan,
      .delta_rule = delta_rule,
      .hash_ngrams = hash_ngrams,
      .publish = publish,
      .all_reduce = all_reduce,
      .all_gather = all_gather,
      .sample = sample,
      .logprobs = logprobs,
      .mask_logits = mask_logits,
      .read_peak = read_peak,
      .multiply_peak = any_multiply_peak,
  };
  return &set;
}

}  // namespace engine::ISA
