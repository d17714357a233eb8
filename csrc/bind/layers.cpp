// A list of layers whose maps lie at offsets from base addresses, which each run supplies.
#include "layers/layers.h"

#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#include <algorithm>
#include <map>
#include <string>
#include <vector>

#ifdef __x86_64__
#include <cpuid.h>
#endif

#include "parallel.h"

namespace py = pybind11;

namespace advfast {
namespace {

const std::map<std::string, Kind> kKinds = {
    {"scale", Kind::scale},
    {"multiply", Kind::multiply},
    {"total", Kind::total},
    {"gather", Kind::gather},
    {"layer_norm", Kind::layer_norm},
    {"layer_denorm", Kind::layer_denorm},
    {"depthwise", Kind::depthwise},
    {"attend", Kind::attend},
    {"unattend", Kind::unattend},
    {"pool", Kind::pool},
    {"unpool", Kind::unpool},
    {"reflect", Kind::reflect},
    {"unreflect", Kind::unreflect},
    {"normalise", Kind::normalise},
    {"denormalise", Kind::denormalise},
    {"convolve", Kind::convolve},
    {"pack", Kind::pack},
    {"weight_gradient", Kind::weight_gradient},
    {"bias_gradient", Kind::bias_gradient},
    {"pad", Kind::pad},
    {"widen", Kind::widen},
    {"narrow", Kind::narrow},
};

const std::map<std::string, Map Layer::*> kMaps = {
    {"source", &Layer::in},
    {"out", &Layer::out},
    {"other", &Layer::other},
    {"add", &Layer::add},
    {"gate", &Layer::gate},
    {"slopes", &Layer::slopes},
    {"weight", &Layer::weight},
    {"bias", &Layer::bias},
    {"moments", &Layer::moments},
    {"mean", &Layer::mean},
    {"variance", &Layer::variance},
    {"weight_grad", &Layer::weight_grad},
    {"bias_grad", &Layer::bias_grad},
    {"table", &Layer::table},
    {"key", &Layer::key},
    {"value", &Layer::value},
    {"key_grad", &Layer::key_grad},
    {"value_grad", &Layer::value_grad},
};

const std::map<std::string, Activation> kActivations = {
    {"relu", Activation::relu},
    {"relu6", Activation::relu6},
    {"leaky_relu", Activation::leaky_relu},
    {"hardsigmoid", Activation::hardsigmoid},
    {"hardswish", Activation::hardswish},
    {"sigmoid", Activation::sigmoid},
    {"silu", Activation::silu},
    {"gelu", Activation::gelu},
    {"gelu_tanh", Activation::gelu_tanh},
};

template <Level L>
void run_layer([[maybe_unused]] const Layer& layer, [[maybe_unused]] Launch launch) {
  if constexpr (L != Level::portable) {  // which has no layers
    switch (layer.kind) {
      case Kind::convolve: return convolve<L>(layer, launch);
      case Kind::depthwise: return depthwise<L>(layer, launch);
      case Kind::attend:
      case Kind::unattend: return attention<L>(layer, launch);
      case Kind::pack: return pack<L>(layer, launch);
      case Kind::weight_gradient: return weight_gradient<L>(layer, launch);
      default: return pointwise<L>(layer, launch);
    }
  }
}

// Where one of a layer's maps lies in a run, and its shape. Offsets and strides are in bytes.
// Weights and statistics are plain floats, and leave the shape at zero.
struct Operand {
  int64_t base;    // which of the run's base addresses it starts from
  int64_t slot;    // the room before its buffer, which it skips for each image there is room for
  int64_t offset;  // from there to its first value
  int64_t height, width;
  int64_t channels;  // a multiple of 16
  int64_t image_stride, row_stride, column_stride;
};

class Program {
 public:
  // Base 0 is null, for absolute addresses. Base 1 is scratch, with room for a piece for each team.
  // The others have room for the batch.
  static constexpr int64_t kScratch = 1;

  Program(int level, bool bf16) : level_(Level(level)), bf16_(bf16) {}

