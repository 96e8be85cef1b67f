// A cursor over untrusted bytes. Every read is bounded, and a failure names what was being read.
#pragma once

#include <algorithm>
#include <span>
#include <string_view>

#include "base/fault.h"

namespace emu {

using Bytes = std::span<const u8>;

template <class... Parts>
[[noreturn]] void corrupt(const Parts&... parts) {
  fail(FaultKind::invalid_code_object, "invalid code object: ", parts...);
}

inline Bytes slice(Bytes bytes, u64 offset, u64 size, std::string_view what) {
  if (offset > bytes.size() || size > bytes.size() - offset) {
    corrupt(what, " is truncated: it needs ", size, " bytes at offset ", offset, " of ",
            bytes.size());
  }
  return bytes.subspan(offset, size);
}

inline std::string_view as_text(Bytes bytes) {
  return {reinterpret_cast<const char*>(bytes.data()), bytes.size()};
}

class Reader {
 public:
  Reader(Bytes bytes, std::string_view what, u64 offset = 0) : bytes_(bytes), what_(what) {
    take(offset);
  }

  size_t remaining() const { return bytes_.size() - offset_; }

  Bytes take(u64 size) {
    const Bytes taken = slice(bytes_, offset_, size, what_);
    offset_ += size;
    return taken;
  }

  template <class T>
  T read() {
    return load<T>(take(sizeof(T)).data());
  }

  u64 big_endian(u32 size) {
    u64 value = 0;
    for (const u8 byte : take(size)) value = value << 8 | byte;
    return value;
  }

  std::string_view c_string() {
    const Bytes rest = bytes_.subspan(offset_);
    const size_t length = std::ranges::find(rest, 0) - rest.begin();
    return as_text(take(length + 1).first(length));
  }

  u64 uleb128() { return leb128(false); }
  i64 sleb128() { return leb128(true); }

 private:
  u64 leb128(bool is_signed) {
    u64 value = 0;
    for (u32 shift = 0; shift < 64; shift += 7) {
      const u8 byte = read<u8>();
      value |= u64(byte & 0x7f) << shift;
      if (byte < 0x80) return is_signed && shift < 57 ? sign_extend(value, shift + 7) : value;
    }
    corrupt(what_, " holds a number of more than 64 bits");
  }

  Bytes bytes_;
  std::string_view what_;
  size_t offset_ = 0;
};

}  // namespace emu
