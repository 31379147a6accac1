// Stands in for the toolkit's header in the host build.
#pragma once

#include <cstdint>
#include <cstring>

struct __nv_bfloat16 {
  uint16_t bits;
  __nv_bfloat16() = default;

  explicit __nv_bfloat16(float wide) {
    uint32_t all;
    memcpy(&all, &wide, sizeof all);
    const uint32_t to_nearest_even = 0x7fff + ((all >> 16) & 1);
    bits = wide != wide ? 0x7fff : (all + to_nearest_even) >> 16;
  }

  explicit operator float() const {
    const uint32_t all = uint32_t{bits} << 16;
    float wide;
    memcpy(&wide, &all, sizeof wide);
    return wide;
  }
};
