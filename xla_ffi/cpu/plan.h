// How one pass divides its work. `planner.h` makes a plan before any work starts, and a rehearsal
// shows it. A *row* is an output position.
#pragma once

#include <cstdint>

namespace jax_dcn::cpu {

struct Plan {
  // A backward pass has one job for each range of the rows and each range of the channels.
  int64_t row_ranges = 1, channel_ranges = 1;
  // RoIAlign and cubic sampling instead have a task for each range of a gradient's lines.
  int64_t line_ranges = 1;
  // The size of the jobs' private sums (see jobs.h).
  int64_t private_bytes = 0;
  int64_t slab_images = 0;              // The images that are copied or cleared together.
  int64_t tile_rows = 0;                // The rows that a worker samples and multiplies at once.
  int64_t groups_located_together = 1;  // The offset groups whose samples are located together.
  bool reorders_rows = false;           // See row_order.h.
  bool has_planes = false;              // See planes.h.
};

}  // namespace jax_dcn::cpu
