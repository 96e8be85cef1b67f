// Loads a code object, and checks all that a launch will later take on trust.
#include "loader/code_object.h"

#include "loader/msgpack.h"

namespace emu {
namespace {

using enum Packed::Type;

constexpr u32 kMetadataNote = 32;
constexpr u64 kImageAlignment = 4096;
constexpr u32 kMaxKernargBytes = 1 << 20;
constexpr u32 kMaxScratchBytes = 128 << 10;
// On GFX9, a kernel that has its arguments preloaded opens with a loader for firmware that cannot
// do so.
constexpr u32 kPreloadHeaderBytes = 256;

const Target& target_of(const Elf& elf) {
  const u32 machine = field(elf.flags(), 7, 0);
  std::string known;
  for (const Target& target : targets()) {
    if (target.elf_machine == machine) return target;
    known += concat(known.empty() ? "" : ", ", target.name);
  }
  fail(FaultKind::wrong_target, "the code object is for the processor EF_AMDGPU_MACH ",
       Hex{machine}, "; the emulator runs ", known);
}

void require_at_most(const Kernel& kernel, std::string_view what, u64 value, u64 limit) {
  if (value > limit) corrupt("kernel ", kernel.name, " has ", value, " ", what, " > ", limit);
}

void read_arguments(const Packed& metadata, Kernel& kernel) {
  const u64 total = metadata.at(".kernarg_segment_size", number).number;
  require_at_most(kernel, "bytes of arguments", total, kMaxKernargBytes);
  kernel.kernarg_bytes = total;
  const Packed* arguments = metadata.find(".args", array);
  if (!arguments) return;
  for (const Packed& entry : arguments->items) {
    const u64 offset = entry.at(".offset", number).number, size = entry.at(".size", number).number;
    if (offset > total || size > total - offset) {
      corrupt("an argument of kernel ", kernel.name, " lies outside its ", total, " bytes");
    }
    const std::string_view kind = entry.at(".value_kind", text).text;
    auto& list = kind.starts_with("hidden_") ? kernel.hidden_arguments : kernel.arguments;
    list.push_back({std::string(kind), u32(offset), u32(size)});
  }
}

}  // namespace

CodeObject::CodeObject(std::vector<u8> file)
    : file_(std::move(file)),
      elf_(file_),
      target_(target_of(elf_)),
      image_(load_image()),
      program_(decode()) {
  const Packed metadata = parse_msgpack(elf_.note("AMDGPU", kMetadataNote));
  for (const Packed& kernel : metadata.at("amdhsa.kernels", array).items) {
    kernels_.push_back(read_kernel(kernel));
  }
}

std::span<u8> CodeObject::load_image() {
  storage_.resize(elf_.image_size() + kImageAlignment);
  const u64 padding = -reinterpret_cast<u64>(storage_.data()) % kImageAlignment;
  const auto image = std::span(storage_).subspan(padding, elf_.image_size());
  elf_.load_into(image);
  return image;
}

Program CodeObject::decode() const {
  const auto& segments = elf_.loadable_segments();
  const auto count = std::ranges::count_if(segments, &Elf::Segment::executable);
  if (count != 1) corrupt("it has ", count, " executable segments, not one");
  const Elf::Segment& code = *std::ranges::find_if(segments, &Elf::Segment::executable);
  return Program(target_, image_.subspan(code.address, code.file_size), code.address);
}

Kernel CodeObject::read_kernel(const Packed& metadata) const {
  Kernel kernel{};
  kernel.name = metadata.at(".name", text).text;
  const u64 address = elf_.symbol_address(metadata.at(".symbol", text).text);
  const Descriptor& descriptor = kernel.descriptor =
      Reader(image_, "a kernel descriptor", address).read<Descriptor>();
  require_at_most(kernel, "bytes of LDS", descriptor.lds_bytes, target_.lds_bytes);
  require_at_most(kernel, "bytes of scratch a lane", descriptor.scratch_bytes, kMaxScratchBytes);
  require_at_most(kernel, "preloaded dwords", descriptor.preload_dwords(),
                  descriptor.user_sgprs(target_));

  const u64 entry = address + descriptor.entry_offset;
  const bool has_header = descriptor.preload_dwords() && target_.is_gfx9();
  kernel.entry = program_.at(entry + (has_header ? kPreloadHeaderBytes : 0));
  if (!kernel.entry) {
    corrupt("kernel ", kernel.name, " starts at ", Hex{entry}, ", where there is no instruction");
  }
  const u64 largest = metadata.at(".max_flat_workgroup_size", number).number;
  kernel.max_workgroup_size = std::min<u64>(largest, kMaxWorkgroupSize);
  read_arguments(metadata, kernel);
  if (target_.lanes == 32 && !target_.is_gfx1250() && !descriptor.is_wave32())
    kernel.lacked = "wave64";
  if (const Packed* cluster = metadata.find(".cluster_dims", array)) {
    for (const Packed& extent : cluster->items) {
      if (extent.number > 1) kernel.lacked = "workgroup clusters";
    }
  }
  return kernel;
}

}  // namespace emu
