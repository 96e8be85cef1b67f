// Runs the twin, and traces taint back to the read that it came from.
#include "checker/twin.h"

#include "machine/global_memory.h"

namespace emu {
namespace {

// The real LDS holds NaN, which min and max discard. So the twin's holds large numbers of both
// signs, in every format of 16 bits or more.
u8 other_garbage(u32 address) {
  const bool negative = std::popcount(address / 4) % 2;
  return address % 2 == 0 ? 0x00 : negative ? 0xf4 : 0x74;
}

}  // namespace

Twin::Twin(std::span<const Wave> waves, const Environment& environment, const LdsShadow& shadow,
           Site first_read)
    : waves_(waves.begin(), waves.end()),
      lds_(environment.lds.begin(), environment.lds.end()),
      environment_{environment.target, environment.object, lds_,
                   environment.global, &uncounted_,        nullptr},
      origins_(waves.size()),
      latest_origin_(first_read) {
  for (Wave& wave : waves_) wave.env = &environment_;
  for (u32 address = 0; address < lds_.size(); ++address) {
    if (!shadow.is_written(address)) lds_[address] = other_garbage(address);
  }
}

std::optional<Fault> Twin::follow(const Wave& wave, const Instruction& in, bool read_unwritten) {
  const Site here{wave.index, &in};
  Wave& twin = waves_[wave.index];
  twin.next = &in + 1;
  environment_.global->replay();
  const char* reached = nullptr;
  try {
    in.run(twin, in);
  } catch (const Fault&) {
    reached = "an operand that it can make illegal";
  }
  if (!environment_.global->finish_replay()) {
    reached = in.op->has(kStores) ? "a store to global memory" : "the address of a load";
  }
  if (twin.next != wave.next) reached = "a branch";

  const Site origin = read_unwritten ? here : origin_of_sources(wave.index, in);
  if (reached)
    return Fault{FaultKind::uninitialised_lds, concat("uninitialised LDS reaches ", reached),
                 origin, here};
  for (const Operand* result : {&in.dst, &in.flag}) {
    for (u32 number = result->reg; number < u32(result->reg + result->dwords); ++number) {
      const bool tainted = is_tainted(wave, number);
      origins_[wave.index][number] = tainted ? origin : Site{};
      if (tainted) latest_origin_ = origin;
    }
  }
  return std::nullopt;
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
  return latest_origin_;
}

}  // namespace emu
