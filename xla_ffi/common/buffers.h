// Reads and checks the grid of a custom call, before any kernel sees it.
#pragma once

#include "common/call.h"

namespace jax_dcn {

class Buffers : public Call {
 public:
  Buffers(ffi::RemainingArgs args, ffi::RemainingRets rets, ffi::Dictionary attributes,
          const Vocabulary& known)
      : Call(args, rets, attributes, known,
             "out taps strides pad_low dilation levels borders open_border normalized nearest") {
    read_grid();
  }

  Grid grid{};
  int32_t images, channels, groups, rows;  // `rows` counts the output positions in "offsets".
  Shape x_shape;

  // The shapes of fields that share no group or tap.
  Shape offsets_shape() const { return {rows, groups, grid.taps, grid.rank}; }
  Shape mask_shape() const { return {rows, groups, grid.taps}; }

  // For each part and axis, the pixels by which all taps are moved. Null if they are not.
  const int32_t* origins() const { return optional<int32_t>("origin", ffi::S32, {grid.rank}); }

 private:
  void read_grid() {
    const size_t rank = attribute<Integers>("taps").size();
    require(rank >= 1 && rank <= kMaxRank, "taps must have 1, 2 or 3 entries");
    grid.rank = static_cast<int>(rank);
    // A call with no "levels" has one, which is the spatial axes of x.
    const bool flat = has_attribute("levels");
    x_shape = read_parts(flat ? 3 : rank + 2);
    images = index_product({x_shape.front()});
    channels = index_product({x_shape.back()});
    const Shape offsets = shape("offsets", 4);
    rows = index_product({offsets[0]});
    groups = index_product({std::max(offsets[1], has("mask") ? shape("mask", 3)[1] : 1)});
    require(channels % groups == 0, "the offset groups do not divide the channels");
    grid.normalized = attribute<bool>("normalized", false);
    grid.nearest = attribute<bool>("nearest", false);

    const int32_t window = read_axes();
    Shape levels(x_shape.begin() + 1, x_shape.end() - 1);
    levels.push_back(grid.taps);
    if (flat) {
      const auto given = attribute<Integers>("levels");
      levels.assign(given.begin(), given.end());
    }
    read_levels(levels);
    require(!flat || grid.pixels == x_shape[1], "the levels do not add up to the pixels of x");

    const int64_t positions = attribute<int64_t>("image_positions", flat ? rows / images : window);
    require(positions > 0 && positions % window == 0, "an image's positions do not fit out");
    grid.positions = index_product({positions});
    require(rows <= index_product({images, positions}),
            "offsets has more rows than there are output positions");
    if (window == 1) {  // Points then make one long line, which is quicker to walk.
      grid.axes[rank - 1].out = grid.positions;
      grid.axes[rank - 1].stride = 0;
    }
  }

  // Returns the number of positions in "out".
  int32_t read_axes() {
    int32_t window = grid.taps = 1;
    require(!has_attribute("open_border") || !has_attribute("borders"), "borders is given twice");
    for (int i = 0; i < grid.rank; ++i) {
      const auto entry = [&](std::string_view name, int64_t minimum, int64_t end = kMaxExtent) {
        const auto values = attribute<Integers>(name);
        require(values.size() == size_t(grid.rank) && values[i] >= minimum && values[i] < end,
                " is out of range", name);
        return static_cast<int32_t>(values[i]);
      };
      const int border = has_attribute("open_border") ? attribute<bool>("open_border")
                                                      : entry("borders", 0, int(Border::kWrap) + 1);
      Axis axis = {entry("out", 1),      entry("taps", 1),
                   entry("strides", 0),  entry("pad_low", 1 - kMaxExtent),
                   entry("dilation", 0), static_cast<Border>(border)};
      const int64_t reach =
          int64_t{axis.out - 1} * axis.stride + int64_t{axis.taps - 1} * axis.dilation;
      const int64_t room = kMaxExtent - 1 - std::max(reach, reach - axis.pad_low);
      require(room >= 0, "an axis exceeds the limit of 2^30 - 1");
      axis.last_origin = static_cast<int32_t>(room);
      grid.axes[i] = axis;
      window = index_product({window, axis.out});
      grid.taps = index_product({grid.taps, axis.taps});
    }
    return window;
  }

  // For each level: its sizes, and then its number of taps.
  void read_levels(const Shape& entries) {
    const size_t length = grid.rank + 1;
    grid.level_count = static_cast<int>(entries.size() / length);
    require(entries.size() % length == 0 && grid.level_count >= 1 && grid.level_count <= kMaxLevels,
            "levels has the wrong length");
    int64_t pixels = 0, bordered = 0, taps = 0;
    for (int index = 0; index < grid.level_count; ++index) {
      Level& level = grid.levels[index];
      const int64_t* entry = &entries[index * length];
      int32_t own = 1, own_bordered = 1;
      for (int axis = 0; axis < grid.rank; ++axis) {
        require(entry[axis] >= 1 && entry[axis] < kMaxExtent, "a level's size is out of range");
        level.sizes[axis] = static_cast<int32_t>(entry[axis]);
        own = index_product({own, entry[axis]});
        own_bordered = index_product({own_bordered, entry[axis] + 3});
      }
      require(entry[grid.rank] >= 0 && entry[grid.rank] <= grid.taps, "a level has too many taps");
      level.first_pixel = index_product({pixels});
      level.end_tap = index_product({taps += entry[grid.rank]});
      pixels += own;
      bordered += own_bordered;
    }
    require(taps == grid.taps, "the levels' taps do not add up");
    index_product({images, groups, bordered});
    grid.pixels = index_product({pixels});
  }
};

}  // namespace jax_dcn
