// Moves some rows of the offsets, the mask or their gradients to and from the tables of `Samples`.
#pragma once

#include "cpu/scratch.h"
#include "cpu/stored.h"

namespace jax_dcn::cpu::JAX_DCN_VARIANT {

// A table has `Components` numbers for every position and tap, even where the field shares them.
template <class T, int Components>
class Field {
 public:
  // A table has so many `groups`. If they are several, the field shares nothing.
  Field(FieldShape shape, int64_t taps, int64_t groups)
      : shape_(shape),
        taps_(taps),
        length_(groups * shape.taps * Components),
        step_(shape.size() * Components) {}

  // The rows' numbers in the field itself, or null if they are not consecutive there.
  const T* in_place(const T* field, Range rows, int64_t group) const {
    const bool fits = shape_.taps == taps_ && step_ == length_;
    return fits ? field + start(rows.first, group) : nullptr;
  }

  void get(T* to, const T* field, Range rows, int64_t group) const {
    if (!field) return;
    field += start(rows.first, group);
    const int64_t length = length_, step = step_;
    if (shape_.taps < taps_) {
      for (int64_t row = 0; row < rows.count; ++row) {
        for (int64_t tap = 0; tap < taps_; ++tap, to += Components) {
          std::copy_n(field + row * step, Components, to);
        }
      }
    } else if (step == length) {
      copy(to, field, rows.count * length);
    } else {
      copy_rows(to, length, field, step, rows.count, length);
    }
  }

  // Sums over what is shared, so a row's groups must come in order from `first_group`.
  void put(T* field, const T* from, Range rows, int64_t group, int64_t first_group) const {
    if (!field) return;
    field += start(rows.first, group);
    const int64_t length = length_, step = step_;
    const bool adds = shape_.groups == 1 && group > first_group;
    if (shape_.taps < taps_ || adds) {
      for (int64_t row = 0; row < rows.count; ++row, field += step) {
        if (!adds) std::fill_n(field, length, T(0));
        for (int64_t repeat = 0; repeat < taps_ / shape_.taps; ++repeat, from += length) {
          for (int64_t i = 0; i < length; ++i) field[i] += from[i];
        }
      }
    } else if (step == length) {
      copy(field, from, rows.count * length);
    } else {
      copy_rows(field, step, from, length, rows.count, length);
    }
  }

 private:
  int64_t start(int64_t row, int64_t group) const {
    return row * step_ + (shape_.groups > 1 ? group * shape_.taps * Components : 0);
  }

  FieldShape shape_;
  int64_t taps_, length_, step_;
};

}  // namespace jax_dcn::cpu::JAX_DCN_VARIANT
