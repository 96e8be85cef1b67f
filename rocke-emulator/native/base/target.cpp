// The facts of each target.
#include "base/target.h"

#include "base/floats.h"

namespace emu {
namespace {

constexpr u64 kWhole[] = {~u64{0}};
constexpr u64 kHalves[] = {0xffffffff, 0xffffffffull << 32};
constexpr u64 kQuarters[] = {0xffff, 0xffffull << 16, 0xffffull << 32, 0xffffull << 48};
constexpr u64 kEighths[] = {0xff,          0xffull << 8,  0xffull << 16, 0xffull << 24,
                            0xffull << 32, 0xffull << 40, 0xffull << 48, 0xffull << 56};
// 128-bit reads pair up groups of four lanes that are not neighbours.
constexpr u64 kMixedEighths[] = {0x00f0000f,          0x000f00f0,          0xf0000f00,
                                 0x0f00f000,          0x00f0000full << 32, 0x000f00f0ull << 32,
                                 0xf0000f00ull << 32, 0x0f00f000ull << 32};
constexpr u64 kMixedQuarters[] = {0x0ff0f00f, 0xf00f0ff0, 0x0ff0f00full << 32, 0xf00f0ff0ull << 32};
constexpr std::span<const u64> kLow32{kHalves, 1}, kLow16s{kQuarters, 2}, kLow8s{kEighths, 4};

// The phases of writes, of 96-bit reads and of all the wave32 targets are assumed: consecutive
// lanes, as many as fill the banks.
constexpr Target kTargets[] = {
    {
        .name = "gfx942",
        .elf_machine = 0x4c,
        .generation = Generation::gfx9,
        .major = 9,
        .minor = 4,
        .lanes = 64,
        .vector_registers = 512,
        .compute_units = 304,
        .lds_bytes = 65536,
        .widest_load_to_lds = 4,
        .fp8 = &kE4M3Fnuz,
        .bf8 = &kE5M2Fnuz,
        .lds_reads = {{32, kHalves}, {32, kQuarters}, {32, kEighths}, {32, kMixedEighths}},
        .lds_writes = {{32, kHalves}, {32, kQuarters}, {32, kEighths}, {32, kEighths}},
    },
    {
        .name = "gfx950",
        .elf_machine = 0x4f,
        .generation = Generation::gfx9,
        .major = 9,
        .minor = 5,
        .lanes = 64,
        .vector_registers = 512,
        .compute_units = 256,
        .lds_bytes = 163840,
        .widest_load_to_lds = 16,
        .fp8 = &kE4M3,
        .bf8 = &kE5M2,
        .lds_reads = {{64, kWhole}, {64, kHalves}, {32, kEighths}, {64, kMixedQuarters}},
        .lds_writes = {{64, kWhole}, {32, kQuarters}, {32, kEighths}, {32, kEighths}},
    },
    {
        .name = "gfx1151",
        .elf_machine = 0x4a,
        .generation = Generation::gfx11,
        .major = 11,
        .minor = 5,
        .lanes = 32,
        .vector_registers = 256,
        .compute_units = 40,
        .lds_bytes = 65536,
        .widest_load_to_lds = 0,
        .fp8 = &kE4M3,
        .bf8 = &kE5M2,
        .lds_reads = {{32, kLow32}, {32, kLow16s}, {32, kLow8s}, {32, kLow8s}},
        .lds_writes = {{32, kLow32}, {32, kLow16s}, {32, kLow8s}, {32, kLow8s}},
    },
    {
        .name = "gfx1201",
        .elf_machine = 0x4e,
        .generation = Generation::gfx12,
        .major = 12,
        .minor = 0,
        .lanes = 32,
        .vector_registers = 256,
        .compute_units = 64,
        .lds_bytes = 65536,
        .widest_load_to_lds = 0,
        .fp8 = &kE4M3,
        .bf8 = &kE5M2,
        .lds_reads = {{32, kLow32}, {32, kLow16s}, {32, kLow8s}, {32, kLow8s}},
        .lds_writes = {{32, kLow32}, {32, kLow16s}, {32, kLow8s}, {32, kLow8s}},
    },
    {
        .name = "gfx1250",
        .elf_machine = 0x49,
        .generation = Generation::gfx1250,
        .major = 12,
        .minor = 5,
        .lanes = 32,
        .vector_registers = 1024,
        .compute_units = 256,
        .lds_bytes = 327680,
        .widest_load_to_lds = 16,
        .fp8 = &kE4M3,
        .bf8 = &kE5M2,
        .lds_reads = {{64, kLow32}, {64, kLow32}, {64, kLow16s}, {64, kLow16s}},
        .lds_writes = {{64, kLow32}, {64, kLow32}, {64, kLow16s}, {64, kLow16s}},
    },
};

}  // namespace

std::span<const Target> targets() { return kTargets; }

}  // namespace emu
