// The two custom calls of a reproducible gradient of x.

#include "cuda/launch.cuh"
#include "cuda/ordered.cuh"

namespace jax_dcn::cuda {
namespace {

Numbering number_cells(const Buffers& call) {
  const Grid& grid = call.grid;
  Numbering numbering{{2, 2, 2}, {}, 0, 1, 0};
  for (int level = 0; level < grid.level_count; ++level) {
    int32_t blocks = 1;
    for (int axis = 0; axis < grid.rank; ++axis) {
      const int32_t size = grid.levels[level].sizes[axis];
      if (size % 2 && grid.axes[axis].border == Border::kWrap) numbering.axis_colours[axis] = 3;
      blocks *= (size + 1) / 2;
    }
    numbering.first_blocks[level] = numbering.blocks;
    numbering.blocks += blocks;
  }
  for (int axis = 0; axis < grid.rank; ++axis) numbering.colours *= numbering.axis_colours[axis];
  numbering.per_colour = index_product({call.images, call.groups, numbering.blocks});
  index_product({numbering.colours, numbering.per_colour});
  return numbering;
}

struct CellsCall {
  static constexpr Vocabulary kKnown = {"image_positions",
                                        "x start origin offsets mask offsets_tangent", "cells"};

  template <class T>
  static void run(Launcher& on) {
    int32_t* cells = on.call.data<int32_t>("cells", ffi::S32, {on.tile.samples});
    with_rank(on.call.grid.rank, [&](auto rank) {
      on.queue.launch<cells_kernel<decltype(rank)::value, Wide<T>>>(
          on.tile.samples, on.tile.parts, on.tile, number_cells(on.call), cells);
    });
  }
};

struct GatherCall {
  static constexpr Vocabulary kKnown = {
      "image_positions",
      "x start origin offsets mask offsets_tangent cells order cotangent x_total",
      "x_gradient span_sums"};

  template <class T>
  static void run(Launcher& on) {
    const Buffers& call = on.call;
    const uint32_t samples = on.tile.samples, spans = (samples + kSpan - 1) / kSpan;
    const Shape span_shape = {spans, 1 << call.grid.rank, on.tile.width};
    Sorted<T> sorted{call.data<int32_t>("cells", ffi::S32, {samples}),
                     call.data<int32_t>("order", ffi::S32, {samples}),
                     on.channels<Wide<T>>("span_sums", span_shape), spans, 0};
    const auto cotangent = on.columns<const T>("cotangent", true);
    const Numbering numbering = number_cells(call);
    Wide<T>* x_gradient = on.running_x_gradient<Wide<T>>();
    with_teams<T>(
        on.tile.width, on.moves_whole(kVectorBytes / sizeof(T)), [&](auto count, int team_bits) {
          sorted.team_bits = team_bits;
          with_rank(call.grid.rank, [&](auto rank) {
            constexpr int kRank = decltype(rank)::value, kCount = decltype(count)::value;
            on.queue.launch<spans_kernel<T, kRank, kCount>>(int64_t{spans} << team_bits, call.parts,
                                                            on.tile, sorted, cotangent);
            const int64_t runs =
                samples / kRun / numbering.colours + 1;  // If the colours are even.
            for (int colour = 0; colour < numbering.colours; ++colour) {
              on.queue.launch<gather_kernel<T, kRank, kCount>>(
                  runs << team_bits, call.parts, on.tile, sorted, cotangent,
                  colour * numbering.per_colour, (colour + 1) * numbering.per_colour, x_gradient);
            }
          });
        });
  }
};

}  // namespace
}  // namespace jax_dcn::cuda

JAX_DCN_CUDA_HANDLER(jax_dcn_cuda_cells_v1, on_tile<jax_dcn::cuda::CellsCall>);
JAX_DCN_CUDA_HANDLER(jax_dcn_cuda_gather_v1, on_tile<jax_dcn::cuda::GatherCall>);
