// opstage numbers element types as ONNX does. ONNX Runtime's C API has numbers of its own, so each
// type that crosses it goes through one of these two functions.
#pragma once

namespace opstage::ort {

struct Renumbered {
  int onnx, api;
};

inline constexpr Renumbered kFloat8E8m0{.onnx = 24, .api = 26};
inline constexpr Renumbered kUint2{.onnx = 25, .api = 24};
inline constexpr Renumbered kInt2{.onnx = 26, .api = 25};
// The two agree on every other type.
inline constexpr Renumbered kRenumbered[] = {kFloat8E8m0, kUint2, kInt2};

constexpr int to_api(int type) {
  for (const auto [onnx, api] : kRenumbered) {
    if (type == onnx) return api;
  }
  return type;
}

constexpr int from_api(int type) {
  for (const auto [onnx, api] : kRenumbered) {
    if (type == api) return onnx;
  }
  return type;
}

}  // namespace opstage::ort
