// Reads the ELF shared object that a code object is.
#pragma once

#include <vector>

#include "loader/reader.h"

namespace emu {

inline constexpr u64 kMaxImageBytes = 256 << 20;

class Elf {
 public:
  struct Segment {
    u32 type, flags;
    u64 offset, address, physical_address, file_size, memory_size, alignment;

    bool executable() const { return flags & 1; }
    bool writable() const { return flags & 2; }
  };

  // The file must outlive this.
  explicit Elf(Bytes file);

  u32 flags() const { return flags_; }
  const std::vector<Segment>& loadable_segments() const { return loadable_; }
  u64 image_size() const;
  // Copies the segments into zeroed memory of image_size() bytes, and relocates them.
  void load_into(std::span<u8> image) const;

  Bytes section(std::string_view name) const;  // Empty if there is none.
  Bytes note(std::string_view owner, u32 type) const;
  u64 symbol_address(std::string_view name) const;

  // Copies out a file of which only the start is known, as hipModuleLoadData must.
  static std::vector<u8> copy_from_memory(const void* start);

 private:
  struct Section {
    u32 name, type;
    u64 flags, address, offset, size;
    u32 link, info;
    u64 alignment, entry_size;
  };

  Bytes contents(u32 section_index) const;
  void relocate(const Section& relocations, std::span<u8> image) const;

  Bytes file_;
  u32 flags_, names_section_;
  std::vector<Segment> loadable_;
  std::vector<Bytes> notes_;
  std::vector<Section> sections_;
};

}  // namespace emu
