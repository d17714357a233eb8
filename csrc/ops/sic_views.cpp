// Images go one at a time, in bands of rows that stay in the L1 cache. Contrast needs a mean over
// the whole image, so each direction makes two passes around one image of scratch.
#include <numeric>

#include "ops/crop.h"
#include "parallel.h"

namespace advfast {
namespace {

constexpr int64_t kBand = 8;
constexpr float kOnes[3] = {1, 1, 1}, kZeros[3] = {};

template <int K>
struct Scratch {
  Planar<K> band, other, spare;
};

// What one thread, or one team when images are few, needs for an image.
template <int K>
class Worker {
 public:
  Worker(Shape shape, int threads)
      : shape_(shape),
        threads_(threads),
        image_(shape.height, shape.width),
        sums_((shape.height + kBand - 1) / kBand),
        scratch_(threads, PlanarBuffer<K>(3 * kBand + 2, shape.width)) {}

  Planar<K> image() { return image_.rows(); }

  // Runs body(first row, rows, scratch) on every band, and adds the results up in a fixed order.
  template <class Body>
  double over_bands(Body body) {
    const int64_t bands = sums_.size();
    parallel_for(threads_, threads_, [&](int64_t part, int64_t) {
      const auto rows = scratch_[part].rows();
      for (int64_t i = bands * part / threads_; i < bands * (part + 1) / threads_; ++i)
        sums_[i] = body(i * kBand, std::min(kBand, shape_.height - i * kBand),
                        Scratch<K>{rows, rows.from(kBand), rows.from(2 * kBand)});
    });
    return std::accumulate(sums_.begin(), sums_.end(), 0.0);
  }

