// A radix sort of ids. It is stable, so equal ids are summed in the order in which they came.

#pragma once

#include <algorithm>
#include <cstdint>
#include <numeric>
#include <utility>

struct Entry {
  int32_t id;
  int32_t origin;  // Where it came from.
};

inline int bit_length(int64_t number) { return number > 0 ? 64 - __builtin_clzll(number) : 0; }

// Sorts entries whose ids are below `bound`. The result is in `entries` or in `spare`.
inline Entry* sorted(Entry* entries, Entry* spare, int64_t count, int64_t bound) {
  // Each pass sorts by one digit of the ids. Longer digits need fewer passes, but more counters.
  constexpr int kLongestDigit = 12;
  int id_bits = std::max(bit_length(bound - 1), 1);
  int longest_digit = std::clamp(bit_length(count), 4, kLongestDigit);
  int passes = (id_bits + longest_digit - 1) / longest_digit;
  int digit_bits = (id_bits + passes - 1) / passes;
  int digits = 1 << digit_bits;
  auto digit_of = [=](Entry entry, int pass) {
    return (int64_t{entry.id} >> (pass * digit_bits)) & (digits - 1);
  };

  int32_t counts[1 << kLongestDigit];
  std::fill_n(counts, digits, 0);
  for (int64_t i = 0; i < count; ++i) ++counts[digit_of(entries[i], 0)];

  for (int pass = 0; pass < passes; ++pass) {
    int32_t next_place[1 << kLongestDigit];
    std::exclusive_scan(counts, counts + digits, next_place, 0);
    std::fill_n(counts, digits, 0);
    bool is_last = pass + 1 == passes;
    for (int64_t i = 0; i < count; ++i) {
      Entry entry = entries[i];
      spare[next_place[digit_of(entry, pass)]++] = entry;
      if (!is_last) ++counts[digit_of(entry, pass + 1)];
    }
    std::swap(entries, spare);
  }
  return entries;
}
