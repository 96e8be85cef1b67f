// The line number program of DWARF 2 to 5 (section 6.2 of the standard). Only a report needs a
// line, so the program is run for each query and no table is kept.
#include "loader/line_table.h"

namespace emu {
namespace {

struct Path {
  std::string_view name;
  u64 directory = 0;
};

// One compilation unit's header and program.
class LineProgram {
 public:
  LineProgram(const Elf& elf, Bytes unit) : elf_(elf), in_(unit, ".debug_line") {
    const u16 version = in_.read<u16>();
    if (version >= 5) in_.take(2);  // The sizes of an address and of a segment selector.
    Reader header(in_.take(in_.read<u32>()), ".debug_line");
    instruction_size_ = header.read<u8>();
    header.take(version >= 4 ? 2 : 1);  // Operations an instruction, and default_is_stmt.
    line_base_ = header.read<i8>();
    line_range_ = header.read<u8>();
    opcode_base_ = header.read<u8>();
    if (line_range_ == 0 || opcode_base_ == 0) corrupt(".debug_line has a malformed header");
    operand_counts_ = header.take(opcode_base_ - 1);
    directories_ = version >= 5 ? read_paths(header) : read_old_paths(header, false);
    files_ = version >= 5 ? read_paths(header) : read_old_paths(header, true);
  }

  std::string find(u64 address) {
    Row previous;
    bool in_sequence = false;
    while (in_.remaining()) {
      if (!step()) continue;
      if (in_sequence && previous.address <= address && address < row_.address) {
        return describe(previous);
      }
      // Line 0 marks code that the compiler made up or merged; the last real line is the best hint.
      if (row_.line != 0 || !in_sequence) previous = row_;
      in_sequence = !row_.ends_sequence;
      if (row_.ends_sequence) row_ = {};
    }
    return {};
  }

 private:
  struct Row {
    u64 address = 0, file = 1, line = 1;
    bool ends_sequence = false;
  };

  enum Opcode { extended, copy, advance_pc, advance_line, set_file, const_add_pc = 8, fixed_pc };
  enum Extended { end_sequence = 1, set_address };
  enum Content { path = 1, directory_index };
  enum Form {
    data2 = 5,
    data4,
    data8,
    string,
    data1 = 11,
    strp = 14,
    udata,
    data16 = 30,
    line_strp
  };

  // Runs one opcode, and says whether it emitted a row.
  bool step() {
    const u8 opcode = in_.read<u8>();
    if (opcode >= opcode_base_) {
      row_.address += (opcode - opcode_base_) / line_range_ * instruction_size_;
      row_.line += line_base_ + (opcode - opcode_base_) % line_range_;
      return true;
    }
    switch (opcode) {
      case extended: {
        Reader operands(in_.take(in_.uleb128()), ".debug_line");
        const u8 action = operands.read<u8>();
        if (action == set_address) row_.address = operands.read<u64>();
        return row_.ends_sequence = action == end_sequence;
      }
      case copy: return true;
      case advance_pc: row_.address += in_.uleb128() * instruction_size_; break;
      case advance_line: row_.line += in_.sleb128(); break;
      case set_file: row_.file = in_.uleb128(); break;
      case const_add_pc:
        row_.address += (255 - opcode_base_) / line_range_ * instruction_size_;
        break;
      case fixed_pc: row_.address += in_.read<u16>(); break;
      default:
        for (u32 i = 0; i < operand_counts_[opcode - 1]; ++i) in_.uleb128();
    }
    return false;
  }

  std::string describe(const Row& row) const {
    if (row.file >= files_.size() || row.line == 0) return {};
    const Path& file = files_[row.file];
    const bool relative = !file.name.starts_with('/') && file.directory < directories_.size();
    const std::string_view directory = relative ? directories_[file.directory].name : "";
    return concat(directory, directory.empty() ? "" : "/", file.name, ":", row.line);
  }

  // Before version 5 the entries count from 1.
  static std::vector<Path> read_old_paths(Reader& header, bool are_files) {
    std::vector<Path> paths(1);
    for (Path entry; !(entry.name = header.c_string()).empty(); paths.push_back(entry)) {
      if (!are_files) continue;
      entry.directory = header.uleb128();
      header.uleb128();  // Time of modification.
      header.uleb128();  // Size.
    }
    return paths;
  }

  std::vector<Path> read_paths(Reader& header) const {
    std::vector<std::pair<u64, u64>> format(header.read<u8>());
    for (auto& [content, form] : format) {
      content = header.uleb128();
      form = header.uleb128();
    }
    const u64 count = header.uleb128();
    if (count > header.remaining()) corrupt(".debug_line lists too many files");
    std::vector<Path> paths(count);
    for (Path& entry : paths) {
      for (const auto& [content, form] : format) {
        const auto [text, number] = read_form(header, form);
        if (content == path) entry.name = text;
        if (content == directory_index) entry.directory = number;
      }
    }
    return paths;
  }

  std::pair<std::string_view, u64> read_form(Reader& header, u64 form) const {
    const auto pooled = [&](std::string_view section) {
      return Reader(elf_.section(section), section, header.read<u32>()).c_string();
    };
    switch (form) {
      case string: return {header.c_string(), 0};
      case strp: return {pooled(".debug_str"), 0};
      case line_strp: return {pooled(".debug_line_str"), 0};
      case udata: return {"", header.uleb128()};
      case data1: return {"", header.read<u8>()};
      case data2: return {"", header.read<u16>()};
      case data4: return {"", header.read<u32>()};
      case data8: return {"", header.read<u64>()};
      case data16: return {as_text(header.take(16)), 0};
      default: corrupt(".debug_line uses the unknown form ", form);
    }
  }

  const Elf& elf_;
  Reader in_;
  u8 instruction_size_, line_range_, opcode_base_;
  i8 line_base_;
  Bytes operand_counts_;
  std::vector<Path> directories_, files_;
  Row row_;
};

}  // namespace

std::string source_line(const Elf& elf, u64 address) try {
  for (Reader units(elf.section(".debug_line"), ".debug_line"); units.remaining();) {
    std::string line = LineProgram(elf, units.take(units.read<u32>())).find(address);
    if (!line.empty()) return line;
  }
  return {};
} catch (const Fault&) {
  return {};
}

}  // namespace emu
