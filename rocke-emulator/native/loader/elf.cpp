// ELF64, with the AMDGPU conventions of LLVM's AMDGPUUsage.
#include "loader/elf.h"

#include <unistd.h>

namespace emu {
namespace {

struct Header {
  u8 identity[16];
  u16 type, machine;
  u32 version;
  u64 entry, segments_offset, sections_offset;
  u32 flags;
  u16 header_size, segment_size, segment_count, section_size, section_count, names_section;
};

struct Symbol {
  u32 name;
  u8 info, other;
  u16 section;
  u64 value, size;
};

struct Relocation {
  u64 address;
  u32 type, symbol;
  u64 addend;
};

constexpr u16 kRelocatable = 1, kSharedObject = 3, kAmdgpu = 224;
constexpr u32 kLoadSegment = 1, kNoteSegment = 4;
constexpr u32 kSymbols = 2, kRelocations = 4, kNoBits = 8, kDynamicSymbols = 11, kAllocated = 2;
constexpr u32 kAbsolute64 = 3, kRelative64 = 13;

Header read_header(Bytes file) {
  if (!as_text(file).starts_with("\177ELF")) corrupt("it does not begin as an ELF file does");
  const auto header = Reader(file, "the ELF header").read<Header>();
  if (header.identity[4] != 2 || header.identity[5] != 1 || header.machine != kAmdgpu) {
    corrupt("it is an ELF file, but not one for an AMD GPU");
  }
  if (header.type == kRelocatable) corrupt("it is a relocatable object; link it as a shared one");
  if (header.type != kSharedObject)
    corrupt("its ELF type is ", header.type, ", not a shared object");
  if (header.identity[8] < 2) corrupt("code object versions before 4 are not supported");
  return header;
}

template <class Entry>
std::vector<Entry> read_table(Bytes file, u64 offset, u64 count, std::string_view what) {
  Reader in(slice(file, offset, count * sizeof(Entry), what), what);
  std::vector<Entry> table(count);
  for (Entry& entry : table) entry = in.read<Entry>();
  return table;
}

// Copies through a pipe, so that memory which is not mapped gives an error and not a signal.
class CarefulCopier {
 public:
  explicit CarefulCopier(const void* start) : start_(static_cast<const u8*>(start)) {
    if (pipe(ends_) != 0) fail(FaultKind::out_of_memory, "no file descriptors are left");
  }
  CarefulCopier(const CarefulCopier&) = delete;
  ~CarefulCopier() {
    close(ends_[0]);
    close(ends_[1]);
  }

  void extend(std::vector<u8>& copy, u64 offset, u64 size) const {
    if (offset > kMaxImageBytes || size > kMaxImageBytes - offset) {
      corrupt("its headers claim more than ", kMaxImageBytes, " bytes");
    }
    while (copy.size() < offset + size) {
      const size_t done = copy.size();
      const ssize_t chunk = std::min<u64>(offset + size - done, 4096);
      copy.resize(done + chunk);
      if (write(ends_[1], start_ + done, chunk) != chunk ||
          read(ends_[0], copy.data() + done, chunk) != chunk) {
        corrupt("it is truncated: its headers claim ", offset + size, " bytes");
      }
    }
  }

