// Tensors cross as addresses and strides: a buffer export would cost more than a small kernel.
#include "ops/ops.h"

#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#include "pages.h"

namespace py = pybind11;

namespace advfast {
namespace {

using Address = uintptr_t;
using Strided = std::tuple<Address, bool, std::array<int64_t, 4>>;
using Size = std::array<int64_t, 4>;
using Pair = std::array<int64_t, 2>;
using Values = std::vector<float>;

template <class T>
T* at(Address address) {
  return reinterpret_cast<T*>(address);
}

Shape shape(const Size& size) { return {size[0], size[1], size[2], size[3]}; }

Batch batch(const Strided& tensor) {
  const auto& [address, bf16, strides] = tensor;
  return {at<void>(address), bf16, strides[0], strides[1], strides[2], strides[3]};
}

}  // namespace

void bind_ops(py::module_& module) {
  const py::call_guard<py::gil_scoped_release> no_gil;

  module.def("use_huge_pages",
             [](Address address, size_t bytes) { use_huge_pages(address, bytes); });

  module.def(
      "smooth_project",
      [](Size size, float side, float centre, bool channels_last, Strided candidate, Strided clean,
         float eps, bool delta, Address out, Address held, int threads) {
        ADVFAST_DISPATCH(smooth_project)(shape(size), {side, centre, channels_last},
                                         batch(candidate), batch(clean), eps, delta,
                                         at<float>(out), at<uint8_t>(held), threads);
      },
      no_gil);

  module.def(
      "smooth_project_backward",
      [](Size size, float side, float centre, bool channels_last, Strided grad, Address held,
         Address out, int threads) {
        ADVFAST_DISPATCH(smooth_project_backward)(shape(size), {side, centre, channels_last},
                                                  batch(grad), at<uint8_t>(held), at<float>(out),
                                                  threads);
      },
      no_gil);

  module.def(
      "interleave",
      [](std::vector<Address> images, int64_t pixels, bool floats, Address out, int threads) {
        ADVFAST_DISPATCH(interleave)(images.data(), images.size(), pixels, floats, at<void>(out),
                                     threads);
      },
      no_gil);

  // `targets` is 0 where every row has `target`. Returns false for a target out of range.
  module.def(
      "cosine_loss",
      [](Address logits, bool bf16, Pair size, Pair strides, Address targets, int64_t target_stride,
         int64_t target, int reduction, Address loss, Address grad, int threads) {
        const int64_t* wanted = targets ? at<int64_t>(targets) : &target;
        for (int64_t row = 0; row < size[0]; ++row)
          if (uint64_t(wanted[row * target_stride]) >= uint64_t(size[1])) return false;
        ADVFAST_DISPATCH(cosine_loss)(
            {at<void>(logits), bf16, size[0], size[1], strides[0], strides[1]}, wanted,
            target_stride, Reduction(reduction), at<float>(loss), at<float>(grad), threads);
        return true;
      },
      no_gil);

  module.def(
      "projected_step",
      [](Pair size, std::array<Address, 7> tensors, float eps, bool l2, int threads) {
        const auto of = [&](int place) { return at<float>(tensors[place]); };
        ADVFAST_DISPATCH(projected_step)({of(0), of(1), of(2), of(3), of(4), of(5), of(6)},
                                         size[0], size[1], eps, l2, threads);
      },
      no_gil);

  module.def(
      "resample",
      [](Size size, Strided images, Address rows, Address columns, Pair to, Address out,
         int threads) {
        ADVFAST_DISPATCH(resample)(shape(size), batch(images),
                                   {at<float>(rows), at<float>(columns), to[0], to[1]},
                                   at<float>(out), threads);
      },
      no_gil);

  module.def(
      "sic_views",
      [](Size size, Strided images, Address params, Values scale, Values shift, Strided out,
         Address grey_means, int threads) {
        ADVFAST_DISPATCH(sic_views)(shape(size), batch(images), at<ViewParams>(params),
                                    {scale.data(), shift.data()}, batch(out),
                                    at<float>(grey_means), threads);
      },
      no_gil);

  module.def(
      "sic_views_backward",
      [](Size size, Strided grad, Strided images, Address params, Address grey_means, Values scale,
         Strided out, int threads) {
        ADVFAST_DISPATCH(sic_views_backward)(shape(size), batch(grad), batch(images),
                                             at<ViewParams>(params), at<float>(grey_means),
                                             {scale.data(), nullptr}, batch(out), threads);
      },
      no_gil);
}

}  // namespace advfast
