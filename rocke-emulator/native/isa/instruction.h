// A decoded instruction, and the description of what its mnemonic means. Neither depends on an
// encoding, so targets that encode an instruction differently share its semantics.
#pragma once

#include <array>
#include <string>
#include <string_view>

#include "base/bits.h"

namespace emu {

struct Instruction;
struct LaneData;
struct MatrixShape;
struct Wave;

// One numbering for all registers. The scalar ones keep the numbers that they are encoded with.
namespace reg {
inline constexpr u16 vcc = 106, m0 = 124, exec = 126, scalar_count = 128;
inline constexpr u16 vccz = 251, execz = 252, scc = 253, constant = 254, none = 255;
inline constexpr u16 v0 = 256, a0 = 512, end = 768;
}  // namespace reg

// "s4", "v[2:5]", "a0".
std::string register_name(u32 first, u32 count = 1);

// The address spaces that flat addresses reach, by their high 32 bits. No host pointer has these.
inline constexpr u32 kLdsAperture = 0x10000000, kScratchAperture = 0x20000000;

enum class Type : u8 {
  none,
  uint16,
  int16,
  float16,
  bfloat16,
  uint32,
  int32,
  float32,
  float16x2,   // Both halves at once, as a dot product takes them.
  bfloat16x2,  //
  uint64,
  int64,
  float64,
  mask,  // One bit a lane, in scalar registers.
};

constexpr bool is_16_bit(Type type) { return type >= Type::uint16 && type <= Type::bfloat16; }
constexpr u32 dwords_of(Type type) { return type == Type::none ? 0 : type >= Type::uint64 ? 2 : 1; }

// The part of a register that an operand uses, numbered as in SDWA.
enum class Part : u8 { byte0, byte1, byte2, byte3, low, high, whole };

// What becomes of the rest of a register when a part is written, numbered as in SDWA.
enum class Rest : u8 { zero, sign_extend, preserve };

struct Operand {
  u16 reg = reg::none;
  u8 dwords = 0;
  Type type = Type::none;
  Part part = Part::whole;
  bool neg = false, abs = false, sext = false;
  // A packed instruction computes twice. These replace `part` and `neg` the second time.
  Part second_part = Part::whole;
  bool second_neg = false;
  u64 value = 0;  // Of a constant.

  bool present() const { return reg != reg::none; }
  bool is_vector() const { return reg >= reg::v0; }
  bool is_register() const { return reg < reg::scalar_count || is_vector(); }
};

enum class Kind : u8 { salu, valu, mfma, smem, vmem, lds, branch, wait, barrier, count };

enum Trait : u32 {
  kTied = 1 << 0,           // The last source is the destination.
  kLiteralSecond = 1 << 1,  // A literal follows, as the second source,
  kLiteralThird = 1 << 2,   // or as the third.
  kPacked = 1 << 3,         // Computes each half of its operands separately.
  kMixed = 1 << 4,          // Each source is f16 or f32, as the instruction says.
  kKeepsHalf = 1 << 5,      // A 16-bit result leaves the register's other half alone.
  kHighHalf = 1 << 6,       // The data is in, or goes to, bits 31:16.
  kScalarResult = 1 << 7,   // A vector instruction whose destination is a scalar register.
  kWritesExec = 1 << 8,
  kTruthTable = 1 << 9,  // The modifier fields hold a truth table.
  kReadsAccumulator = 1 << 10,
  kWritesAccumulator = 1 << 11,
  kLoads = 1 << 12,
  kStores = 1 << 13,  // An atomic both loads and stores.
  kSigned = 1 << 14,  // A narrow load extends the sign.
  kTwoAddresses = 1 << 15,
  kTwoValues = 1 << 16,  // An atomic with a second operand.
  kToLds = 1 << 17,
  kRelative = 1 << 18,  // The immediate is a branch offset.
  kBuffer = 1 << 19,    // A scalar load through a buffer resource.
  kNoAddress = 1 << 20,
  kSelectsSourceOnly = 1 << 21,  // Ignores what SDWA says of the destination.
  kWritesSource = 1 << 22,
};

using Handler = void (*)(Wave&, const Instruction&);
using LaneKernel = void (*)(LaneData&);
using AtomicUpdate = u64 (*)(u64 old, u64 data, u64 second);

struct Semantics {
  Handler run = nullptr;
  Kind kind = Kind::valu;
  Type dst = Type::none;
  Type flag = Type::none;  // A second result, such as a carry.
  std::array<Type, 4> src = {};
  u32 traits = 0;
  u32 variant = 0;  // Tells apart the mnemonics that share a handler or a kernel.
  u32 bytes = 0;    // What a memory instruction moves for one address.
  LaneKernel kernel = nullptr;
  LaneKernel saturating = nullptr;  // Replaces the kernel when an integer result is clamped.
  AtomicUpdate update = nullptr;
  const MatrixShape* matrix = nullptr;

  bool has(u32 trait) const { return traits & trait; }
  Semantics with(u32 more_traits) const {
    Semantics copy = *this;
    copy.traits |= more_traits;
    return copy;
  }
  Semantics as_variant(u32 number) const {
    Semantics copy = *this;
    copy.variant = number;
    return copy;
  }
};

// Data-parallel primitives: the first source comes from another lane.
struct Dpp {
  bool enabled = false, zero_fill = false;
  u16 control = 0;
  u8 row_mask = 0, bank_mask = 0;
};

// Where each kind of memory instruction keeps its sources.
enum MemorySource { kAddress, kData, kSecondData, kBase, kScalarOffset };

struct Instruction {
  Handler run = nullptr;
  const Semantics* op = nullptr;  // Null if the instruction cannot be run; `run` then says why.
  Kind kind = Kind::salu;
  u8 size = 4;
  u32 address = 0;
  std::string_view mnemonic;
  const char* problem = nullptr;
  u64 encoding = 0;

  Operand dst, flag;
  std::array<Operand, 5> src;
  i32 immediate = 0, second_immediate = 0;  // Offsets, or the counts of a wait.
  const Instruction* target = nullptr;      // Of a relative branch.

  // Vector ALU.
  bool clamp = false;
  u8 omod = 0, op_sel = 0;
  Rest rest = Rest::zero;
  Dpp dpp;
  // Matrix.
  u8 cbsz = 0, abid = 0, blgp = 0;
  // Memory.
  bool has_offset = false, has_index = false, to_lds = false;
};

}  // namespace emu
