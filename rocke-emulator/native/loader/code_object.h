// A loaded code object: its memory image, its decoded instructions and its kernels.
#pragma once

#include <string>
#include <vector>

#include "base/target.h"
#include "isa/program.h"
#include "loader/elf.h"

namespace emu {

struct Packed;

// The kernel descriptor of LLVM's AMDGPUUsage.
struct Descriptor {
  u32 lds_bytes, scratch_bytes, kernarg_bytes, reserved0;
  u64 entry_offset;
  u32 reserved1[5];
  u32 rsrc3, rsrc1, rsrc2;
  u16 properties, preload;
  u32 reserved2;

  u32 preload_dwords() const { return field(preload, 6, 0); }
  u32 preload_offset() const { return 4 * field(preload, 15, 7); }
  u32 user_sgprs(const Target& target) const {
    return field(rsrc2, target.is_gfx1250() ? 6 : 5, 1);
  }
  bool is_wave32() const { return bit(properties, 10); }
  bool uses_dynamic_stack() const { return bit(properties, 11); }
};
static_assert(sizeof(Descriptor) == 64);

struct Argument {
  std::string kind;
  u32 offset, size;
};

struct Kernel {
  std::string name;
  Descriptor descriptor;
  const Instruction* entry;
  u32 kernarg_bytes;
  u32 max_workgroup_size;
  const char* lacked;  // What it needs that is not emulated, or null.
  std::vector<Argument> arguments, hidden_arguments;
};

class CodeObject {
 public:
  explicit CodeObject(std::vector<u8> file);
  CodeObject(const CodeObject&) = delete;

  const Target& target() const { return target_; }
  const Elf& elf() const { return elf_; }
  const Program& program() const { return program_; }
  const std::vector<Kernel>& kernels() const { return kernels_; }
  // Where address 0 of the ELF file lies in memory.
  u64 base() const { return reinterpret_cast<u64>(image_.data()); }
  // With ECC on, as it is on every real part that has it, a 16-bit load zeroes the register's
  // other half.
  bool has_sram_ecc() const {
    if (!target_.is_gfx9() && !target_.is_gfx1250()) return false;
    return field(elf_.flags(), 11, 10) != 2;
  }

 private:
  std::span<u8> load_image();
  Program decode() const;
  Kernel read_kernel(const Packed& metadata) const;

  std::vector<u8> file_;
  Elf elf_;
  const Target& target_;
  std::vector<u8> storage_;
  std::span<u8> image_;
  Program program_;
  std::vector<Kernel> kernels_;
};

}  // namespace emu
