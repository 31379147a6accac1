// The interface between the handlers and the kernels, which are built once per instruction set.
#pragma once

#include "common/geometry.h"
#include "cpu/workers.h"

namespace jax_dcn::cpu {

enum class Operator { kSample, kAggregate, kDepthwise, kConv };

// One part of a call, already checked. It is a backward pass if it has a cotangent. A null mask is
// all ones, and a null gradient is not computed.
template <class T>
struct Problem {
  Geometry geometry;
  Operator op;
  int64_t images, channels, groups, features, feature_groups, workspace_bytes;
  const T *x, *offsets, *mask, *kernel, *cotangent;
  T *result, *x_gradient, *offsets_gradient, *mask_gradient, *kernel_gradient;
};

struct Kernels {
  void (*solve_float)(const Problem<float> &, const Workers &);
  void (*solve_double)(const Problem<double> &, const Workers &);
};

}  // namespace jax_dcn::cpu
