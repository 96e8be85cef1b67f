// The functions of rocke_emulator.h.
#include <utility>

#include "rocke_emulator.h"
#include "runtime/interrupt.h"
#include "runtime/runtime.h"

using namespace emu;

namespace {

std::string listing_line(const Target& target, const Instruction& in) {
  std::string line = concat(in.address, " ", in.size, " ", int{in.op != nullptr}, " ", in.mnemonic);
  if (in.dual) line += concat("::", in.dual->mnemonic);
  const auto list = [&](const Operand& operand) {
    if (operand.is_register())
      line += concat(" ", register_name(target, operand.reg, operand.dwords));
  };
  for (const Instruction* part = &in; part; part = part->dual.get()) {
    list(part->dst);
    list(part->flag);
    for (const Operand& source : part->src) list(source);
  }
  return line + "\n";
}

}  // namespace

const char* rocke_emulator_take_fault(const char** kind) {
  thread_local std::optional<Fault> taken;
  taken = std::exchange(this_thread().fault, std::nullopt);
  if (kind) *kind = taken ? name_of(taken->kind) : nullptr;
  return taken ? taken->message.c_str() : nullptr;
}

void rocke_emulator_take_counters(rocke_emulator_counters* counters) {
  const Counters taken = std::exchange(this_thread().counters, {});
  const auto executed = [&](Kind kind) { return taken.instructions[size_t(kind)]; };
  if (!counters) return;
  *counters = {
      .workgroups = taken.workgroups,
      .waves = taken.waves,
      .salu = executed(Kind::salu),
      .valu = executed(Kind::valu),
      .mfma = executed(Kind::mfma),
      .smem = executed(Kind::smem),
      .vmem = executed(Kind::vmem),
      .lds = executed(Kind::lds),
      .branch = executed(Kind::branch),
      .wait = executed(Kind::wait),
      .barrier = executed(Kind::barrier),
      .global_bytes_read = taken.global_bytes_read,
      .global_bytes_written = taken.global_bytes_written,
      .lds_bytes_read = taken.lds_bytes_read,
      .lds_bytes_written = taken.lds_bytes_written,
      .lds_bank_conflicts = taken.lds_bank_conflicts,
  };
}

void rocke_emulator_count_traffic(rocke_emulator_traffic* ranges, size_t count) {
  this_thread().counted.clear();
  for (size_t i = 0; ranges && i < count; ++i) this_thread().counted.push_back(&ranges[i]);
}

int rocke_emulator_set_checking(int on) { return std::exchange(this_thread().checking, on != 0); }

uint64_t rocke_emulator_set_instruction_limit(uint64_t limit) {
  return std::exchange(this_thread().instruction_limit, limit);
}

void rocke_emulator_set_interruptible_thread(uint64_t thread) { set_interruptible_thread(thread); }

int rocke_emulator_load(void** module, const void* image, size_t size) {
  return guarded([&] {
    required(module, "module");
    const auto* bytes = static_cast<const u8*>(required(image, "image"));
    auto object = std::make_shared<const CodeObject>(std::vector<u8>(bytes, bytes + size));
    *module = LockedRuntime()->add_module(std::move(object));
  });
}

const char* rocke_emulator_kernel_name(void* module, size_t index) {
  const char* name = nullptr;
  guarded([&] {
    const LockedRuntime runtime;
    const auto& kernels = runtime->modules.at(module).object->kernels();
    if (index < kernels.size()) name = kernels[index].name.c_str();
  });
  return name;
}

int64_t rocke_emulator_argument_size(void* function, size_t index) {
  int64_t size = -1;
  guarded([&] {
    const LockedRuntime runtime;
    const auto& arguments = runtime->functions.at(function).kernel->arguments;
    if (index < arguments.size()) size = arguments[index].size;
  });
  return size;
}

const char* rocke_emulator_listing(void* module) {
  thread_local std::string listing;
  const HipError status = guarded([&] {
    const std::shared_ptr object = LockedRuntime()->modules.at(module).object;
    listing.clear();
    for (const Instruction& in : object->program().instructions())
      listing += listing_line(object->target(), in);
  });
  return status == hipSuccess ? listing.c_str() : nullptr;
}
