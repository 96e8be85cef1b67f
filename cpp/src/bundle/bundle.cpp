#include "bundle/bundle.hpp"

#include <algorithm>
#include <bit>
#include <fstream>

#include "bundle/allocations.hpp"
#include "ir/passes.hpp"
#include "rocm/comgr.hpp"
#include "support/fork.hpp"
#include "support/sha256.hpp"

namespace rocke {
namespace {

namespace fs = std::filesystem;

constexpr size_t kMaxSelections = 4096;
constexpr size_t kMaxBundleBytes = size_t{1} << 32;
constexpr std::string_view kOutdated =
    "rebuild the bundle: it is of version 1, whose kernels trust lengths and offsets on the "
    "device, leave unused rows of results unwritten, can be wrong in 8-bit attention, in gradients "
    "at large scores and for blocks that are listed twice, and may hold an instruction that some "
    "GPUs miscompute, and whose arrays C cannot check for overlap";

// Not even by a link does a path leave the folder.
std::string read(const fs::path& folder, std::string_view name) {
  std::error_code error;
  const fs::path root = fs::canonical(folder, error);
  const fs::path path = error ? root : fs::canonical(root / name, error);
  if (error) fail(ROCKE_ERROR_FORMAT, "cannot read ", name, ": ", error.message());
  if (std::ranges::mismatch(root, path).in1 != root.end()) {
    fail(ROCKE_ERROR_FORMAT, "the path ", quote(name), " could leave the bundle");
  }
  const uintmax_t size = fs::file_size(path, error);
  if (error) fail(ROCKE_ERROR_FORMAT, name, " is not a plain file");
  if (size > kMaxFileBytes) {
    fail(ROCKE_ERROR_FORMAT, name, " has ", size, " bytes; the limit is ", kMaxFileBytes);
  }
  std::string data(size, '\0');
  if (!std::ifstream(path, std::ios::binary).read(data.data(), std::ssize(data))) {
    fail(ROCKE_ERROR_FORMAT, "cannot read ", name);
  }
  return data;
}

std::string read(const fs::path& folder, const File& file) {
  std::string data = read(folder, file.path);
  if (data.size() != file.size) {
    fail(ROCKE_ERROR_FORMAT, file.path, " has ", data.size(), " bytes, not ", file.size);
  }
  if (sha256(data) != file.sha256) {
    fail(ROCKE_ERROR_FORMAT, file.path, " was altered: its checksum differs");
  }
  return data;
}

std::string key_of(const std::string& family, const Fields& fields) {
  std::string key;
  key.reserve(256);
  key.append(family.c_str(), family.size() + 1);
  for (const auto& [name, field] : fields) {
    key.append(name.c_str(), name.size() + 1) += static_cast<char>(field.index());
    std::visit(
        [&]<typename Kind>(const Kind& value) {
          if constexpr (std::is_arithmetic_v<Kind>) {
            key.append(reinterpret_cast<const char*>(&value), sizeof value);
          } else {
            key.append(value.c_str(), value.size() + 1);
          }
        },
        field);
  }
  return key;
}

}  // namespace

Bundle::Bundle(const fs::path& folder, std::string_view arch, uint32_t flags)
    : manifest(read(folder, "manifest.json"), arch), code_(manifest.kernels.size()) {
  if (checksum_of(manifest.json["targets"]) != manifest.json["checksum"].text()) {
    fail(ROCKE_ERROR_FORMAT, "manifest.json was altered: its checksum differs");
  }
  if (manifest.build_id != rocke_build_id()) {
    warning = cat("the bundle's build id is ", quote(manifest.build_id, 64),
                  ", and this engine's is ", quote(rocke_build_id()));
    if (flags & ROCKE_OPEN_EXACT_BUILD) fail(ROCKE_ERROR_VERSION, warning);
  }
  if (manifest.version == 1) warning = cat(kOutdated, warning.empty() ? "" : "; also, ", warning);
  size_t total = 0;
  for (const StoredKernel& kernel : manifest.kernels) {
    total += kernel.ir.size + (kernel.binary ? kernel.binary->size : 0);
  }
  if (total > kMaxBundleBytes) {
    fail(ROCKE_ERROR_FORMAT, "its kernels have ", total, " bytes; the limit is ", kMaxBundleBytes);
  }
  pack_ = read(folder, *manifest.pack);
  for (size_t i = 0; i < code_.size(); ++i) {
    const StoredKernel& kernel = manifest.kernels[i];
    std::string ir = read(folder, kernel.ir);
    std::string binary = kernel.binary ? read(folder, *kernel.binary) : "";
    if (binary.empty() || flags & ROCKE_OPEN_COMPILE) {
      code_[i].ir = std::move(ir);
    } else {
      code_[i].binary = std::move(binary);
    }
  }
  if (manifest.api != "hip") return;
  const std::vector<hip::Gpu> gpus = hip::local_gpus();
  const auto processor = [](const hip::Gpu& gpu) { return base_arch(gpu.arch); };
  const auto gpu = std::ranges::find(gpus, manifest.processor, processor);
  if (gpu != gpus.end() && gpu->compute_units > 0) compute_units_ = gpu->compute_units;
}

Bundle::~Bundle() {
  std::set<int> devices;
  for (const Code& code : code_) {
    for (const auto& [device, module] : code.modules) devices.insert(device);
  }
  for (const int device : devices) hip::finish(device);
}

std::shared_ptr<const Selection> Bundle::remembered(std::string key, auto make) const {
  {
    const auto gate = no_fork();
    const std::shared_lock lock(selections_mutex_);
    if (const auto found = selections_.find(key); found != selections_.end()) return found->second;
  }
  auto selection = std::make_shared<const Selection>(make());
  const auto gate = no_fork();
  const std::scoped_lock lock(selections_mutex_);
  if (selections_.size() >= kMaxSelections) selections_.clear();
  return selections_[std::move(key)] = std::move(selection);
}

std::shared_ptr<const Selection> Bundle::select(const std::string& family,
                                                const Fields& fields) const {
  return remembered(key_of(family, fields),
                    [&] { return rocke::select(manifest, family, fields, compute_units_); });
}

std::shared_ptr<const Selection> Bundle::fitted(const Selection& selection,
                                                std::span<const uint64_t> addresses) const {
  const Sizes sizes = sizes_that_fit(selection.arrays, addresses);
  if (sizes.empty()) return nullptr;
  // A name with no type after it ends the key of no problem.
  std::string key = key_of(selection.family, selection.fields);
  for (const auto& [input, size] : sizes) write(key, input, "=", size, ",");
  return remembered(std::move(key), [&] { return narrow(manifest, selection, sizes); });
}

void* Bundle::function(size_t kernel, int device) const {
  Code& code = code_[kernel];
  {
    const auto gate = no_fork();
    const std::scoped_lock lock(code.mutex);
    if (const auto found = code.modules.find(device); found != code.modules.end()) {
      return found->second->function();
    }
  }
  if (const std::string arch = hip::arch_of(device); base_arch(arch) != manifest.processor) {
    fail(ROCKE_ERROR_ARCH, "the bundle was opened for ", manifest.arch, ", but device ", device,
         " is ", arch);
  }
  // Of threads that load it at once, all but the first unload theirs.
  auto module = std::make_unique<hip::Module>(binary_of(code), manifest.kernels[kernel].name);
  const auto gate = no_fork();
  const std::scoped_lock lock(code.mutex);
  return code.modules.try_emplace(device, std::move(module)).first->second->function();
}

const std::string& Bundle::binary_of(Code& code) const {
  const auto gate = no_fork();
  const std::scoped_lock lock(code.mutex);
  if (code.binary.empty()) {
    const Target target = Target::parse(pack_);
    const Kernel source = parse(code.ir);
    require_none(source, verify(source, target));
    const std::string flavor = comgr::flavor_among(keys_of(target.flavors));
    code.binary =
        comgr::compile(lower(source, target, flavor, false), target.triple, manifest.processor);
  }
  return code.binary;
}

std::vector<void*> Bundle::prepare(const Selection& selection) const {
  if (manifest.api != "hip") {
    fail(ROCKE_ERROR_LAUNCH, manifest.arch, " launches through ", manifest.api,
         ", and the C runtime only through HIP");
  }
  const int device = hip::current_device();
  std::vector<void*> functions;
  for (const Selection::Step& step : selection.steps) {
    functions.push_back(function(step.kernel, device));
  }
  return functions;
}

void Bundle::launch(const Selection& selection, std::span<const rocke_array> arrays,
                    void* workspace, size_t workspace_bytes, void* stream) const {
  static_assert(std::endian::native == std::endian::little, "an argument is its word's low bytes");
  const std::vector<uint64_t> addresses =
      addresses_of(selection.arrays, arrays, workspace, workspace_bytes);
  const bool has_work = !std::ranges::all_of(selection.steps, &Selection::Step::is_empty);
  if (has_work) {
    require_in_memory(selection.arrays, addresses);
    require_apart(selection.arrays, addresses);
  }
  const std::vector<void*> functions = prepare(selection);
  if (!has_work) return;
  // These two may need HIP, which `prepare` has found.
  require_bounds_apart(selection.arrays, addresses);
  const std::shared_ptr<const Selection> narrowed = fitted(selection, addresses);
  for (size_t at = 0; at < functions.size(); ++at) {
    const Selection::Step& step = (narrowed ? *narrowed : selection).steps[at];
    if (step.is_empty()) continue;
    std::vector<void*> pointers;
    pointers.reserve(step.arguments.size());
    for (const auto& [bits, array] : step.arguments) {
      pointers.push_back(const_cast<uint64_t*>(array ? &addresses[*array] : &bits));
    }
    hip::launch(functions[at], step.grid, manifest.kernels[step.kernel].threads, stream,
                pointers.data());
  }
}

}  // namespace rocke
