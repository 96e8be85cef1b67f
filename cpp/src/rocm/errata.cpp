#include "rocm/errata.hpp"

#include <elf.h>

#include <array>
#include <cstring>
#include <map>
#include <set>

#include "rocm/gfx9.hpp"
#include "support/error.hpp"

namespace rocke::errata {
namespace {

using gfx9::Instruction;

constexpr int kOpSel = 11, kF8F6F4 = 46, kFirstNarrowFormat = 2, kUnseen = 19;

// Of one kernel. Places are offsets in the file.
class CodeObject {
 public:
  explicit CodeObject(std::string binary) : image(std::move(binary)) {
    const auto header = get<Elf64_Ehdr>(0);
    const auto section = [&](size_t n) {
      return get<Elf64_Shdr>(header.e_shoff + n * sizeof(Elf64_Shdr));
    };
    std::set<uint64_t> functions;
    for (size_t index = 0; index < header.e_shnum; ++index) {
      const Elf64_Shdr table = section(index);
      if (table.sh_type != SHT_SYMTAB && table.sh_type != SHT_DYNSYM) continue;
      for (size_t row = 0; row < table.sh_size; row += sizeof(Elf64_Sym)) {
        const auto symbol = get<Elf64_Sym>(table.sh_offset + row);
        if (ELF64_ST_TYPE(symbol.st_info) != STT_FUNC) continue;
        const Elf64_Shdr text = section(symbol.st_shndx);
        functions.insert(symbol.st_value);
        symbols_.push_back(table.sh_offset + row);
        start_ = symbol.st_value - text.sh_addr + text.sh_offset;
        end_ = start_ + symbol.st_size;
        padding_end_ = std::min<uint64_t>(text.sh_offset + text.sh_size, image.size());
      }
    }
    if (functions.size() != 1) {
      fail(ROCKE_ERROR_COMPILE, "the module has ", functions.size(),
           " functions, and not one kernel");
    }
    for (int64_t at = start_; at < end_; at = instructions.at(at).end) {
      Instruction each{at, at + 4, get<uint32_t>(at)};
      if (each.vop3p() == gfx9::kLoadScale) {
        each = {at, at + 16, get<uint64_t>(at + 8), get<uint64_t>(at)};
      } else if (each.has_second_word()) {
        each = {at, at + 8, get<uint64_t>(at)};
      }
      instructions.emplace(at, each);
    }
  }

  template <typename Value>
  Value get(uint64_t at) const {
    if (at > image.size() || image.size() - at < sizeof(Value)) {
      fail(ROCKE_ERROR_COMPILE, "the compiler's code object is cut short or corrupt");
    }
    Value value;
    std::memcpy(&value, &image[at], sizeof value);
    return value;
  }

  // Only where something was read.
  template <typename Value>
  void set(uint64_t at, const Value& value) {
    std::memcpy(&image[at], &value, sizeof value);
  }

  // Puts one before each of these places, which rise. The code grows into the padding after it.
  void insert_nops(const std::vector<int64_t>& places) {
    const int64_t growth = 4 * std::ssize(places);
    if (end_ + growth > padding_end_) {
      fail(ROCKE_ERROR_COMPILE, "the kernel has no room for ", places.size(), " more wait states");
    }
    retarget(places);
    image.erase(end_, growth);
    for (auto place = places.rbegin(); place != places.rend(); ++place) {
      image.insert(*place, reinterpret_cast<const char*>(&gfx9::kNop), sizeof gfx9::kNop);
    }
    for (const uint64_t at : symbols_) {
      auto symbol = get<Elf64_Sym>(at);
      symbol.st_size += growth;
      set(at, symbol);
    }
  }

  std::string image;
  std::map<int64_t, Instruction> instructions;

 private:
  // Corrects the distances in branches, and in what is added to the program counter.
  void retarget(const std::vector<int64_t>& places) {
    const auto moved = [&](int64_t at) {
      return at < end_ ? at + 4 * (std::ranges::upper_bound(places, at) - places.begin()) : at;
    };
    for (const auto& [at, each] : instructions) {
      if (const auto target = each.target()) {
        const int64_t words = (moved(*target) - moved(at)) / 4 - 1;
        if (words != static_cast<int16_t>(words)) {
          fail(ROCKE_ERROR_COMPILE, "a wait state puts a branch out of reach; unroll less");
        }
        set<int16_t>(at, words);
      } else if (each.sop1() == gfx9::kGetPc) {  // LLVM follows it with an s_add_u32 of a literal
        set<int32_t>(each.end + 4, moved(each.end + get<int32_t>(each.end + 4)) - moved(each.end));
      }
    }
  }

  int64_t start_ = 0, end_ = 0, padding_end_ = 0;
  std::vector<uint64_t> symbols_;
};

uint64_t commuted(const Instruction& instruction) {
  uint64_t bits = instruction.bits;
  // Where the first source's neg_hi, op_sel, operand, op_sel_hi and neg_lo are, and their widths.
  for (const auto& [low, width] : {std::pair{8, 1}, {kOpSel, 1}, {32, 9}, {59, 1}, {61, 1}}) {
    const uint64_t difference =
        instruction.field(low, width) ^ instruction.field(low + width, width);
    bits ^= difference << low | difference << (low + width);
  }
  return bits;
}

// The registers of its result if it is an MFMA of 16 passes, or else 0.
int long_result(const Instruction& instruction) {
  switch (instruction.vop3p()) {
    case kF8F6F4:  // with no 8-bit operand in CBSZ or BLGP, it takes 8 passes
      return std::min(instruction.field(8, 3), instruction.field(61, 3)) < kFirstNarrowFormat ? 16
                                                                                              : 0;
    case 72:  // 32x32x4_2b of f16, i8 and bf16
    case 80:
    case 93: return 32;
    default: return 0;
  }
}

bool is_used_early(const Instruction& mfma, const std::map<int64_t, Instruction>& instructions) {
  std::array<std::set<int64_t>, kUnseen + 1> reached;  // by wait states
  reached[0].insert(mfma.end);
  for (int waited = 0; waited <= kUnseen; ++waited) {
    for (const int64_t at : reached[waited]) {
      if (!instructions.contains(at)) continue;
      const Instruction& each = instructions.at(at);
      if (waited == kUnseen && each.may_touch(mfma.field(0, 8), long_result(mfma))) return true;
      if (const int after = waited + each.wait_states(); after <= kUnseen) {
        if (each.falls_through()) reached[after].insert(each.end);
        if (const auto target = each.target()) reached[after].insert(*target);
      }
    }
  }
  return false;
}

}  // namespace

std::string with_packed_f32(std::string llvm_ir) {
  constexpr std::string_view kBan = R"("target-features"="-packed-fp32-ops")";
  if (const size_t at = llvm_ir.rfind(kBan); at != llvm_ir.npos) llvm_ir.erase(at, kBan.size());
  return llvm_ir;
}

std::string repaired(std::string code_object) {
  CodeObject code(std::move(code_object));
  std::vector<int64_t> places;
  for (const auto& [at, each] : code.instructions) {
    const bool is_packed = each.vop3p() >= gfx9::kPkFmaF32 && each.vop3p() <= gfx9::kPkAddF32;
    if (is_packed && each.field(kOpSel, 2) == 0b10) code.set(at, commuted(each));
    if (long_result(each) && is_used_early(each, code.instructions)) places.push_back(each.end);
  }
  code.insert_nops(places);
  return std::move(code.image);
}

}  // namespace rocke::errata
