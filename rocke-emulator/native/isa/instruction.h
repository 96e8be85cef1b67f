// A decoded instruction, and the description of what its mnemonic means. Neither depends on an
// encoding, so targets that encode an instruction differently share its semantics.
#pragma once

#include <array>
#include <memory>
#include <string>
#include <string_view>

#include "base/bits.h"

namespace emu {

struct Instruction;
struct LaneData;
struct MatrixShape;
struct Target;
struct Wave;
struct WmmaShape;

// One numbering for all registers. The scalar ones keep the numbers that GFX9 encodes them with.
// A target has either AGPRs or more than 256 VGPRs, so the two share their numbers.
namespace reg {
inline constexpr u16 vcc = 106, ttmp0 = 108, m0 = 124, exec = 126, scalar_count = 128;
inline constexpr u16 discard = 125;  // Takes what is written to NULL, and is never read.
inline constexpr u16 vccz = 251, execz = 252, scc = 253, constant = 254, none = 255;
inline constexpr u16 v0 = 256, a0 = 512, end = 1280;
}  // namespace reg

// "s4", "v[2:5]", "a0".
std::string register_name(const Target& target, u32 first, u32 count = 1);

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
  // Runs of vector registers, which the instruction's own handler reads.
  dwordx2,
  dwordx4,
  dwordx8,
};

constexpr bool is_16_bit(Type type) { return type >= Type::uint16 && type <= Type::bfloat16; }
constexpr bool has_two_halves(Type type) {
  return type == Type::float16x2 || type == Type::bfloat16x2;
}
constexpr u32 dwords_of(Type type) {
  if (type > Type::mask) return 2 << (u32(type) - u32(Type::dwordx2));
  return type == Type::none ? 0 : type >= Type::uint64 ? 2 : 1;
}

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

// A wave's memory operations are numbered from 1 in each queue. Scalar loads may complete in any
// order, and the others complete in the order of their issue. GFX9 has no queue for stores alone.
enum Queue : u8 { kVectorQueue, kLdsQueue, kAsyncQueue, kScalarQueue, kStoreQueue, kQueues };

// For each queue, how many operations a wait leaves outstanding.
using Waits = std::array<u8, kQueues>;
inline constexpr u8 kNoWait = 0xff;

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
  kSignsInNeg = 1 << 23,  // The NEG field says which sources are signed.
  kIndexed = 1 << 24,     // M0 is added to the numbers of its vector registers.
  kAsync = 1 << 25,       // A copy to the LDS, to an address that each lane gives.
  kUncounted = 1 << 26,   // A memory instruction that no load counter counts.
  kNoClamp = 1 << 27,     // The CLAMP bit has a meaning that is not implemented.
  kDot = 1 << 28,         // A dot product, whose result CDNA does not forward.
  kNop = 1 << 29,         // The immediate is a number of further wait states.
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
  const WmmaShape* wmma = nullptr;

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
  static constexpr u32 kSelectsOf8 = 1 << 24;  // DPP8: the low bits of the control are 8 selects.

  u32 control = 0;
  bool enabled = false, zero_fill = false, reads_inactive = false;
  u8 row_mask = 0, bank_mask = 0;
};

// Where each kind of memory instruction keeps its sources.
enum MemorySource { kAddress, kData, kSecondData, kBase, kScalarOffset };

struct Instruction {
  Handler run = nullptr;
  const Semantics* op = nullptr;  // Null if the instruction cannot be run; `run` then says why.
  Kind kind = Kind::salu;
  u8 size = 4;
  Queue queue = kQueues;  // That it enters, if any.
  u8 vgpr_banks = 0;      // MODE[19:12] on gfx1250, which the operands' numbers already include.
  u32 address = 0;
  std::string_view mnemonic;
  const char* problem = nullptr;
  u64 encoding = 0;

  Operand dst, flag;
  std::array<Operand, 5> src;
  i32 immediate = 0, second_immediate = 0;  // Offsets.
  const Instruction* target = nullptr;      // Of a relative branch.

  Waits waits = {kNoWait, kNoWait, kNoWait, kNoWait, kNoWait};

  // Vector ALU.
  std::shared_ptr<const Instruction> dual;  // The second operation of a dual issue.
  bool clamp = false;
  u8 omod = 0, op_sel = 0;
  Rest rest = Rest::zero;
  Dpp dpp;
  // Matrix. WMMA keeps the formats of A and B where MFMA does, in `cbsz` and `blgp`.
  u8 cbsz = 0, abid = 0, blgp = 0;
  // Memory.
  bool has_offset = false, has_index = false, to_lds = false, signed_offset = false;
  bool has_scope = false;  // It is marked to be coherent with other waves, as an atomic load is.
  u8 offset_scale = 1;     // Multiplies the offset that a register gives.
};

}  // namespace emu
