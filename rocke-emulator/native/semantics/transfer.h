// Moves data between registers and memory. LDS, buffer and flat instructions all come through here.
#pragma once

#include "machine/wave.h"

namespace emu {

// What each lane moves, in memory order. For an atomic: its operand, and then its second one.
struct alignas(64) Payload {
  u32 lanes[kLanes][4];
};

struct LdsAccess {
  enum class Action { read, write, update };

  Action action;
  const Row& addresses;
  u64 lanes;
  u32 bytes;
  Payload& payload;
};

struct GlobalAccess {
  LdsAccess::Action action;
  const u64* addresses;  // By lane.
  u64 lanes;
  u32 bytes;
  const Payload* payload = nullptr;  // Of a store.
};

// Calls `function.operator()<N>()` with the size as a constant, so that copies are single moves.
template <class Function>
void with_size(u32 bytes, Function function) {
  switch (bytes) {
    case 1: return function.template operator()<1>();
    case 2: return function.template operator()<2>();
    case 4: return function.template operator()<4>();
    case 8: return function.template operator()<8>();
    case 12: return function.template operator()<12>();
    default: return function.template operator()<16>();
  }
}

// Takes a store's data from registers, into each lane's payload from dword `first` on.
void gather(const Wave& wave, const Instruction& in, const Operand& source, Payload& payload,
            u32 first = 0);

// Extends the bytes of a narrow load to a dword.
void extend(const Instruction& in, Payload& payload);

// Puts a load's data in the active lanes of the registers from `first` on.
void scatter(Wave& wave, const Instruction& in, u32 first, Payload& payload);

// What gfx1250's transposing loads do to the 8 elements, of `bytes` in all, that each lane has
// read.
void transpose_wave32(u32 bytes, Payload& payload);

// Applies an atomic to memory that no other thread can see. The payload becomes the old value.
void update_in_place(const Semantics& op, u8* memory, u32 (&payload)[4]);

// Of the lanes that write at these LDS addresses, those that mean to. On gfx1250, Triton turns a
// lane off by giving it the address 2^31 - 1, to which an immediate may be added.
u64 without_masked_lanes(const Wave& wave, const Row& addresses, u64 lanes);

// Out of range, a read gives zero and a write is dropped (section 3.6.1), unless that is checked.
void access_lds(Wave& wave, const Instruction& in, LdsAccess access);

}  // namespace emu