 private:
  Shape shape_;
  int threads_;
  PlanarBuffer<K> image_;
  std::vector<float> sums_;
  std::vector<PlanarBuffer<K>> scratch_;
};

template <int K, class Body>
void over_images(Shape shape, int threads, Body body) {
  threads = std::min<int64_t>(threads, 1 + shape.count * shape.height * shape.width / 8192);
  const bool few = shape.count < threads;
  parallel_for(shape.count, few ? 1 : threads, [&](int64_t begin, int64_t end) {
    Worker<K> worker(shape, few ? threads : 1);
    for (int64_t index = begin; index < end; ++index) body(index, worker);
  });
}

int turns(const ViewParams& p, Shape shape) {
  if (p.turns == 2) return 2;
  return shape.height == shape.width && (p.turns == 1 || p.turns == 3) ? int(p.turns) : 0;
}

template <class T, int K>
void forward(Shape shape, Batch images, const ViewParams* params, Affine affine, Batch out,
             float* grey_means, int threads) {
  over_images<K>(shape, threads, [&](int64_t index, Worker<K>& worker) {
    const ViewParams p = params[index];
    const auto source = images.image<const float>(index);
    const auto turned = source.turned(turns(p, shape), shape.height, shape.width);
    const Crop crop(p, shape);
    const auto bright = worker.image();

    const double total = worker.over_bands([&](int64_t first, int64_t rows, Scratch<K> s) {
      load_rows(source, first, rows, s.band);
      store_rows(s.band, affine, out.image<T>(index), first, rows);
      crop.read(source, first, rows, s.band, s.spare);
      Floats grey{};
      for (int64_t y = 0; y < rows; ++y) {
        s.band.clear_padding(y);
        for (int64_t x = 0; x < bright.pitch; x += kLanes) {
          const auto pixel = s.band.get(y, x);
          const auto lit = each<K>([&](int c) { return clamp01(p.brightness * pixel[c]); });
          bright.set(first + y, x, lit);
          grey += luma(lit);
        }
      }
      return sum(grey);
    });
    grey_means[index] = total / (shape.height * shape.width);

    worker.over_bands([&](int64_t first, int64_t rows, Scratch<K> s) {
      const Colour colour(p, grey_means[index]);
      for (int64_t y = 0; y < rows; ++y)
        for (int64_t x = 0; x < bright.pitch; x += kLanes)
          s.band.set(y, x, colour.forward(bright.get(first + y, x)));
      store_rows(s.band, affine, out.image<T>(shape.count + index), first, rows);
      load_rows(turned, first, rows, s.band);
      store_rows(s.band, affine, out.image<T>(2 * shape.count + index), first, rows);
      return 0.f;
    });
  });
}

template <class T, int K>
void backward(Shape shape, Batch grad, Batch images, const ViewParams* params,
              const float* grey_means, Affine affine, Batch out, int threads) {
  over_images<K>(shape, threads, [&](int64_t index, Worker<K>& worker) {
    const ViewParams p = params[index];
    const auto unturned = grad.image<const T>(2 * shape.count + index)
                              .turned((4 - turns(p, shape)) % 4, shape.height, shape.width);
    const Crop crop(p, shape);
    const auto scale = each<K>([&](int c) { return splat(affine.scale[c]); });
    // The gradient at the contrast blend. Its lowest bit says whether brightness lets it pass.
    const auto partial = worker.image();

    const double total = worker.over_bands([&](int64_t first, int64_t rows, Scratch<K> s) {
      crop.read(images.image<const float>(index), first, rows, s.band, s.spare);
      load_rows(grad.image<const T>(shape.count + index), first, rows, s.other);
      const Colour colour(p, grey_means[index]);
      Floats by_mean{};
      for (int64_t y = 0; y < rows; ++y) {
        s.band.clear_padding(y);
        s.other.clear_padding(y);
        for (int64_t x = 0; x < partial.pitch; x += kLanes) {
          const auto pixel = s.band.get(y, x), outer = s.other.get(y, x);
          const auto lit = each<K>([&](int c) { return p.brightness * pixel[c]; });
          const auto inner = colour.backward(
              Colour::clamped(lit), each<K>([&](int c) { return scale[c] * outer[c]; }));
          by_mean += added(inner);
          partial.set(first + y, x, each<K>([&](int c) {
                        return Floats((Mask(inner[c]) & ~1) | (unclamped(lit[c]) & 1));
                      }));
        }
      }
      return sum(by_mean);
    });

    const float by_mean = (1 - p.contrast) * total / (shape.height * shape.width);
    const auto by_cropped = [=](int64_t y, int64_t x) {
      const auto packed = partial.get(y, x);
      return each<K>([&](int c) {
        const Mask bits = Mask(packed[c]);
        const Floats value = p.brightness * (p.contrast * Floats(bits & ~1) + kLuma<K>[c] * by_mean);
        return Floats(Mask(value) & -(bits & 1));
      });
    };
    worker.over_bands([&](int64_t first, int64_t rows, Scratch<K> s) {
      load_rows(grad.image<const T>(index), first, rows, s.band);
      load_rows(unturned, first, rows, s.other);
      for (int64_t y = 0; y < rows; ++y) {
        for (int64_t x = 0; x < partial.pitch; x += kLanes) {
          const auto plain = s.band.get(y, x), spatial = s.other.get(y, x);
          s.band.set(y, x, each<K>([&](int c) { return scale[c] * (plain[c] + spatial[c]); }));
        }
        crop.add_adjoint(by_cropped, first + y, s.band.from(y), s.spare);
      }
      store_rows(s.band, {kOnes, kZeros}, out.image<float>(index), first, rows);
      return 0.f;
    });
  });
}

}  // namespace

template <>
void sic_views<kLevel>(Shape shape, Batch images, const ViewParams* params, Affine affine,
                       Batch out, float* grey_means, int threads) {
  if (shape.channels == 3)
    return (out.bf16 ? forward<Bf16, 3> : forward<float, 3>)(shape, images, params, affine, out,
                                                             grey_means, threads);
  for (int64_t c = 0; c < shape.channels; ++c)
    (out.bf16 ? forward<Bf16, 1> : forward<float, 1>)(
        shape, images.channel(c), params, {affine.scale + c, affine.shift + c}, out.channel(c),
        grey_means + c * shape.count, threads);
}

template <>
void sic_views_backward<kLevel>(Shape shape, Batch grad, Batch images, const ViewParams* params,
                                const float* grey_means, Affine affine, Batch out, int threads) {
  if (shape.channels == 3)
    return (grad.bf16 ? backward<Bf16, 3> : backward<float, 3>)(shape, grad, images, params,
                                                                grey_means, affine, out, threads);
  for (int64_t c = 0; c < shape.channels; ++c)
    (grad.bf16 ? backward<Bf16, 1> : backward<float, 1>)(
        shape, grad.channel(c), images.channel(c), params, grey_means + c * shape.count,
        {affine.scale + c, nullptr}, out.channel(c), threads);
}

}  // namespace advfast