  void append(const std::string& kind, const std::map<std::string, Operand>& operands,
              py::dict settings) {
    Step step{};
    Layer& layer = step.layer;
    layer.kind = kKinds.at(kind);
    for (const auto& [name, operand] : operands) {
      layer.*kMaps.at(name) = {.height = operand.height,
                               .width = operand.width,
                               .channels = operand.channels,
                               .n = operand.image_stride,
                               .y = operand.row_stride,
                               .x = operand.column_stride};
      step.links.push_back({kMaps.at(name), operand.base, operand.slot, operand.offset});
    }
    const auto set = [&]<class T>(const char* name, T& field) {
      if (settings.contains(name)) field = settings[name].cast<T>();
    };
    set("kernel", layer.kernel), set("stride", layer.stride), set("padding", layer.padding);
    set("dilation", layer.dilation), set("outputs", layer.outputs), set("inputs", layer.inputs);
    set("weight_strides", layer.weight_strides), set("bit_gate", layer.bit_gate);
    set("group", layer.group), set("heads", layer.heads), set("queries", layer.queries);
    set("keys", layer.keys), set("biases", layer.biases), set("factor", layer.factor);
    set("leak", layer.leak);
    if (settings.contains("activation"))
      layer.activation = kActivations.at(settings["activation"].cast<std::string>());
    set("average", layer.average), set("winograd", layer.winograd);
    set("eps", layer.eps), set("momentum", layer.momentum);
    set("when", step.when), set("given", step.given);
    steps_.push_back(step);
  }

  // Takes `piece` images at a time through every layer. The threads work as one team, or each as
  // its own, on its own images and with its own `scratch` bytes.
  void run(const std::vector<uintptr_t>& bases, int64_t images, int64_t piece, int64_t scratch,
           int teams, int threads) const {
    parallel_for(teams, teams, [&](int64_t team, int64_t) {
      const int64_t end = images * (team + 1) / teams;
      for (int64_t first = images * team / teams; first < end; first += piece) {
        const Launch launch{std::min(piece, end - first), bf16_, threads / teams};
        for (const Step& step : steps_) {
          if ((bases.at(step.when) != 0) != step.given) continue;
          Layer layer = step.layer;
          for (const Link& link : step.links) {
            Map& map = layer.*link.map;
            const int64_t skip = link.base == kScratch ? team * scratch + piece * link.slot
                                                       : first * map.n + images * link.slot;
            map.data = reinterpret_cast<char*>(bases.at(link.base) + skip + link.offset);
          }
          if (level_ == Level::avx512)
            run_layer<built(Level::avx512)>(layer, launch);
          else
            run_layer<built(Level::avx2)>(layer, launch);
        }
      }
    });
  }

 private:
  struct Link {
    Map Layer::* map;
    int64_t base, slot, offset;
  };
  struct Step {
    Layer layer;
    std::vector<Link> links;
    int64_t when = 0;    // a base: the step runs only if that is null,
    bool given = false;  // or with this, only if it is not
  };

  Level level_;
  bool bf16_;
  std::vector<Step> steps_;
};

// Whether the layers run here, and use the widest arithmetic that torch's own would.
bool has_layers([[maybe_unused]] bool bf16) {
#ifdef __x86_64__
  static const bool amx = [] {
    unsigned a, b, c, d;
    return __get_cpuid_count(7, 0, &a, &b, &c, &d) && (d >> 22 & 1);
  }();
  if (bf16) return active_level() == Level::avx512 && __builtin_cpu_supports("avx512bf16") && !amx;
  const bool early_avx512 =
      __builtin_cpu_supports("avx512f") && !__builtin_cpu_supports("avx512vbmi2");
  return active_level() != Level::portable && !early_avx512;
#else
  return false;
#endif
}

}  // namespace

void bind_layers(py::module_& module) {
  using namespace py::literals;
  module.def("has_layers", &has_layers);
  py::class_<Operand>(module, "Operand")
      .def(py::init<int64_t, int64_t, int64_t, int64_t, int64_t, int64_t, int64_t, int64_t,
                    int64_t>(),
           py::kw_only(), "base"_a, "slot"_a = 0, "offset"_a, "height"_a = 0, "width"_a = 0,
           "channels"_a = 0, "image_stride"_a = 0, "row_stride"_a = 0, "column_stride"_a = 0);
  py::class_<Program>(module, "Program")
      .def(py::init<int, bool>())
      .def("append", &Program::append)
      .def("run", &Program::run, py::call_guard<py::gil_scoped_release>());
}

}  // namespace advfast
