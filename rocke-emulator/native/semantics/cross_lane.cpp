// The instructions that move values between lanes, or between registers as a whole.
#include "base/fault.h"
#include "checker/checker.h"
#include "semantics/valu.h"

namespace emu {
namespace {

// The lane that DPP reads, or a negative number if there is none (section 13.3.9).
i32 dpp_source(u32 control, i32 lane) {
  const i32 row = lane & ~15, column = lane & 15, amount = control & 15;
  if (control & Dpp::kSelectsOf8) return (lane & ~7) | (control >> 3 * (lane & 7) & 7);
  if (control < 0x100) return (lane & ~3) | (control >> 2 * (lane & 3) & 3);  // quad_perm
  switch (control & ~15) {
    case 0x100: return column + amount < 16 ? lane + amount : -1;  // row_shl
    case 0x110: return column >= amount ? lane - amount : -1;      // row_shr
    case 0x120: return row | ((column - amount) & 15);             // row_ror
    case 0x150: return row | amount;                               // row_newbcast, row_share
    case 0x160: return lane ^ amount;                              // row_xmask
  }
  switch (control) {
    case 0x130: return lane < 63 ? lane + 1 : -1;  // wave_shl
    case 0x134: return (lane + 1) & 63;            // wave_rol
    case 0x138: return lane - 1;                   // wave_shr
    case 0x13c: return (lane - 1) & 63;            // wave_ror
    case 0x140: return lane ^ 15;                  // row_mirror
    case 0x141: return lane ^ 7;                   // row_half_mirror
    case 0x142: return row - 1;                    // row_bcast:15
    default: return lane >= 32 ? 31 : -1;          // row_bcast:31
  }
}

void read_first_lane(Wave& wave, const Instruction& in) {
  wave.set_uniform(in.dst, wave.lane_value(in.src[0], std::countr_zero(wave.exec()) % kLanes));
}

void read_lane(Wave& wave, const Instruction& in) {
  wave.set_uniform(in.dst, wave.lane_value(in.src[0], wave.wrap(wave.uniform(in.src[1]))));
}

void write_lane(Wave& wave, const Instruction& in) {
  wave.row(in.dst.reg)[wave.wrap(wave.uniform(in.src[1]))] = wave.uniform(in.src[0]);
}

// Exchanges the destination's lanes that have bit `variant` set with the source's that lack it; or,
// if `variant` is 0, the two registers.
void swap_lanes(Wave& wave, const Instruction& in) {
  if (!in.src[0].is_vector())
    fail(FaultKind::illegal_instruction, "it can swap only vector registers");
  const u32 distance = in.op->variant;
  Row first = wave.row(in.dst.reg), second = wave.row(in.src[0].reg);
  for (u32 lane = 0; lane < kLanes; ++lane) {
    if (!(lane & distance)) std::swap(first[lane + distance], second[lane]);
  }
  u64 upper = 0;
  for (u32 lane = 0; lane < kLanes; ++lane) upper |= u64{(lane & distance) == distance} << lane;
  observe_lanes(wave, (wave.exec() & upper) >> distance | (wave.exec() & ~upper) << distance);
  wave.set_row(in.dst.reg, first, wave.exec() & upper);
  wave.set_row(in.src[0].reg, second, wave.exec() & upper >> distance);
}

void swap_halves(Wave& wave, const Instruction& in) {
  if (!in.src[0].is_vector())
    fail(FaultKind::illegal_instruction, "it can swap only vector registers");
  const auto half_at = [&](const Operand& operand, u32 lane) {
    return reinterpret_cast<u8*>(&wave.row(operand.reg)[lane]) + 2 * (operand.part == Part::high);
  };
  for (const u32 lane : SetBits{wave.exec()}) {
    u8 *first = half_at(in.dst, lane), *second = half_at(in.src[0], lane);
    const u16 old = load<u16>(first);
    store(first, load<u16>(second));
    store(second, old);
  }
}

// Each lane picks one of 16: from its own row, or the other row if the variant is 16. The picks are
// 4 bits each of two scalars, or else in a VGPR. OPSEL[0] reads inactive lanes too; without it,
// OPSEL[1] takes them for zero, and otherwise leaves the result unwritten.
void permute_rows(Wave& wave, const Instruction& in) {
  const u64 picks = join(wave.lane_value(in.src[1], 0), wave.lane_value(in.src[2], 0));
  const u64 readable = bit(in.op_sel, 0) ? kAllLanes : wave.exec();
  u64 written = wave.exec(), read = 0;
  Row result;
  for (const u32 lane : SetBits{wave.exec()}) {
    const u32 pick =
        in.src[2].present() ? picks >> 4 * (lane % 16) : wave.lane_value(in.src[1], lane);
    const u32 source = ((lane & 16) ^ in.op->variant) | pick % 16;
    result[lane] = bit(readable, source) ? wave.lane_value(in.src[0], source) : 0;
    if (!bit(readable, source) && !bit(in.op_sel, 1)) written &= ~(u64{1} << lane);
    read |= u64{1} << source;
  }
  if (!bit(in.op_sel, 0)) observe_lanes(wave, read);
  wave.set_row(in.dst.reg, result, written);
}

enum GroupPermutation { kBroadcast, kUp, kDown, kXor };

// Within groups of a power of two lanes. Inactive lanes are read too.
void permute_groups(Wave& wave, const Instruction& in) {
  const u32 amount = wave.lane_value(in.src[1], 0), width = wave.lane_value(in.src[2], 0);
  if (!std::has_single_bit(width) || width > wave.lanes())
    fail(FaultKind::illegal_instruction, "a wave has no groups of ", width, " lanes");
  const auto source_of = [&](u32 lane) {
    const u32 place = lane % width, first = lane - place;
    switch (in.op->variant) {
      case kBroadcast: return first + amount % width;
      case kUp: return place < amount ? lane : lane - amount;
      case kDown: return u64{place} + amount < width ? lane + amount : lane;
      default: return (lane ^ amount) < first + width ? lane ^ amount : lane;
    }
  };
  Row result;
  for (const u32 lane : SetBits{wave.exec()})
    result[lane] = wave.lane_value(in.src[0], source_of(lane));
  wave.set_row(in.dst.reg, result, wave.exec());
}

// OPSEL picks a register of each 64-bit source.
void move_pair(Wave& wave, const Instruction& in) {
  Row rows[2];
  for (u32 i = 0; i < 2; ++i) {
    const Operand& source = in.src[i];
    const bool high = source.part == Part::high;
    if (source.is_vector()) {
      rows[i] = wave.row(source.reg + high);
    } else {
      rows[i].fill(wave.uniform(source) >> 32 * high);
    }
  }
  for (u32 i = 0; i < 2; ++i) wave.set_row(in.dst.reg + i, rows[i], wave.exec());
}

// The LDS's crossbar, used without its memory (section 12.13). An inactive lane gives zero,
// unless the variant is set.
template <class Source>
void gather(Wave& wave, const Instruction& in, const Row& values, Source source_of) {
  Row result;
  u64 read = 0;
  for (u32 lane = 0; lane < kLanes; ++lane) {
    const u32 source = source_of(lane);
    read |= u64{bit(wave.exec(), lane)} << source;
    result[lane] = in.op->variant || bit(wave.exec(), source) ? values[source] : 0;
  }
  if (!in.op->variant) observe_lanes(wave, read);
  wave.set_row(in.dst.reg, result, wave.exec());
}

u32 addressed_lane(const Wave& wave, const Instruction& in, u32 lane) {
  return wave.wrap((wave.row(in.src[kAddress].reg)[lane] + in.immediate) / 4);
}

void permute_backward(Wave& wave, const Instruction& in) {
  gather(wave, in, wave.row(in.src[kData].reg),
         [&](u32 lane) { return addressed_lane(wave, in, lane); });
}

void permute_forward(Wave& wave, const Instruction& in) {
  Row result = {};
  for (const u32 lane : SetBits{wave.exec()}) {
    result[addressed_lane(wave, in, lane)] = wave.row(in.src[kData].reg)[lane];
  }
  wave.set_row(in.dst.reg, result, wave.exec());
}

// The source within a lane's group of 32.
u32 swizzle_source(u32 pattern, u32 lane) {
  const u32 mask = field(pattern, 4, 0), middle = field(pattern, 9, 5);
  if (pattern >= 0xe000)
    return reverse_bits(lane, 5) >> std::popcount(mask) | (lane & mask);  // FFT
  if (pattern >= 0xc000)
    return (lane & mask) | ((bit(pattern, 10) ? lane - middle : lane + middle) & ~mask);
  if (pattern >= 0x8000) return (lane & ~3) | (pattern >> 2 * (lane & 3) & 3);
  return ((lane & mask) | middle) ^ field(pattern, 14, 10);
}

void swizzle(Wave& wave, const Instruction& in) {
  gather(wave, in, wave.row(in.src[kAddress].reg),
         [&](u32 lane) { return (lane & 32) | swizzle_source(in.immediate, lane % 32) % 32; });
}

}  // namespace

u64 dpp_sources(u32 control, Row& sources) {
  u64 valid = 0;
  for (u32 lane = 0; lane < kLanes; ++lane) {
    const i32 source = dpp_source(control, lane);
    sources[lane] = source < 0 ? lane : source;
    valid |= u64{source >= 0} << lane;
  }
  return valid;
}

void add_cross_lane(Table& table) {
  constexpr Type b32 = Type::uint32;
  table.add("v_readfirstlane_b32",
            {.run = read_first_lane, .dst = b32, .src = {b32}, .traits = kScalarResult});
  table.add("v_readlane_b32",
            {.run = read_lane, .dst = b32, .src = {b32, b32}, .traits = kScalarResult});
  table.add("v_writelane_b32", {.run = write_lane, .dst = b32, .src = {b32, b32}});
  table.add("v_pk_mov_b32", {.run = move_pair, .dst = b32, .src = {b32, b32}, .traits = kPacked});
  const Semantics swap{.run = swap_lanes, .dst = b32, .src = {b32}, .traits = kWritesSource};
  table.add("v_swap_b32", swap);
  table.add("v_permlane16_swap_b32", swap.as_variant(16));
  table.add("v_permlane32_swap_b32", swap.as_variant(32));
  table.add(
      "v_swap_b16",
      {.run = swap_halves, .dst = Type::uint16, .src = {Type::uint16}, .traits = kWritesSource});
  for (const auto& [name, row] : {std::pair{"v_permlane16", 0u}, {"v_permlanex16", 16u}}) {
    table.add(concat(name, "_b32"),
              {.run = permute_rows, .dst = b32, .src = {b32, b32, b32}, .variant = row});
    table.add(concat(name, "_var_b32"),
              {.run = permute_rows, .dst = b32, .src = {b32, b32}, .variant = row});
  }
  const Semantics in_groups{.run = permute_groups, .dst = b32, .src = {b32, b32, b32}};
  table.add("v_permlane_bcast_b32", in_groups.as_variant(kBroadcast));
  table.add("v_permlane_up_b32", in_groups.as_variant(kUp));
  table.add("v_permlane_down_b32", in_groups.as_variant(kDown));
  table.add("v_permlane_xor_b32", in_groups.as_variant(kXor));
  // It swaps the halves of a wave64, and leaves a wave32 alone.
  table.add("v_permlane64_b32",
            {.run = [](Wave&, const Instruction&) {}, .dst = b32, .src = {b32}});
  const auto crossbar = [](Handler run, u32 traits) {
    return Semantics{.run = run, .kind = Kind::lds, .traits = traits, .bytes = 4};
  };
  table.add("ds_bpermute_b32", crossbar(permute_backward, kLoads | kStores));
  table.add("ds_bpermute_fi_b32", crossbar(permute_backward, kLoads | kStores).as_variant(1));
  table.add("ds_permute_b32", crossbar(permute_forward, kLoads | kStores));
  table.add("ds_swizzle_b32", crossbar(swizzle, kLoads));
}

}  // namespace emu
