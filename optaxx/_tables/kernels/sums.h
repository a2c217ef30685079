// Weighted sums of rows: the one loop behind pooling, merging and adding to a table.

#pragma once

#include <cstdint>

#include "arrays.h"
#include "lanes.h"

// For each run of ids, the sum of `weights[place] * source[ids[place]]` over its places.
template <typename T>
struct Sums {
  Table<const T> source;
  Ids ids;
  Factors weights;
  Runs runs;

  template <typename Buffer>
  Sums(Buffer source, Ints ids, Floats weights, Ints ends)
      : source(source), ids(ids), weights(weights), runs(ends, this->ids) {}

  bool fits() const { return weights.fits(ids.count); }
  int64_t bytes() const { return source.bytes_in(ids.count); }

  // Computes one run's sum, and calls `use(column, lanes)` on each part of it.
  template <typename Use>
  INLINE void compute(int64_t run, Use use) const {
    in_blocks<64>(runs.start(run), runs.end(run), 0, use);
  }

  // Sums as many blocks of `kColumns` as fit, and leaves the rest to smaller ones. A block of known
  // size stays in registers while the run's rows are added to it, whatever the table's width.
  template <int kColumns, typename Use>
  INLINE void in_blocks(int64_t start, int64_t end, int64_t column, Use use) const {
    constexpr int kLanes = std::min(kColumns, 8);
    constexpr int kVectors = kColumns / kLanes;
    for (; column + kColumns <= source.width; column += kColumns) {
      Lanes<kLanes> block[kVectors];
#pragma GCC unroll 8
      for (int v = 0; v < kVectors; ++v) block[v] = Lanes<kLanes>();

      for (int64_t place = start; place < end; ++place) {
        source.prefetch(ids.upcoming(place), column, kColumns);
        if (!source.has(ids[place])) continue;
        const T* row = source.row(ids[place]) + column;
        float weight = weights[place];
#pragma GCC unroll 8
        for (int v = 0; v < kVectors; ++v) {
          block[v].values += weight * Lanes<kLanes>::load(row + v * kLanes).values;
        }
      }

#pragma GCC unroll 8
      for (int v = 0; v < kVectors; ++v) use(column + v * kLanes, block[v]);
    }
    if constexpr (kColumns > 1) {
      if (column < source.width) in_blocks<kColumns / 2>(start, end, column, use);
    }
  }
};
