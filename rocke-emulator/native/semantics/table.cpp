// Collects the families of instructions into one table.
#include "semantics/table.h"

#include <unordered_map>

namespace emu {
namespace {

struct FullTable final : Table {
  FullTable() {
    for (const auto add_family : {add_scalar, add_control, add_valu_integer, add_valu_float,
                                  add_valu_convert, add_valu_gfx11, add_cross_lane, add_matrix,
                                  add_wmma, add_lds, add_scalar_memory, add_memory}) {
      add_family(*this);
    }
  }

  void add(std::string_view mnemonic, const Semantics& semantics) override {
    entries.emplace(mnemonic, semantics);
  }

  const Semantics& at(const std::string& mnemonic) const override { return entries.at(mnemonic); }

  std::unordered_map<std::string, Semantics> entries;
};

}  // namespace

const Semantics* find_semantics(const std::string& mnemonic) {
  static const FullTable table;
  const auto found = table.entries.find(mnemonic);
  return found == table.entries.end() ? nullptr : &found->second;
}

}  // namespace emu
