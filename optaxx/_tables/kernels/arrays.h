// Views of XLA's buffers. They check every id and every length, so no input leads out of bounds.

#pragma once

#include <algorithm>
#include <cstdint>

#include "lanes.h"
#include "xla/ffi/api/ffi.h"

namespace ffi = xla::ffi;

using Ints = ffi::Buffer<ffi::S32>;
using Floats = ffi::Buffer<ffi::F32>;

// An array as rows: its first `depth` axes count them, and the others make up their width.
template <typename T>
struct Table {
  T* data;
  int64_t rows;
  int64_t width;

  template <typename Buffer>
  explicit Table(const Buffer& buffer, int64_t depth = 1)
      : data(static_cast<T*>(buffer.untyped_data())) {
    auto shape = buffer.dimensions();
    bool has_those_axes = 1 <= depth && depth <= int64_t(shape.size());
    rows = has_those_axes ? 1 : 0;
    for (int64_t axis = 0; has_those_axes && axis < depth; ++axis) rows *= shape[axis];
    width = rows ? buffer.size_bytes() / sizeof(T) / rows : 0;
  }

  // Any other id is padding.
  bool has(int64_t id) const { return uint64_t(id) < uint64_t(rows); }

  T* row(int64_t id) const { return data + id * width; }

  // Reading a row from memory costs a cache line at least, however narrow it is.
  int64_t bytes_in(int64_t count) const { return count * std::max<int64_t>(width * sizeof(T), 64); }

  // Starts to bring some columns of a row into the cache.
  // Unless this is inlined at once, GCC finds that it has no effect, and removes every call.
  INLINE void prefetch(int64_t id, int64_t column, int64_t columns) const {
    const char* start = reinterpret_cast<const char*>(row(has(id) ? id : 0) + column);
    for (size_t byte = 0; byte < columns * sizeof(T); byte += 64) __builtin_prefetch(start + byte);
  }

  // The same for a whole row. The processor itself foresees the end of a wide one.
  INLINE void prefetch(int64_t id) const {
    if (has(id)) prefetch(id, 0, std::min<int64_t>(width, 512 / sizeof(T)));
  }
};

// A list of ids.
struct Ids {
  const int32_t* data;
  int64_t count;

  explicit Ids(const Ints& buffer) : data(buffer.typed_data()), count(buffer.element_count()) {}

  int32_t operator[](int64_t place) const { return data[place]; }

  // The id to prefetch while this one is in use, so that its row has come when its turn does.
  int32_t upcoming(int64_t place) const { return data[std::min(place + 32, count - 1)]; }
};

// A list that is cut into runs. Run `i` has the places from `ends[i - 1]` up to `ends[i]`.
struct Runs {
  const int32_t* ends;
  int64_t count;
  int64_t places;

  Runs(const Ints& buffer, const Ids& list)
      : ends(buffer.typed_data()), count(buffer.element_count()), places(list.count) {}

  int64_t start(int64_t run) const { return run == 0 ? 0 : end(run - 1); }
  int64_t end(int64_t run) const { return std::clamp<int64_t>(ends[run], 0, places); }
};

// A list of numbers to multiply by. A list of one number serves every place, and none means 1.
struct Factors {
  const float* data;
  int64_t count;

  explicit Factors(const Floats& buffer)
      : data(buffer.typed_data()), count(buffer.element_count()) {}

  bool fits(int64_t needed) const { return count <= 1 || count == needed; }
  float operator[](int64_t place) const { return count > 1 ? data[place] : count ? *data : 1.0f; }
};
