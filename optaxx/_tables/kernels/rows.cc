// The kernels. They group ids, and sum and move rows, and know no optimizer's formula.
//
// Each comment gives the result in NumPy's notation. An id that is not a row of its table is
// padding: it reads as zeros, and nothing is written for it. One thread computes each row of a
// result, in a fixed order, so the result is the same with any number of threads.

#include <cstdint>
#include <cstring>

#include "arrays.h"
#include "lanes.h"
#include "sorting.h"
#include "sums.h"
#include "threads.h"
#include "xla/ffi/api/ffi.h"

namespace {

using Array = ffi::AnyBuffer;
using ffi::Future;
using ffi::Result;
using ffi::ThreadPool;

constexpr int32_t kPadding = INT32_MAX;

// Calls `kernel` with a value of the C++ type that a table holds.
template <typename Kernel>
Future for_type_of(const Array& table, Kernel kernel) {
  switch (table.element_type()) {
    case ffi::F32:
      return kernel(float{});
    case ffi::F16:
      return kernel(Float16{});
    case ffi::BF16:
      return kernel(Bfloat16{});
    default:
      return refusal("The table must be float32, float16 or bfloat16.");
  }
}

// Regroups bags by id. `distinct` gets the ids below `bound`, in order, and then padding. Each has
// a run in `ends`, whose places in `bags` and `new_weights` say where the id was found:
//
//     ids [7 3 | 7]   ->   distinct [3 7 padding]    bags [0 | 0 1 | ]    ends [1 3 3]
ffi::Error group(Ints id_buffer, Floats weight_buffer, Ints bag_ends, int64_t bound,
                 Result<Ints> distinct, Result<Ints> ends, Result<Ints> bags,
                 Result<Floats> new_weights, Result<Ints> scratch) {
  Ids ids(id_buffer);
  Factors weights(weight_buffer);
  Runs runs(bag_ends, ids);
  int64_t room = distinct->element_count();
  bool fits = weights.fits(ids.count) && 0 < bound && bound <= kPadding && ids.count <= kPadding &&
              room >= std::min(ids.count, bound) && int64_t(ends->element_count()) == room &&
              bags->element_count() == id_buffer.element_count() &&
              int64_t(new_weights->element_count()) == (weights.count ? ids.count : 0) &&
              int64_t(scratch->element_count()) >= 5 * ids.count;
  if (!fits) return ffi::Error::InvalidArgument("The shapes given to group do not fit.");

  // Without weights, an entry needs only its bag, which spares the cache a list of them.
  bool has_weights = weights.count;
  int32_t* bag_at = scratch->typed_data();
  Entry* entries = reinterpret_cast<Entry*>(bag_at + ids.count);
  int64_t count = 0;
  for (int64_t bag = 0, place = 0; bag < runs.count; ++bag) {
    for (int64_t end = runs.end(bag); place < end; ++place) {
      if (has_weights) bag_at[place] = bag;
      entries[count] = {ids[place], int32_t(has_weights ? place : bag)};
      count += uint32_t(ids[place]) < bound;  // The next id overwrites padding.
    }
  }
  entries = sorted(entries, entries + ids.count, count, bound);

  int32_t* run_ids = distinct->typed_data();
  int32_t* run_ends = ends->typed_data();
  int32_t* sorted_bags = bags->typed_data();
  float* sorted_weights = new_weights->typed_data();
  int64_t found = 0;
  int32_t last_id = -1;
  for (int64_t place = 0; place < count; ++place) {
    Entry entry = entries[place];
    found += entry.id != last_id;
    last_id = entry.id;
    run_ids[found - 1] = entry.id;
    run_ends[found - 1] = place + 1;
    sorted_bags[place] = has_weights ? bag_at[entry.origin] : entry.origin;
    if (has_weights) sorted_weights[place] = weights[entry.origin];
  }
  std::fill(run_ids + found, run_ids + room, kPadding);
  std::fill(run_ends + found, run_ends + room, count);
  std::fill(sorted_bags + count, sorted_bags + ids.count, kPadding);
  if (has_weights) std::fill(sorted_weights + count, sorted_weights + ids.count, 0.0f);
  return ffi::Error::Success();
}

// out[run] = (weights[places, None] * table[ids[places]]).sum(0), over the places of the run.
Future pool(ThreadPool threads, Array table, Ints ids, Floats weights, Ints ends,
            Result<Floats> result) {
  return for_type_of(table, [&](auto type) {
    Sums<decltype(type)> sums(table, ids, weights, ends);
    Table<float> out(*result);
    if (!sums.fits() || out.rows != sums.runs.count || out.width != sums.source.width) {
      return refusal("The shapes given to pool do not fit.");
    }
    return in_parallel(threads, out.rows, sums.bytes(), [=](int64_t first, int64_t last) INLINE {
      for (int64_t run = first; run < last; ++run) {
        float* row = out.row(run);
        sums.compute(run, [=](int64_t column, const auto& sum) INLINE {
          sum.store(row + column);
        });
      }
    });
  });
}

// out = ((factors[:, None] * pool(values, ids, weights, ends)) ** 2).sum(1), with no sum stored.
Future squares(ThreadPool threads, Floats values, Ints ids, Floats weights, Ints ends,
               Floats factor_buffer, Result<Floats> result) {
  Sums<float> sums(values, ids, weights, ends);
  Factors factors(factor_buffer);
  int64_t count = sums.runs.count;
  if (!sums.fits() || !factors.fits(count) || int64_t(result->element_count()) != count) {
    return refusal("The shapes given to squares do not fit.");
  }
  float* out = result->typed_data();
  return in_parallel(threads, count, sums.bytes(), [=](int64_t first, int64_t last) INLINE {
    for (int64_t run = first; run < last; ++run) {
      float factor = factors[run];
      if (sums.runs.start(run) >= sums.runs.end(run)) {
        out[run] = (factor * 0.0f) * (factor * 0.0f);  // Zero, unless the factor is not finite.
        continue;
      }
      Total total;
      sums.compute(run, [&](int64_t, const auto& sum) INLINE {
        auto entries = factor * sum.values;
        total.add(entries * entries);
      });
      out[run] = total.value();
    }
  });
}

// table[rows] += factors[:, None] * pool(values, ids, weights, ends), with no sum stored.
// The rows must be distinct. Each entry is rounded once.
Future add(ThreadPool threads, Array old_table, Ints row_buffer, Floats values, Ints ids,
           Floats weights, Ints ends, Floats factor_buffer, int64_t depth, Result<Array> result) {
  return for_type_of(*result, [&](auto type) {
    Table<decltype(type)> table(*result, depth);
    Ids rows(row_buffer);
    Sums<float> sums(values, ids, weights, ends);
    Factors factors(factor_buffer);
    if (!sums.fits() || !factors.fits(rows.count) || rows.count != sums.runs.count ||
        table.width != sums.source.width || table.data != old_table.untyped_data()) {
      return refusal("The shapes given to add do not fit, or it does not work in place.");
    }
    return in_parallel(threads, rows.count, sums.bytes(), [=](int64_t first, int64_t last) INLINE {
      for (int64_t run = first; run < last; ++run) {
        table.prefetch(rows.upcoming(run));
        if (!table.has(rows[run])) continue;
        float factor = factors[run];
        auto* row = table.row(rows[run]);
        sums.compute(run, [=](int64_t column, const auto& sum) INLINE {
          auto entries = sum.load(row + column);
          entries.values += factor * sum.values;
          entries.store(row + column);
        });
      }
    });
  });
}

template <typename T>
INLINE inline float dot(const T* a, const float* b, int64_t width) {
  Total total;
  int64_t j = 0;
  for (; j + 8 <= width; j += 8) {
    total.add(Lanes<8>::load(a + j).values * Lanes<8>::load(b + j).values);
  }
  for (; j < width; ++j) total.add(Lanes<1>::load(a + j).values * Lanes<1>::load(b + j).values);
  return total.value();
}

// out[place] = table[ids[place]] @ values[run], for each place of each run.
// The runs must cover the ids.
Future dots(ThreadPool threads, Array table_buffer, Ints id_buffer, Ints ends, Floats value_buffer,
            Result<Floats> result) {
  return for_type_of(table_buffer, [&](auto type) {
    Table<const decltype(type)> table(table_buffer);
    Table<const float> values(value_buffer);
    Ids ids(id_buffer);
    Runs runs(ends, ids);
    if (values.rows != runs.count || values.width != table.width ||
        int64_t(result->element_count()) != ids.count) {
      return refusal("The shapes given to dots do not fit.");
    }
    float* out = result->typed_data();
    int64_t bytes = table.bytes_in(ids.count);
    return in_parallel(threads, runs.count, bytes, [=](int64_t first, int64_t last) INLINE {
      for (int64_t run = first; run < last; ++run) {
        const float* other = values.row(run);
        for (int64_t place = runs.start(run); place < runs.end(run); ++place) {
          table.prefetch(ids.upcoming(place));
          out[place] = table.has(ids[place]) ? dot(table.row(ids[place]), other, table.width) : 0;
        }
      }
    });
  });
}

// Copies a row. A call of `memcpy` would take longer, but one of a fixed size is inlined.
INLINE inline void copy_row(char* to, const char* from, int64_t bytes) {
  if (bytes == 4) {  // Much state has one number a row.
    std::memcpy(to, from, 4);
    return;
  }
  int64_t done = 0;
  for (; done + 16 <= bytes; done += 16) std::memcpy(to + done, from + done, 16);
  if (done < bytes) std::memcpy(to + done, from + done, bytes - done);
}

// out = table[ids], for a table of any dtype.
Future take(ThreadPool threads, Array table_buffer, Ints id_buffer, Result<Array> result) {
  Table<const char> table(table_buffer);
  Table<char> out(*result);
  Ids ids(id_buffer);
  if (out.rows != ids.count || out.width != table.width) {
    return refusal("The shapes given to take do not fit.");
  }
  int64_t bytes = out.bytes_in(ids.count);
  return in_parallel(threads, ids.count, bytes, [=](int64_t first, int64_t last) INLINE {
    // Grouped ids have all their padding at the end, where it can be cleared at once.
    int64_t end = last;
    while (end > first && !table.has(ids[end - 1])) --end;
    std::memset(out.row(end), 0, (last - end) * out.width);

    for (int64_t place = first; place < end; ++place) {
      table.prefetch(ids.upcoming(place));
      if (table.has(ids[place])) {
        copy_row(out.row(place), table.row(ids[place]), out.width);
      } else {
        std::memset(out.row(place), 0, out.width);
      }
    }
  });
}

// table[ids] = values, for a table of any dtype. The ids must be distinct.
Future put(ThreadPool threads, Array old_table, Ints id_buffer, Array value_buffer, int64_t depth,
           Result<Array> result) {
  Table<char> table(*result, depth);
  Table<const char> values(value_buffer);
  Ids ids(id_buffer);
  if (values.rows != ids.count || values.width != table.width ||
      table.data != old_table.untyped_data()) {
    return refusal("The shapes given to put do not fit, or it does not work in place.");
  }
  int64_t bytes = table.bytes_in(ids.count);
  return in_parallel(threads, ids.count, bytes, [=](int64_t first, int64_t last) INLINE {
    for (int64_t place = first; place < last; ++place) {
      table.prefetch(ids.upcoming(place));
      if (table.has(ids[place])) copy_row(table.row(ids[place]), values.row(place), table.width);
    }
  });
}

// The start of the list of a kernel's arguments, if the first is the threads.
auto threaded() { return ffi::Ffi::Bind().Ctx<ThreadPool>(); }

}  // namespace

