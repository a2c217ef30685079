// A few neighbouring numbers of a row, which one instruction works on together.
//
// GCC and Clang treat these vectors as NumPy treats arrays: operators work entry by entry, and
// `condition ? a : b` is `where`. A cast keeps the bits, like `view`.

#pragma once

#include <cstdint>
#include <cstring>

// This warns of how vectors are passed to functions, but all of these are inlined.
#pragma GCC diagnostic ignored "-Wpsabi"
#define INLINE __attribute__((always_inline))

// C++17 has neither of these types.
enum class Float16 : uint16_t {};
enum class Bfloat16 : uint16_t {};

template <typename T, int kLanes>
struct Vector {
  typedef T Type __attribute__((vector_size(sizeof(T) * kLanes)));
};

// `load` widens to float32. `store` rounds to the nearest value, and in a tie to the even one.
// No step on the way needs a subnormal float32, since XLA's threads flush those to zero.
template <int kLanes>
struct Lanes {
  using Floats = typename Vector<float, kLanes>::Type;
  using Ints = typename Vector<int32_t, kLanes>::Type;
  using Bits = typename Vector<uint32_t, kLanes>::Type;
  using HalfBits = typename Vector<uint16_t, kLanes>::Type;

  Floats values;

  static constexpr int32_t kInfinity = 0x7F800000;
  static constexpr int32_t kExponentGap = (127 - 15) << 23;  // From float16's bias to float32's.

  INLINE static Lanes load(const float* from) {
    Lanes lanes;
    std::memcpy(&lanes.values, from, sizeof(Floats));
    return lanes;
  }

  INLINE void store(float* to) const { std::memcpy(to, &values, sizeof(Floats)); }

  // Bfloat16 is the upper half of float32.
  INLINE static Lanes load(const Bfloat16* from) { return {Floats(load_bits(from) << 16)}; }

  INLINE void store(Bfloat16* to) const {
    Bits bits = Bits(values);
    Bits is_odd = (bits >> 16) & 1;
    Bits rounded = (bits + 0x7FFF + is_odd) >> 16;
    store_bits(values != values ? Bits{} + 0x7FC0 : rounded, to);
  }

  INLINE static Lanes load(const Float16* from) {
    Bits half = load_bits(from);
    Ints magnitude = Ints(half & 0x7FFF);
    Ints normal = (magnitude << 13) + kExponentGap;
    Ints subnormal = Ints(__builtin_convertvector(magnitude, Floats) * 0x1p-24f);
    Ints bits = magnitude < 0x0400 ? subnormal : normal;
    bits = magnitude >= 0x7C00 ? normal | kInfinity : bits;
    return {Floats(Bits(bits) | (half & 0x8000) << 16)};
  }

  INLINE void store(Float16* to) const {
    Bits magnitude = Bits(values) & 0x7FFFFFFF;
    Bits is_odd = (magnitude >> 13) & 1;
    Bits normal = (magnitude - kExponentGap + 0x0FFF + is_odd) >> 13;
    // The last digit of 0.5 is float16's smallest value, so this addition does the rounding.
    Bits subnormal = Bits(Floats(magnitude) + 0.5f) - Bits(Floats{} + 0.5f);
    Bits bits = Floats(magnitude) < 0x1p-14f ? subnormal : normal;
    bits = Floats(magnitude) >= 0x1p16f ? Bits{} + 0x7C00 : bits;
    bits = values != values ? Bits{} + 0x7E00 : bits;
    store_bits(bits | (Bits(values) >> 16 & 0x8000), to);
  }

  INLINE static Bits load_bits(const void* from) {
    HalfBits half;
    std::memcpy(&half, from, sizeof half);
    return __builtin_convertvector(half, Bits);
  }

  INLINE static void store_bits(const Bits& bits, void* to) {
    HalfBits half = __builtin_convertvector(bits, HalfBits);
    std::memcpy(to, &half, sizeof half);
  }
};

// A sum of many numbers, kept as one sum for each lane until the end.
struct Total {
  Lanes<8>::Floats wide = {};
  float narrow = 0;

  template <typename Floats>
  INLINE void add(const Floats& terms) {
    if constexpr (sizeof terms == sizeof wide) {
      wide += terms;
    } else {
      for (size_t lane = 0; lane < sizeof terms / sizeof(float); ++lane) narrow += terms[lane];
    }
  }

  INLINE float value() const {
    float even = (wide[0] + wide[4]) + (wide[2] + wide[6]);
    float odd = (wide[1] + wide[5]) + (wide[3] + wide[7]);
    return even + odd + narrow;
  }
};
