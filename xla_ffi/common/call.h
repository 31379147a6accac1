// Reads and checks the attributes and buffers of a custom call, before any kernel sees them.
//
// The attributes "operands" and "results" name the buffers in order, separated by spaces. Every
// buffer has the same leading axes, the *parts*, which are independent problems.
#pragma once

#include <algorithm>
#include <map>
#include <new>
#include <stdexcept>
#include <string>
#include <string_view>
#include <vector>

#include "common/geometry.h"
#include "xla/ffi/api/ffi.h"

namespace jax_dcn {

namespace ffi = xla::ffi;
using Shape = std::vector<int64_t>;

inline void require(bool condition, std::string_view message, std::string_view subject = "") {
  if (!condition) throw std::invalid_argument(std::string(subject).append(message));
}

// A product of non-negative sizes that must fit an int32.
inline int32_t index_product(const Shape& sizes) {
  int64_t product = 1;
  for (int64_t size : sizes) {
    require(size <= kMaxIndex && product * size <= kMaxIndex, "sizes exceed the limit of 2^31 - 1");
    product *= size;
  }
  return static_cast<int32_t>(product);
}

class Call {
 public:
  Call(ffi::RemainingArgs args, ffi::RemainingRets rets, ffi::Dictionary attributes)
      : attributes_(attributes) {
    name_buffers("operands", args.size(), [&](size_t i) { return checked(args.get<Buffer>(i)); });
    name_buffers("results", rets.size(), [&](size_t i) { return *checked(rets.get<Buffer>(i)); });
    read_geometry();
  }

  Geometry geometry{};
  int64_t parts = 1;
  int32_t images, channels, groups, rows;  // `rows` counts the output positions in "offsets".

  template <class T>
  T attribute(std::string_view name) const {
    auto value = attributes_.get<T>(name);
    require(value.has_value(), " is missing or has the wrong type", name);
    return *value;
  }

  bool has(const std::string& name) const { return buffers_.count(name); }
  ffi::DataType dtype(const std::string& name) const { return buffer(name).element_type(); }

  // The shape of one part, which must have `rank` axes, none of them empty.
  Shape shape(const std::string& name, size_t rank) const {
    const auto all = buffer(name).dimensions();
    require(all.size() == leading_.size() + rank &&
                std::equal(leading_.begin(), leading_.end(), all.begin()),
            " has the wrong rank or leading axes", name);
    require(buffer(name).element_count() > 0, " is empty", name);
    return Shape(all.begin() + leading_.size(), all.end());
  }

  template <class T = void>
  T* data(const std::string& name, ffi::DataType type, const Shape& expected) const {
    require(shape(name, expected.size()) == expected, " has an inconsistent shape", name);
    require(dtype(name) == type, " has an inconsistent dtype", name);
    return static_cast<T*>(buffer(name).untyped_data());
  }

  Shape x_shape() const { return shape("x", geometry.rank + 2); }
  Shape offsets_shape() const { return {rows, groups, geometry.taps, geometry.rank}; }
  Shape mask_shape() const { return {rows, groups, geometry.taps}; }

 private:
  using Buffer = ffi::AnyBuffer;

  template <class T>
  static T checked(ffi::ErrorOr<T> value) {
    require(value.has_value(), "an argument is not a buffer");
    return *value;
  }

  const Buffer& buffer(const std::string& name) const {
    require(has(name), " is missing", name);
    return buffers_.at(name);
  }

  template <class Get>
  void name_buffers(std::string_view key, size_t count, Get get) {
    auto names = attribute<std::string_view>(key);
    for (size_t i = 0; i < count; ++i) {
      const auto name = names.substr(0, names.find(' '));
      require(!name.empty() && buffers_.emplace(name, get(i)).second,
              " does not name each buffer once", key);
      names.remove_prefix(std::min(names.size(), name.size() + 1));
    }
    require(names.empty(), " names more buffers than there are", key);
  }

  void read_geometry() {
    const size_t rank = attribute<ffi::Span<const int64_t>>("taps").size();
    require(rank >= 1 && rank <= kMaxRank, "taps must have 1, 2 or 3 entries");
    const auto all = buffer("x").dimensions();
    require(all.size() >= rank + 2, "x has too few axes");
    leading_.assign(all.begin(), all.end() - rank - 2);
    for (int64_t size : leading_) parts *= size;
    geometry.rank = static_cast<int>(rank);
    geometry.open_border = attribute<bool>("open_border");

    const Shape x = x_shape(), offsets = shape("offsets", 4);
    images = index_product({x.front()});
    channels = index_product({x.back()});
    rows = index_product({offsets[0]});
    groups = index_product({offsets[1]});
    require(channels % groups == 0, "the offset groups do not divide the channels");

    geometry.pixels = geometry.positions = geometry.taps = 1;
    int32_t bordered = index_product({images, groups});
    for (size_t i = 0; i < rank; ++i) {
      const auto entry = [&](std::string_view name, int64_t minimum) {
        const auto values = attribute<ffi::Span<const int64_t>>(name);
        require(values.size() == rank && values[i] >= minimum && values[i] < kMaxExtent,
                " is out of range", name);
        return static_cast<int32_t>(values[i]);
      };
      const Axis axis = {index_product({x[i + 1]}),
                         entry("out", 1),
                         entry("taps", 1),
                         entry("strides", 1),
                         entry("pad_low", 1 - kMaxExtent),
                         entry("dilation", 1)};
      const int64_t reach =
          int64_t{axis.out - 1} * axis.stride + int64_t{axis.taps - 1} * axis.dilation;
      require(axis.size < kMaxExtent && std::max(reach, reach - axis.pad_low) < kMaxExtent,
              "an axis exceeds the limit of 2^30 - 1");
      geometry.axes[i] = axis;
      geometry.pixels = index_product({geometry.pixels, axis.size});
      geometry.positions = index_product({geometry.positions, axis.out});
      geometry.taps = index_product({geometry.taps, axis.taps});
      bordered = index_product({bordered, axis.size + 3});
    }
    require(rows <= index_product({images, geometry.positions}),
            "offsets has more rows than there are output positions");
  }

  ffi::Dictionary attributes_;
  std::map<std::string, Buffer> buffers_;
  Shape leading_;
};

// No exception may cross into XLA.
template <class Body>
ffi::Error guarded(Body&& body) {
  try {
    body();
    return ffi::Error::Success();
  } catch (const std::invalid_argument& error) {
    return ffi::Error::InvalidArgument(std::string("jax_dcn: ") + error.what());
  } catch (const std::bad_alloc&) {
    return ffi::Error(ffi::ErrorCode::kResourceExhausted,
                      "jax_dcn: out of memory; try a smaller input or workspace_bytes");
  } catch (const std::exception& error) {
    return ffi::Error::Internal(std::string("jax_dcn: ") + error.what());
  }
}

}  // namespace jax_dcn
