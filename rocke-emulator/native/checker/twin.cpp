// Runs the twin, and traces taint back to the read that it came from.
#include "checker/twin.h"

#include "loader/code_object.h"
#include "machine/global_memory.h"

namespace emu {
namespace {

// Large in every integer and floating-point format, and unlike its neighbours in sign and value.
u8 garbage_at(u32 address, Garbage garbage) {
  if (garbage == Garbage::zero) return 0;
  const bool negative = std::popcount(address / 4) % 2 == (garbage == Garbage::large);
  const u8 magnitude = address % 2 ? 0x74 : 0x40 | (address * 0x9e3779b1) >> 27;
  return magnitude | negative << 7;
}

}  // namespace

Twin::Twin(std::span<const Wave> waves, const Environment& environment, const LdsShadow& shadow,
           Site first_read, Garbage garbage)
    : waves_(waves.begin(), waves.end()),
      lds_(environment.lds.begin(), environment.lds.end()),
      environment_{environment.target, environment.object, lds_,
                   environment.global, &uncounted_,        nullptr,
                   environment.waves},
      origins_(waves.size(), Origins(reg::v0 + environment.target->vector_registers)),
      latest_origin_(first_read) {
  for (Wave& wave : waves_) wave.env = &environment_;
  for (u32 address = 0; address < lds_.size(); ++address) {
    if (!shadow.is_written(address)) lds_[address] = garbage_at(address, garbage);
  }
}

std::optional<Fault> Twin::follow(const Wave& wave, const Instruction& in, bool read_unwritten) {
  const Site here{wave.index, &in};
  Wave& twin = waves_[wave.index];
  twin.next = &in + 1;
  twin.has_signalled = false;  // The real wave alone keeps count of barriers.
  environment_.global->replay();
  const char* reached = nullptr;
  try {
    execute(wave, in);
  } catch (const Fault&) {
    reached = "an operand that it can make illegal";
  }
  if (!environment_.global->finish_replay()) {
    reached = in.op->has(kStores) ? "a store to global memory" : "the address of a load";
  }
  if (twin.next != wave.next) reached = "a branch";

  Site origin = read_unwritten ? here : origin_of_sources(wave.index, in);
  const Site dual_origin = in.dual ? origin_of_sources(wave.index, *in.dual) : Site{};
  if (!origin.instruction) origin = latest_origin_;
  if (reached)
    return Fault{FaultKind::uninitialised_lds, concat("uninitialised LDS reaches ", reached),
                 origin, here};
  const auto note = [&](u32 first, u32 count) {
    for (u32 number = first; number < first + count; ++number) {
      const bool tainted = is_tainted(wave, number);
      origins_[wave.index][number] = tainted ? origin : Site{};
      if (tainted) latest_origin_ = origin;
    }
  };
  note(in.dst.reg, in.dst.dwords);
  note(in.flag.reg, in.flag.dwords);
  if (in.op->has(kWritesSource)) note(in.src[0].reg, 1);
  if (wave.mode.indexes_vgprs() || in.op->has(kIndexed))
    note(reg::v0, environment_.object->program().vgprs());
  if (in.dual) {
    origin = dual_origin.instruction ? dual_origin : latest_origin_;
    note(in.dual->dst.reg, in.dual->dst.dwords);
  }
  return std::nullopt;
}

void Twin::execute(const Wave& wave, const Instruction& in) {
  Wave& twin = waves_[wave.index];
  if (in.kind == Kind::mfma && !origin_of_sources(wave.index, in).instruction) {
    // Most of the time goes on products that no garbage enters.
    std::copy_n(&wave.row(in.dst.reg), in.dst.dwords, &twin.row(in.dst.reg));
  } else if (in.kind == Kind::smem && !in.op->has(kLoads) && in.dst.present()) {
    twin.set_uniform(in.dst, wave.uniform(in.dst));  // The clock would have moved on.
  } else {
    in.run(twin, in);
  }
}

bool Twin::is_tainted(const Wave& wave, u32 number) const {
  const Wave& twin = waves_[wave.index];
  return number >= reg::v0 ? wave.row(number) != twin.row(number)
                           : wave.scalars[number] != twin.scalars[number];
}

Site Twin::origin_of_sources(u32 wave, const Instruction& in) const {
  for (const Operand& source : in.src) {
    for (u32 i = 0; source.is_register() && i < source.dwords; ++i) {
      if (const Site origin = origins_[wave][source.reg + i]; origin.instruction) return origin;
    }
  }
  return {};
}

}  // namespace emu
