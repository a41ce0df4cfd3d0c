// The Python binding. Memory is passed by address, and the caller keeps it alive.
#include <nanobind/nanobind.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/vector.h>

#include "kernel_set.h"
#include "pool.h"

namespace nb = nanobind;
using namespace engine;

namespace {

struct Program {
  Program(const KernelSet* kernels, Pool* pool) : kernels(kernels), pool(pool) {}
  Program(const Program&) = delete;

  const KernelSet* kernels;
  Pool* pool;
  std::vector<StagePtr> stages;
  size_t awaiting_weights = 0;  // The first stage whose `upcoming` is not yet known.

  void add(StagePtr stage) {
    if (stage->opening(0, 1).begin)
      while (awaiting_weights < stages.size()) stages[awaiting_weights++]->upcoming = stage.get();
    stages.push_back(std::move(stage));
  }
};

template <class... Args>
auto adds(StagePtr (*KernelSet::*kernel)(Args...)) {
  return [kernel](Program& program, Args... args) {
    program.add((program.kernels->*kernel)(args...));
  };
}

template <class T>
T* at(uintptr_t address) {
  return reinterpret_cast<T*>(address);
}

}  // namespace

NB_MODULE(_native, m) {
  const auto without_gil = nb::call_guard<nb::gil_scoped_release>();
  nb::set_leak_warnings(false);  // A daemon thread may hold a program when Python exits.

#define VALUE(name, ...) .value(#name, Format::name)
  nb::enum_<Format>(m, "Format") FLOAT_FORMATS(VALUE) INTEGER_FORMATS(VALUE);
  nb::enum_<Encoding>(m, "Encoding")
      .value("float32", Encoding::float32)
      .value("padded", Encoding::padded)
      .value("bfloat16", Encoding::bfloat16)
      .value("quantized", Encoding::quantized);
  nb::enum_<Unary>(m, "Unary")
      .value("silu", Unary::silu)
      .value("gelu", Unary::gelu)
      .value("gelu_tanh", Unary::gelu_tanh)
      .value("relu", Unary::relu)
      .value("rsqrt", Unary::rsqrt)
      .value("sqrt", Unary::sqrt)
      .value("exp", Unary::exp)
      .value("sigmoid", Unary::sigmoid)
      .value("tanh", Unary::tanh)
      .value("softplus", Unary::softplus);
  nb::enum_<Binary>(m, "Binary")
      .value("add", Binary::add)
      .value("sub", Binary::sub)
      .value("mul", Binary::mul)
      .value("div", Binary::div)
      .value("max", Binary::max)
      .value("min", Binary::min)
      .value("at_least", Binary::at_least);
  nb::enum_<Reduction>(m, "Reduction")
      .value("mean", Reduction::mean)
      .value("sum", Reduction::sum)
      .value("max", Reduction::max);
  m.attr("PANEL") = kPanel;
  m.def("panel_bytes", [](Format format, int inputs) {
    return Band{nullptr, format, 0, kPanel, inputs}.panel_bytes();
  });
  m.def("group_bytes", nb::overload_cast<Format>(&group_bytes));
  m.def("group_bytes", nb::overload_cast<Encoding>(&group_bytes));

  nb::class_<Rows>(m, "Rows")
      .def(nb::init<>())
      .def("__init__", [](Rows* self, uintptr_t data, ptrdiff_t stride, int capacity, int width,
                          Encoding encoding, uintptr_t live, int parts, ptrdiff_t part_stride) {
        new (self) Rows{at<char>(data),    stride, capacity,   width, encoding,
                        at<int32_t>(live), parts,  part_stride};
      });
  nb::class_<Band>(m, "Band").def(
      "__init__", [](Band* self, uintptr_t data, Format format, int first, int outputs, int inputs,
                     uintptr_t factors, uintptr_t codebook) {
        new (self) Band{at<char>(data),        format, first, outputs, inputs, at<float>(factors),
                        at<uint32_t>(codebook)};
      });
  nb::class_<Matrix>(m, "Matrix").def(nb::init<std::vector<Band>>());
  nb::class_<StoredRows>(m, "StoredRows")
      .def("__init__", [](StoredRows* self, uintptr_t words, ptrdiff_t stride, int count,
                          uintptr_t scales, ptrdiff_t scale_stride) {
        new (self) StoredRows{at<char>(words), stride, count, at<char>(scales), scale_stride};
      });
  nb::class_<KvCache>(m, "KvCache")
      .def("__init__", [](KvCache* self, uintptr_t data, ptrdiff_t block_stride, Format format,
                          int kv_heads, int head_size, bool keys_only, bool fp8, int compression,
                          int columns) {
        new (self) KvCache{at<char>(data), block_stride, format,      kv_heads, head_size,
                           keys_only,      fp8,          compression, columns};
      });
  nb::class_<States>(m, "States")
      .def("__init__", [](States* self, uintptr_t data, ptrdiff_t block_stride, int block_size) {
        new (self) States{at<char>(data), block_stride, block_size};
      });
  nb::class_<Exchange>(m, "Exchange")
      .def("__init__", [](Exchange* self, uintptr_t memory, int rank, int size, int file) {
        new (self) Exchange{at<char>(memory), rank, size, file};
      });
  m.attr("EXCHANGE_BUFFER_BYTES") = Exchange::kBufferBytes;
  m.attr("EXCHANGE_RANK_BYTES") = Exchange::kRankBytes;
  nb::class_<Adapters>(m, "Adapters")
      .def("__init__", [](Adapters* self, Rows inner, Rows chosen, const Matrix& up) {
        new (self) Adapters{inner, chosen, up.bands[0]};
      });
  nb::class_<Epilogue>(m, "Epilogue")
      .def(nb::init<Rows, Rows, std::optional<Adapters>, std::optional<Unary>, bool, Rows>());
  nb::class_<Norm>(m, "Norm").def(nb::init<Rows, Rows, float, bool>());
  nb::class_<Sequences>(m, "Sequences").def(nb::init<Rows, Rows, Rows, Rows>());
  nb::class_<Scoring>(m, "Scoring").def(nb::init<float, float, int, int, bool, bool, int, int>());

  nb::class_<KernelSet>(m, "KernelSet")
      .def_ro("name", &KernelSet::name)
      .def("operand", [](const KernelSet& self, Format format) { return self.operand(format); });
  m.def("kernel_sets", &kernel_sets, nb::rv_policy::reference);

  nb::class_<Pool>(m, "Pool").def(nb::init<int>()).def("close", &Pool::close, without_gil);

  nb::class_<Program>(m, "Program")
      .def(nb::init<const KernelSet*, Pool*>(), nb::keep_alive<1, 3>())
      .def_prop_ro("stages", [](const Program& self) { return self.stages.size(); })
      .def(
          "run", [](Program& self) { self.pool->run(self.stages); }, without_gil)
      .def(
          "trace",
          [](Program& self) {
            std::vector<int64_t> stamps(self.stages.size() + 1);
            self.pool->run(self.stages, stamps.data());
            return stamps;
          },
          without_gil)
      .def("pack", adds(&KernelSet::pack))
      .def("pack_integers", adds(&KernelSet::pack_integers))
      .def("pack_stored", adds(&KernelSet::pack_stored))
      .def("embed", adds(&KernelSet::embed))
      .def("linear", adds(&KernelSet::linear))
      .def("segment_linear", adds(&KernelSet::segment_linear))
      .def("copy", adds(&KernelSet::copy))
      .def("unary", adds(&KernelSet::unary))
      .def("binary", adds(&KernelSet::binary))
      .def("gated_act", adds(&KernelSet::gated_act))
      .def("concat", adds(&KernelSet::concat))
      .def("gather", adds(&KernelSet::gather))
      .def("reduce", adds(&KernelSet::reduce))
      .def("top_k", adds(&KernelSet::top_k))
      .def("weighted_sum", adds(&KernelSet::weighted_sum))
      .def("sinkhorn", adds(&KernelSet::sinkhorn))
      .def("norm", adds(&KernelSet::norm))
      .def("rope_write_kv", adds(&KernelSet::rope_write_kv))
      .def("attend", adds(&KernelSet::attend))
      .def("select_keys", adds(&KernelSet::select_keys))
      .def("store_runs", adds(&KernelSet::store_runs))
      .def("compress", adds(&KernelSet::compress))
      .def("convolve", adds(&KernelSet::convolve))
      .def("scan", adds(&KernelSet::scan))
      .def("delta_rule", adds(&KernelSet::delta_rule))
      .def("hash_ngrams", adds(&KernelSet::hash_ngrams))
      .def("publish", adds(&KernelSet::publish))
      .def("all_reduce", adds(&KernelSet::all_reduce))
      .def("all_gather", adds(&KernelSet::all_gather))
      .def("sample", adds(&KernelSet::sample))
      .def("logprobs", adds(&KernelSet::logprobs))
      .def("mask_logits", adds(&KernelSet::mask_logits))
      .def("read_peak", adds(&KernelSet::read_peak))
      .def("multiply_peak", adds(&KernelSet::multiply_peak));
}
