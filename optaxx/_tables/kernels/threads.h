// Running a loop on XLA's threads, with the processor's vector instructions.

#pragma once

#include <algorithm>
#include <atomic>
#include <cstdint>
#include <memory>

#include "xla/ffi/api/ffi.h"

namespace ffi = xla::ffi;

// `work` is compiled once for each kind of x86 processor, so that one build runs on them all. It
// must be `INLINE`, as must all that it calls, since an older Clang flattens only one level.
#if defined(__x86_64__)
template <typename Work>
__attribute__((flatten, target("avx2,fma"))) void with_avx2(Work work, int64_t first, int64_t last) {
  work(first, last);
}
#endif

template <typename Work>
void vectorised(Work work, int64_t first, int64_t last) {
#if defined(__x86_64__)
  if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma")) {
    return with_avx2(work, first, last);
  }
#endif
  work(first, last);
}

// The result of a kernel that has finished.
inline ffi::Future outcome(ffi::Error error) {
  ffi::Promise promise;
  ffi::Future result(promise);
  error.success() ? promise.SetAvailable() : promise.SetError(error);
  return result;
}

inline ffi::Future refusal(const char* why) { return outcome(ffi::Error::InvalidArgument(why)); }

// A share of a loop reads about this much. With less, waking a thread takes longer than the work.
constexpr int64_t kBytesInAShare = 128 * 1024;

// Calls `work(first, last)` on shares of the range from 0 to `count`, which together read `bytes`.
//
// Each thread takes the next share until none is left, so the call never waits for a thread that
// is busy elsewhere. Others may still be at work when it returns, so `work` must hold no reference
// to a local variable.
template <typename Work>
ffi::Future in_parallel(ffi::ThreadPool threads, int64_t count, int64_t bytes, Work work) {
  int64_t shares = std::max<int64_t>(std::min(bytes / kBytesInAShare, count), 1);
  if (shares == 1) {
    vectorised(work, 0, count);
    return outcome(ffi::Error::Success());
  }

  auto next_share = std::make_shared<std::atomic<int64_t>>(0);
  ffi::CountDownPromise unfinished(shares);
  ffi::Future finished(unfinished);

  auto take_shares = [=]() mutable {
    for (int64_t share = (*next_share)++; share < shares; share = (*next_share)++) {
      vectorised(work, count * share / shares, count * (share + 1) / shares);
      unfinished.CountDown();
    }
  };
  for (int64_t helper = 1; helper < shares && helper < threads.num_threads(); ++helper) {
    threads.Schedule(decltype(take_shares)(take_shares));
  }
  take_shares();
  return finished;
}
