// Reads MessagePack, the format of a code object's metadata.
#pragma once

#include <vector>

#include "loader/reader.h"

namespace emu {

// A value, as far as the metadata needs one. Text points into the parsed bytes.
struct Packed {
  enum class Type { other, number, text, array, map };

  Type type = Type::other;
  u64 number = 0;
  std::string_view text = {};
  std::vector<Packed> items = {};  // A map's keys and values alternate.

  // A map's entry, or null if there is none.
  const Packed* find(std::string_view key, Type expected) const;
  const Packed& at(std::string_view key, Type expected) const;
};

Packed parse_msgpack(Bytes bytes);

}  // namespace emu
