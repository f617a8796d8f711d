// The two 16-bit float formats. Conversions round to nearest even, and have no branches, so that loops vectorise.
#pragma once

#include <bit>
#include <cstdint>

namespace rt {

struct Float16 {
  uint16_t bits;

  [[gnu::always_inline]] static Float16 from(float value) {
    const uint32_t word = std::bit_cast<uint32_t>(value), magnitude = word & 0x7fffffff;
    // Adding 0.5 lines a tiny value up with the last place of a subnormal, and rounds it there.
    const uint32_t subnormal = std::bit_cast<uint32_t>(std::bit_cast<float>(magnitude) + 0.5f) - 0x3f000000;
    const uint32_t normal = (magnitude - (112u << 23) + 0xfff + ((magnitude >> 13) & 1)) >> 13;
    const uint32_t finite = magnitude < (113u << 23) ? subnormal : normal;
    const uint32_t special = magnitude > 0x7f800000 ? 0x7e00 : 0x7c00;
    return {static_cast<uint16_t>(((word >> 16) & 0x8000) | (magnitude >= (143u << 23) ? special : finite))};
  }

  [[gnu::always_inline]] float to_float() const {
    const uint32_t magnitude = bits & 0x7fffu;
    const uint32_t subnormal = std::bit_cast<uint32_t>(static_cast<float>(static_cast<int32_t>(magnitude)) * 0x1p-24f);
    const uint32_t normal = (magnitude << 13) + (magnitude >= 0x7c00 ? 224u << 23 : 112u << 23);
    return std::bit_cast<float>((bits & 0x8000u) << 16 | (magnitude < 0x400 ? subnormal : normal));
  }
};

struct BFloat16 {
  uint16_t bits;

  [[gnu::always_inline]] static BFloat16 from(float value) {
    const uint32_t word = std::bit_cast<uint32_t>(value);
    const uint32_t rounded = (word + 0x7fff + ((word >> 16) & 1)) >> 16, quiet_nan = (word >> 16) | 0x40;
    return {static_cast<uint16_t>((word & 0x7fffffff) > 0x7f800000 ? quiet_nan : rounded)};
  }

  [[gnu::always_inline]] float to_float() const { return std::bit_cast<float>(uint32_t{bits} << 16); }
};

}  // namespace rt
