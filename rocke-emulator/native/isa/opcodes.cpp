// Reads the lists of opcodes, and builds a target's table when it is first wanted.
#include "isa/opcodes.h"

#include <mutex>
#include <optional>

#include "base/fault.h"

namespace emu {
namespace {

constexpr auto npos = std::string_view::npos;

// Removes and returns the text before the first separator.
std::string_view take_until(std::string_view& text, std::string_view separators) {
  const std::string_view first = text.substr(0, text.find_first_of(separators));
  text.remove_prefix(std::min(first.size() + 1, text.size()));
  return first;
}

}  // namespace

void OpcodeTable::add_list(Space space, std::string_view list, std::string_view prefix, u32 base) {
  for (u32 number = 0; !list.empty();) {
    std::string_view entry = take_until(list, " \n");
    if (entry.empty()) continue;
    if (entry.find(':') != npos) {
      const std::string_view digits = take_until(entry, ":");
      std::from_chars(digits.data(), digits.data() + digits.size(), number);
    }
    while (!entry.empty()) {
      std::string_view choice = take_until(entry, "|");
      const std::string mnemonic = concat(prefix, take_until(choice, "@"));
      add(space, base + number, mnemonic, choice);
    }
    ++number;
  }
}

void OpcodeTable::add(Space space, u32 number, const std::string& mnemonic,
                      std::string_view only_on) {
  auto& opcodes = spaces_[u32(space)];
  if (number >= opcodes.size()) opcodes.resize(number + 1);
  const bool on_target =
      only_on == "rdna" ? !target_.is_gfx1250() : target_.name.starts_with(only_on);
  if (!opcodes[number].on_target) opcodes[number] = {mnemonic, on_target, lookup_(mnemonic)};
}

const Opcode& OpcodeTable::find(Space space, u32 number) const {
  const auto& opcodes = spaces_[u32(space)];
  return number < opcodes.size() ? opcodes[number] : unknown_;
}

const Opcode& find_opcode(const Target& target, Space space, u32 number) {
  struct Slot {
    std::once_flag built;
    std::optional<OpcodeTable> table;
  };
  static std::vector<Slot> slots(targets().size());
  Slot& slot = slots[&target - targets().data()];
  std::call_once(slot.built, [&] {
    slot.table.emplace(target.is_gfx9() ? gfx9::opcodes(target) : gfx11::opcodes(target));
  });
  return slot.table->find(space, number);
}

}  // namespace emu
