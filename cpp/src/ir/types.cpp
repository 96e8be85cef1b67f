#include "ir/types.hpp"

#include <algorithm>

#include "support/error.hpp"

namespace rocke {
namespace {

constexpr int kMaxVectorLength = 1024;
constexpr Scalar kScalars[] = {
    {"i1", "i1", false, 1},       {"i8", "i8", false, 8},     {"i16", "i16", false, 16},
    {"i32", "i32", false, 32},    {"i64", "i64", false, 64},  {"f16", "half", true, 16},
    {"bf16", "bfloat", true, 16}, {"f32", "float", true, 32}, {"f64", "double", true, 64},
};

std::optional<std::string> bracketed(std::string_view text, std::string_view opening) {
  if (!text.starts_with(opening) || !text.ends_with('>')) return std::nullopt;
  const std::string_view inside = text.substr(opening.size(), text.size() - opening.size() - 1);
  if (inside.empty() || !std::all_of(inside.begin(), inside.end(), is_word)) return std::nullopt;
  return std::string(inside);
}

}  // namespace

Type Type::parse(std::string_view text) {
  if (auto space = bracketed(text, "ptr<")) return {Kind::kPointer, nullptr, 0, *space};
  if (auto queue = bracketed(text, "token<")) return {Kind::kToken, nullptr, 0, *queue};
  const std::string_view name = text.substr(0, text.find('x'));
  const std::string_view digits = text.substr(std::min(name.size() + 1, text.size()));
  for (const Scalar& scalar : kScalars) {
    if (scalar.name != name) continue;
    if (name == text) return {Kind::kScalar, &scalar, 0, ""};
    if (digits.empty() || digits.size() > 9) break;
    if (!std::all_of(digits.begin(), digits.end(), is_digit)) break;
    const int length = std::stoi(std::string(digits));
    if (length < 1 || length > kMaxVectorLength) {
      fail(ROCKE_ERROR_IR, "a vector holds 1 to ", kMaxVectorLength, " elements, not ", length);
    }
    return {Kind::kVector, &scalar, length, ""};
  }
  std::vector<std::string> known;
  for (const Scalar& scalar : kScalars) known.emplace_back(scalar.name);
  known.insert(known.end(), {"f32x4", "ptr<global>", "token<copy>"});
  fail(ROCKE_ERROR_IR, "unknown type ", quote(text), "; ", choices(text, known));
}

Type Type::with_element(const Scalar* other) const {
  return {is_vector() ? Kind::kVector : Kind::kScalar, other, length, ""};
}

void append(std::string& out, const Type& type) {
  if (!type.element) return write(out, type.is_token() ? "token<" : "ptr<", type.place, ">");
  out += type.element->name;
  if (type.is_vector()) write(out, "x", type.length);
}

std::string listed(const std::vector<Type>& types) {
  return cat("[", join(types, [](const Type& type) { return type; }), "]");
}

Int wrap(Int value, const Scalar& scalar) {
  const Int range = Int{1} << scalar.bits;
  value &= range - 1;
  return !scalar.is_float && scalar.bits > 1 && value >= range / 2 ? value - range : value;
}

}  // namespace rocke
