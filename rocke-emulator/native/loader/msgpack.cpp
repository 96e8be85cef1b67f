// A recursive-descent MessagePack parser.
#include "loader/msgpack.h"

namespace emu {
namespace {

using Type = Packed::Type;

constexpr u32 kMaxDepth = 16;

Packed parse(Reader& in, u32 depth) {
  if (depth > kMaxDepth) corrupt("the metadata nests more than ", kMaxDepth, " deep");
  const auto number = [](u64 value) { return Packed{.type = Type::number, .number = value}; };
  const auto text = [&](u64 size) {
    return Packed{.type = Type::text, .text = as_text(in.take(size))};
  };
  const auto collection = [&](Type type, u64 count) {
    Packed value{type};
    while (count--) value.items.push_back(parse(in, depth + 1));
    return value;
  };

  const u8 tag = in.read<u8>();
  if (tag < 0x80 || tag >= 0xe0) return number(i8(tag));
  if (tag < 0x90) return collection(Type::map, 2 * (tag & 0xf));
  if (tag < 0xa0) return collection(Type::array, tag & 0xf);
  if (tag < 0xc0) return text(tag & 0x1f);
  if (tag == 0xc0) return {};
  if (tag == 0xc2 || tag == 0xc3) return number(tag & 1);
  if (tag >= 0xc4 && tag <= 0xc6) return text(in.big_endian(1 << (tag - 0xc4)));
  if (tag == 0xca || tag == 0xcb) return {.number = in.big_endian(4 << (tag & 1))};
  if (tag >= 0xcc && tag <= 0xcf) return number(in.big_endian(1 << (tag & 3)));
  if (tag >= 0xd0 && tag <= 0xd3) {
    return number(sign_extend(in.big_endian(1 << (tag & 3)), 8 << (tag & 3)));
  }
  if (tag >= 0xd9 && tag <= 0xdb) return text(in.big_endian(1 << (tag - 0xd9)));
  if (tag == 0xdc || tag == 0xdd) return collection(Type::array, in.big_endian(2 << (tag & 1)));
  if (tag == 0xde || tag == 0xdf) return collection(Type::map, 2 * in.big_endian(2 << (tag & 1)));
  corrupt("the metadata holds the unknown MessagePack tag ", Hex{tag});
}

}  // namespace

const Packed* Packed::find(std::string_view key, Type expected) const {
  if (type != Type::map) corrupt("the metadata has no map where ", key, " belongs");
  for (size_t i = 0; i < items.size(); i += 2) {
    if (items[i].text != key) continue;
    if (items[i + 1].type != expected) corrupt("the metadata's ", key, " has the wrong type");
    return &items[i + 1];
  }
  return nullptr;
}

const Packed& Packed::at(std::string_view key, Type expected) const {
  const Packed* value = find(key, expected);
  if (!value) corrupt("the metadata lacks ", key);
  return *value;
}

Packed parse_msgpack(Bytes bytes) {
  Reader in(bytes, "the metadata");
  return parse(in, 0);
}

}  // namespace emu
