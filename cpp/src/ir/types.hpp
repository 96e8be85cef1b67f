// The types of IR values, and their text.

#pragma once

#include <optional>
#include <string>
#include <vector>

#include "support/text.hpp"

namespace rocke {

struct Scalar {
  std::string_view name, llvm;
  bool is_float;
  int bits;
};

struct Type {
  enum class Kind { kScalar, kVector, kPointer, kToken };

  // Fails with ROCKE_ERROR_IR.
  static Type parse(std::string_view text);

  bool operator==(const Type&) const = default;
  bool is(std::string_view scalar) const {
    return kind == Kind::kScalar && element->name == scalar;
  }
  bool is_pointer(std::string_view space) const { return kind == Kind::kPointer && place == space; }
  bool is_vector() const { return kind == Kind::kVector; }
  bool is_token() const { return kind == Kind::kToken; }
  int bits() const { return element ? element->bits * (is_vector() ? length : 1) : 0; }
  // The type of the same shape with other elements.
  Type with_element(const Scalar* other) const;

  Kind kind = Kind::kScalar;
  const Scalar* element = nullptr;  // of a scalar or a vector
  int length = 0;                   // of a vector
  std::string place;                // a pointer's space, or a token's queue
};

void append(std::string& out, const Type& type);
// As in "[i32, f32]".
std::string listed(const std::vector<Type>& types);

// `value` as a constant of `scalar` is stored: signed for integers, else a bit pattern.
Int wrap(Int value, const Scalar& scalar);

}  // namespace rocke