// What `library.py` looks for.
#pragma GCC visibility push(default)

extern "C" {
const char* optaxx_jaxlib_version = JAXLIB_VERSION;
uint32_t optaxx_source_checksum = SOURCE_CHECKSUM;
}

XLA_FFI_DEFINE_HANDLER_SYMBOL(optaxx_group, group,
    ffi::Ffi::Bind().Arg<Ints>().Arg<Floats>().Arg<Ints>().Attr<int64_t>("bound")
        .Ret<Ints>().Ret<Ints>().Ret<Ints>().Ret<Floats>().Ret<Ints>());
XLA_FFI_DEFINE_HANDLER_SYMBOL(optaxx_pool, pool,
    threaded().Arg<Array>().Arg<Ints>().Arg<Floats>().Arg<Ints>().Ret<Floats>());
XLA_FFI_DEFINE_HANDLER_SYMBOL(optaxx_squares, squares,
    threaded().Arg<Floats>().Arg<Ints>().Arg<Floats>().Arg<Ints>().Arg<Floats>().Ret<Floats>());
XLA_FFI_DEFINE_HANDLER_SYMBOL(optaxx_add, add,
    threaded().Arg<Array>().Arg<Ints>().Arg<Floats>().Arg<Ints>().Arg<Floats>().Arg<Ints>()
        .Arg<Floats>().Attr<int64_t>("depth").Ret<Array>());
XLA_FFI_DEFINE_HANDLER_SYMBOL(optaxx_dots, dots,
    threaded().Arg<Array>().Arg<Ints>().Arg<Ints>().Arg<Floats>().Ret<Floats>());
XLA_FFI_DEFINE_HANDLER_SYMBOL(optaxx_take, take, threaded().Arg<Array>().Arg<Ints>().Ret<Array>());
XLA_FFI_DEFINE_HANDLER_SYMBOL(optaxx_put, put,
    threaded().Arg<Array>().Arg<Ints>().Arg<Array>().Attr<int64_t>("depth").Ret<Array>());

#pragma GCC visibility pop