 private:
  const u8* start_;
  int ends_[2];
};

}  // namespace

Elf::Elf(Bytes file) : file_(file) {
  const Header header = read_header(file);
  flags_ = header.flags;
  names_section_ = header.names_section;
  sections_ =
      read_table<Section>(file, header.sections_offset, header.section_count, "the section table");
  for (const Segment& segment : read_table<Segment>(file, header.segments_offset,
                                                    header.segment_count, "the segment table")) {
    if (segment.type == kNoteSegment) {
      notes_.push_back(slice(file, segment.offset, segment.file_size, "a note segment"));
    } else if (segment.type == kLoadSegment) {
      if (segment.file_size > segment.memory_size || segment.memory_size > kMaxImageBytes ||
          segment.address > kMaxImageBytes - segment.memory_size) {
        corrupt("a segment of ", segment.memory_size, " bytes at ", Hex{segment.address},
                " is malformed or lies past the limit of ", kMaxImageBytes, " bytes");
      }
      loadable_.push_back(segment);
    }
  }
}

u64 Elf::image_size() const {
  u64 size = 0;
  for (const Segment& segment : loadable_)
    size = std::max(size, segment.address + segment.memory_size);
  return size;
}

void Elf::load_into(std::span<u8> image) const {
  for (const Segment& segment : loadable_) {
    std::ranges::copy(slice(file_, segment.offset, segment.file_size, "a segment"),
                      image.begin() + segment.address);
  }
  for (const Section& section : sections_) {
    if (section.type == kRelocations && section.flags & kAllocated) relocate(section, image);
  }
}

void Elf::relocate(const Section& relocations, std::span<u8> image) const {
  Reader in(slice(file_, relocations.offset, relocations.size, "a section"), "a relocation");
  while (in.remaining()) {
    const auto relocation = in.read<Relocation>();
    u64 value = reinterpret_cast<u64>(image.data()) + relocation.addend;
    if (relocation.type == kAbsolute64) {
      Reader symbols(contents(relocations.link), "a symbol", relocation.symbol * sizeof(Symbol));
      const auto symbol = symbols.read<Symbol>();
      if (symbol.section == 0) {
        Reader names(contents(sections_[relocations.link].link), "a symbol's name", symbol.name);
        corrupt("it needs the undefined symbol ", names.c_string());
      }
      value += symbol.value;
    } else if (relocation.type != kRelative64) {
      corrupt("dynamic relocations of type ", relocation.type, " are not supported");
    }
    slice(image, relocation.address, sizeof value, "a relocation's target");
    store(&image[relocation.address], value);
  }
}

Bytes Elf::contents(u32 section_index) const {
  if (section_index >= sections_.size()) corrupt("it has no section ", section_index);
  const Section& section = sections_[section_index];
  return section.type == kNoBits ? Bytes{}
                                 : slice(file_, section.offset, section.size, "a section");
}

Bytes Elf::section(std::string_view name) const {
  for (u32 i = 0; i < sections_.size(); ++i) {
    Reader names(contents(names_section_), "a section's name", sections_[i].name);
    if (names.c_string() == name) return contents(i);
  }
  return {};
}

Bytes Elf::note(std::string_view owner, u32 type) const {
  for (const Bytes notes : notes_) {
    for (Reader in(notes, "a note"); in.remaining();) {
      const u32 owner_size = in.read<u32>(), size = in.read<u32>(), found_type = in.read<u32>();
      const std::string_view found_owner = as_text(in.take(owner_size));
      in.take(-owner_size % 4);
      const Bytes description = in.take(size);
      if (found_type == type && found_owner.starts_with(owner)) return description;
      in.take(-size % 4);
    }
  }
  corrupt("it has no ", owner, " metadata note");
}

u64 Elf::symbol_address(std::string_view name) const {
  for (u32 i = 0; i < sections_.size(); ++i) {
    if (sections_[i].type != kSymbols && sections_[i].type != kDynamicSymbols) continue;
    const Bytes names = contents(sections_[i].link);
    for (Reader in(contents(i), "a symbol"); in.remaining();) {
      const auto symbol = in.read<Symbol>();
      if (Reader(names, "a symbol's name", symbol.name).c_string() == name) return symbol.value;
    }
  }
  corrupt("it lacks the symbol ", name);
}

std::vector<u8> Elf::copy_from_memory(const void* start) {
  const CarefulCopier copier(start);
  std::vector<u8> file;
  copier.extend(file, 0, sizeof(Header));
  const Header header = read_header(file);
  copier.extend(file, header.segments_offset, header.segment_count * sizeof(Segment));
  copier.extend(file, header.sections_offset, header.section_count * sizeof(Section));
  for (const Section& section : read_table<Section>(file, header.sections_offset,
                                                    header.section_count, "the section table")) {
    if (section.type != kNoBits) copier.extend(file, section.offset, section.size);
  }
  return file;
}

}  // namespace emu
