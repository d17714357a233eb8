// Entry points of the fused ops. The references in advfast/ops are their specification.
#pragma once

#include "level.h"
#include "tensor.h"

namespace advfast {

struct Smoothing {
  float side, centre;  // taps of the separable 3×3 kernel; a side of 0 means no smoothing
  bool channels_last;  // the layout of the dense arrays, `out` and `held`; only for RGB
};

template <Level>
void smooth_project(Shape, Smoothing, Batch candidate, Batch clean, float eps, bool delta,
                    float* out, uint8_t* held, int threads);

template <Level>
void smooth_project_backward(Shape, Smoothing, Batch grad, const uint8_t* held, float* out,
                             int threads);

// Stacks planar RGB images of floats or bytes, at these addresses, as one channels-last batch.
template <Level>
void interleave(const uintptr_t* images, int64_t count, int64_t pixels, bool floats, void* out,
                int threads);

struct Logits {
  const void* data;
  bool bf16;
  int64_t rows, classes, row_stride, class_stride;
};

enum class Reduction { none, mean, sum };

// Targets must be in range. A stride of 0 gives every row the same one.
template <Level>
void cosine_loss(Logits, const int64_t* targets, int64_t target_stride, Reduction, float* loss,
                 float* grad, int threads);

// Dense rows, with one `step` and `momentum` for each.
struct Ascent {
  const float *images, *previous, *grad, *clean, *step, *momentum;
  float* out;
};

template <Level>
void projected_step(Ascent, int64_t rows, int64_t values, float eps, bool l2, int threads);

// Dense matrices, with a row for each of the result's rows, and for each of its columns.
struct Resampling {
  const float *rows, *columns;
  int64_t height, width;
};

// Each line of `images` is dense floats, channels-last, and so is all of `out`.
template <Level>
void resample(Shape, Batch images, Resampling, float* out, int threads);

// One row of `params`.
struct ViewParams {
  float flip, brightness, contrast, saturation, hue, grey, turns, top, left, height, width;
};

// Normalisation as x * scale + shift, with a value for each channel.
struct Affine {
  const float *scale, *shift;
};

// RGB images have a grey mean each. Others have a row of means for each channel.
template <Level>
void sic_views(Shape, Batch images, const ViewParams*, Affine, Batch out, float* grey_means,
               int threads);

template <Level>
void sic_views_backward(Shape, Batch grad, Batch images, const ViewParams*,
                        const float* grey_means, Affine, Batch out, int threads);

}  // namespace advfast
