#include "api/boundary.hpp"

using rocke::given;
using rocke::guarded;
using rocke::result_at;

namespace {

std::string_view text_of(const char* text, size_t size) {
  return {given(text, size, "the text").data(), size};
}

void require_valid(const rocke_kernel* kernel, const rocke_target* target) {
  if (given(kernel, "kernel")->verified_for == given(target, "target")->serial) return;
  rocke::require_none(kernel->kernel, rocke::verify(kernel->kernel, target->target));
  kernel->verified_for = target->serial;
}

}  // namespace

rocke_status rocke_target_parse(const char* pack, size_t size, rocke_target** target) {
  static std::atomic<uint64_t> serial = 0;
  return guarded([&] {
    rocke_target*& result = result_at(target, "target");
    result = new rocke_target{rocke::Target::parse(text_of(pack, size)), ++serial};
  });
}

void rocke_target_destroy(rocke_target* target) { delete target; }

const char* rocke_target_name(const rocke_target* target) {
  return target ? target->target.name.c_str() : "";
}

rocke_status rocke_kernel_parse(const char* text, size_t size, rocke_kernel** kernel) {
  return guarded([&] {
    rocke_kernel*& result = result_at(kernel, "kernel");
    result = new rocke_kernel{rocke::parse(text_of(text, size))};
  });
}

void rocke_kernel_destroy(rocke_kernel* kernel) { delete kernel; }

rocke_status rocke_kernel_verify(const rocke_kernel* kernel, const rocke_target* target,
                                 void (*report)(void*, const char*, size_t), void* context) {
  return guarded([&] {
    const rocke::Kernel& checked = given(kernel, "kernel")->kernel;
    const std::vector<std::string> faults = rocke::verify(checked, given(target, "target")->target);
    for (const std::string& fault : faults) {
      if (report) report(context, fault.c_str(), fault.size());
    }
    rocke::require_none(checked, faults);
    kernel->verified_for = target->serial;
  });
}

rocke_status rocke_kernel_optimize(rocke_kernel* kernel, const rocke_target* target) {
  return guarded([&] {
    require_valid(kernel, target);
    rocke::Kernel optimized = kernel->kernel;
    rocke::optimize(optimized, target->target);
    kernel->kernel = std::move(optimized);
  });
}

rocke_status rocke_kernel_serialize(const rocke_kernel* kernel, uint32_t flags, char** text) {
  return guarded([&] {
    char*& result = result_at(text, "text");
    rocke::require_flags(flags, ROCKE_WITH_LINES);
    result = rocke::handed_over(rocke::serialize(given(kernel, "kernel")->kernel, flags));
  });
}

rocke_status rocke_kernel_lower(const rocke_kernel* kernel, const rocke_target* target,
                                const char* flavor, uint32_t flags, char** llvm_ir) {
  return guarded([&] {
    char*& result = result_at(llvm_ir, "llvm_ir");
    rocke::require_flags(flags, ROCKE_WITH_LINES);
    require_valid(kernel, target);
    const std::string name = flavor ? flavor : target->target.default_flavor;
    result = rocke::handed_over(rocke::lower(kernel->kernel, target->target, name, flags));
  });
}
