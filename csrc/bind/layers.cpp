// A list of layers whose maps lie at offsets from base addresses, which each run supplies.
#include "layers.h"

#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#include <algorithm>
#include <map>
#include <string>
#include <vector>

#ifdef __x86_64__
#include <cpuid.h>
#endif

namespace py = pybind11;

namespace advfast {
namespace {

const std::map<std::string, Kind> kKinds = {
    {"scale", Kind::scale},
    {"pool", Kind::pool},
    {"unpool", Kind::unpool},
    {"reflect", Kind::reflect},
    {"unreflect", Kind::unreflect},
    {"normalise", Kind::normalise},
    {"denormalise", Kind::denormalise},
    {"correlate", Kind::correlate},
    {"pack", Kind::pack},
    {"weight_gradient", Kind::weight_gradient},
    {"bias_gradient", Kind::bias_gradient},
    {"pad", Kind::pad},
    {"widen", Kind::widen},
    {"narrow", Kind::narrow},
};

const std::map<std::string, Map Layer::*> kMaps = {
    {"source", &Layer::in},           {"out", &Layer::out},
    {"other", &Layer::other},         {"add", &Layer::add},
    {"gate", &Layer::gate},           {"signs", &Layer::signs},
    {"weight", &Layer::weight},       {"bias", &Layer::bias},
    {"moments", &Layer::moments},     {"mean", &Layer::mean},
    {"variance", &Layer::variance},   {"weight_grad", &Layer::weight_grad},
    {"bias_grad", &Layer::bias_grad},
};

template <Level L>
void run_layer(const Layer& layer, Launch launch) {
  switch (layer.kind) {
    case Kind::correlate: return correlate<L>(layer, launch);
    case Kind::pack: return pack<L>(layer, launch);
    case Kind::weight_gradient: return weight_gradient<L>(layer, launch);
    default: return pointwise<L>(layer, launch);
  }
}

class Program {
 public:
  // An address, and the bytes by which it moves on for each image already done.
  using Base = std::pair<uintptr_t, int64_t>;
  // The base's index, an offset for each image of a piece, a fixed one, and the rest of a Map.
  using Place = std::array<int64_t, 9>;

  Program(int level, bool bf16) : level_(Level(level)), bf16_(bf16) {}

  void append(const std::string& kind, const std::map<std::string, Place>& maps,
              py::dict settings) {
    Step step{};
    Layer& layer = step.layer;
    layer.kind = kKinds.at(kind);
    for (const auto& [name, place] : maps) {
      const auto [base, slot, offset, height, width, channels, n, y, x] = place;
      layer.*kMaps.at(name) = {nullptr, height, width, channels, n, y, x};
      step.links.push_back({kMaps.at(name), base, slot, offset});
    }
    const auto set = [&]<class T>(const char* name, T& field) {
      if (settings.contains(name)) field = settings[name].cast<T>();
    };
    set("kernel", layer.kernel), set("stride", layer.stride), set("padding", layer.padding);
    set("dilation", layer.dilation), set("outputs", layer.outputs), set("inputs", layer.inputs);
    set("weight_strides", layer.weight_strides), set("relu", layer.relu);
    set("average", layer.average), set("winograd", layer.winograd);
    set("eps", layer.eps), set("momentum", layer.momentum);
    steps_.push_back(step);
  }

  // Takes `piece` images at a time through every layer.
  void run(const std::vector<Base>& bases, int64_t images, int64_t piece, int threads) const {
    for (int64_t first = 0; first < images; first += piece) {
      [[maybe_unused]] const Launch launch{std::min(piece, images - first), bf16_, threads};
      for (const Step& step : steps_) {
        Layer layer = step.layer;
        for (const Link& link : step.links) {
          const auto [address, advance] = bases.at(link.base);
          (layer.*link.map).data = reinterpret_cast<char*>(address + first * advance +
                                                           launch.images * link.slot + link.offset);
        }
#ifdef __x86_64__
        (level_ == Level::avx512 ? run_layer<Level::avx512> : run_layer<Level::avx2>)(layer,
                                                                                      launch);
#endif
      }
    }
  }

 private:
  struct Link {
    Map Layer::* map;
    int64_t base, slot, offset;
  };
  struct Step {
    Layer layer;
    std::vector<Link> links;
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
  module.def("has_layers", &has_layers);
  py::class_<Program>(module, "Program")
      .def(py::init<int, bool>())
      .def("append", &Program::append)
      .def("run", &Program::run, py::call_guard<py::gil_scoped_release>());
}

}  // namespace advfast
