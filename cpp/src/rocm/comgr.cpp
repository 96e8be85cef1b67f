#include "rocm/comgr.hpp"

#include <algorithm>
#include <map>
#include <mutex>

#include "rocm/errata.hpp"
#include "rocm/library.hpp"
#include "rocm/negation.hpp"

namespace rocke::comgr {
namespace {

using Handle = uint64_t;  // each of the header's handles is a struct of one uint64_t

enum : int { kSource = 1, kLog = 5, kBitcode = 6, kRelocatable = 7, kExecutable = 8 };
enum : int { kOpenCl12 = 1, kPreprocess = 0, kToBitcode = 2 };

// The constants that comgr 3 renumbered.
struct Numbering {
  int llvm_ir, to_relocatable, to_executable;
};

struct Step {
  int action, makes;
  std::vector<const char*> options;
};

class Comgr {
 public:
  Comgr() {
    size_t major = 0, minor = 0;
    reinterpret_cast<void (*)(size_t*, size_t*)>(symbol("get_version"))(&major, &minor);
    if (major != 3 && (major != 2 || minor < 8)) {
      fail(ROCKE_ERROR_COMPILE, library.path, " is comgr ", major, ".", minor,
           "; rocKE knows 2.8 to 3.x");
    }
    numbering = major == 2 ? Numbering{5, 6, 9} : Numbering{4, 4, 7};
    size_t count = 0;
    call("get_isa_count", &count);
    for (size_t index = 0; index < count; ++index) {
      const char* name = "";
      call("get_isa_name", index, &name);
      isas.emplace_back(name);
    }
    llvm_major = ask_for_llvm();
  }

  // Takes `source` through the steps.
  std::string run(const std::string& isa, std::string_view source, const char* name, int language,
                  std::vector<Step> steps) const {
    const std::scoped_lock lock(mutex_);  // comgr drives LLVM through global options
    Owner owner{*this, {}};
    Handle data = owner.make("create_data", "release_data", int{kSource});
    call("set_data", data, source.size(), source.data());
    call("set_data_name", data, name);
    const Handle info = owner.make("create_action_info", "destroy_action_info");
    call("action_info_set_isa_name", info, isa.c_str());
    call("action_info_set_language", info, language);
    call("action_info_set_logging", info, true);
    for (Step& step : steps) {
      const Handle inputs = owner.make("create_data_set", "destroy_data_set");
      const Handle outputs = owner.make("create_data_set", "destroy_data_set");
      call("data_set_add", inputs, data);
      call("action_info_set_option_list", info, step.options.data(), step.options.size());
      const bool failed = Library::invoke(symbol("do_action"), step.action, info, inputs, outputs);
      const int kind = failed ? kLog : step.makes;
      data = owner.make("action_data_get_data", "release_data", outputs, kind, size_t{0});
      if (failed) fail(ROCKE_ERROR_COMPILE, library.path, " rejects the kernel:\n", contents(data));
    }
    return contents(data);
  }

  const Library library{"amd_comgr", "ROCKE_COMGR_LIB", ROCKE_ERROR_COMPILE};
  Numbering numbering;
  std::vector<std::string> isas;
  int llvm_major;

 private:
  // Releases the handles that it made, last first.
  struct Owner {
    template <typename... Arguments>
    Handle make(const char* create, const char* destroy, Arguments... arguments) {
      void* const release = comgr.symbol(destroy);
      Handle handle = 0;
      comgr.call(create, arguments..., &handle);
      return handles.emplace_back(release, handle).second;
    }
    ~Owner() {
      for (; !handles.empty(); handles.pop_back()) {
        Library::invoke(handles.back().first, handles.back().second);
      }
    }

    const Comgr& comgr;
    std::vector<std::pair<void*, Handle>> handles;
  };

  void* symbol(const char* name) const { return library.symbol(cat("amd_comgr_", name).c_str()); }

  template <typename... Arguments>
  void call(const char* name, Arguments... arguments) const {
    if (const int status = Library::invoke(symbol(name), arguments...)) {
      fail(ROCKE_ERROR_COMPILE, "amd_comgr_", name, " failed with status ", status, " in ",
           library.path);
    }
  }

  std::string contents(Handle data) const {
    size_t size = 0;
    call("get_data", data, &size, static_cast<char*>(nullptr));
    std::string bytes(size, '\0');
    call("get_data", data, &size, bytes.data());
    return bytes;
  }

  // comgr's own version does not tell: 3.0 has come with LLVM 19, 20 and 22.
  int ask_for_llvm() const {
    if (!isas.empty()) {
      const std::string text = run(isas.back(), "llvm __clang_major__\n", "version.cl", kOpenCl12,
                                   {{kPreprocess, kSource, {"-cl-no-stdinc", "-nogpulib"}}});
      if (const size_t at = text.find("\nllvm "); at != text.npos) return std::atoi(&text[at + 6]);
    }
    fail(ROCKE_ERROR_COMPILE, library.path, " does not say which LLVM it holds");
  }

  mutable std::mutex mutex_;
};

const Comgr& loaded() {
  static const Comgr* const comgr = new Comgr;
  return *comgr;
}

}  // namespace

std::string flavor_among(const std::vector<std::string>& flavors) {
  std::map<int, std::string> by_version;
  for (const std::string& flavor : flavors) {
    if (flavor.starts_with("llvm")) by_version[std::atoi(&flavor[4])] = flavor;
  }
  if (by_version.empty()) fail(ROCKE_ERROR_COMPILE, "the target pack has no flavor of LLVM");
  const auto newer = by_version.upper_bound(loaded().llvm_major);
  return (newer == by_version.begin() ? newer : std::prev(newer))->second;
}

std::string compile(std::string_view llvm_ir, std::string_view triple, std::string_view processor) {
  const Comgr& comgr = loaded();
  const std::string isa = cat(triple, "--", processor);
  if (!std::ranges::count(comgr.isas, isa)) {
    fail(ROCKE_ERROR_COMPILE, comgr.library.path, " does not know ", processor,
         "; install a newer ROCm, or use the bundle's code objects");
  }
  if (processor == "gfx1250" && comgr.llvm_major < 23) {  // `_comgr.FIRST_LLVM` says why
    fail(ROCKE_ERROR_COMPILE, comgr.library.path, " has LLVM ", comgr.llvm_major,
         ", and gfx1250 needs AMD's 23; install a newer ROCm, or use the bundle's code objects");
  }
  const auto build = [&](std::string_view module) {
    const std::string optimized = comgr.run(isa, module, "kernel.ll", comgr.numbering.llvm_ir,
                                            {{kToBitcode, kBitcode, {"-O3", "-nogpulib", "-S"}}});
    return comgr.run(
        isa, with_scalar_negations(optimized), "kernel.ll", comgr.numbering.llvm_ir,
        {{kToBitcode, kBitcode, {"-O3", "-Xclang", "-disable-llvm-passes", "-nogpulib"}},
         {comgr.numbering.to_relocatable, kRelocatable, {"-O3", "-Xclang", "-disable-llvm-passes"}},
         {comgr.numbering.to_executable, kExecutable, {}}});
  };
  if (processor != errata::kProcessor) return build(llvm_ir);
  return errata::repaired(build(errata::with_packed_f32(std::string(llvm_ir))));
}

}  // namespace rocke::comgr
