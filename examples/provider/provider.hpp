// A thin C++ face on rocKE's C runtime, such as a library would keep for itself.

#pragma once

#include <rocke/runtime.h>

#include <initializer_list>
#include <memory>
#include <stdexcept>
#include <string>
#include <variant>
#include <vector>

namespace provider {

inline void check(rocke_status status) {
  if (status != ROCKE_OK) throw std::runtime_error(rocke_last_error());
}

// A real provider links HIP. This one borrows the library that rocKE finds, so it builds anywhere.
template <typename... Arguments>
int hip(const char* name, Arguments... arguments) {
  void* function;
  check(rocke_hip_function(name, &function));
  return reinterpret_cast<int (*)(Arguments...)>(function)(arguments...);
}

inline void require_hip(int status) {
  if (status) throw std::runtime_error("HIP failed with error " + std::to_string(status));
}

template <typename Item>
class DeviceArray {
 public:
  explicit DeviceArray(const std::vector<Item>& items) : count_(items.size()) {
    if (!count_) return;
    require_hip(hip("hipMalloc", &data_, count_ * sizeof(Item)));
    require_hip(hip("hipMemcpy", data_, items.data(), count_ * sizeof(Item), kToDevice));
  }
  DeviceArray(const DeviceArray&) = delete;
  ~DeviceArray() { hip("hipFree", data_); }

  void* data() const { return data_; }
  std::vector<Item> read() const {
    std::vector<Item> items(count_);
    require_hip(hip("hipMemcpy", items.data(), data_, count_ * sizeof(Item), kToHost));
    return items;
  }

 private:
  static constexpr int kToDevice = 1, kToHost = 2;
  size_t count_;
  void* data_ = nullptr;
};

struct Field {
  const char* name;
  std::variant<int, const char*> value;
};

class Provider {
 public:
  Provider(const char* folder, const char* arch, uint32_t flags) {
    rocke_bundle* bundle;
    check(rocke_bundle_open(folder, arch, flags, &bundle));
    bundle_.reset(bundle);
  }

  std::string warning() const { return rocke_bundle_warning(bundle_.get()); }

  // Selects, launches and waits. Gives the id of the kernels that ran.
  std::string run(const char* family, std::initializer_list<Field> fields,
                  std::initializer_list<rocke_array> arrays, void* stream) const {
    rocke_problem* problem;
    check(rocke_problem_create(family, &problem));
    const Owned<rocke_problem> own_problem(problem, rocke_problem_destroy);
    for (const auto& [name, value] : fields) {
      const int* number = std::get_if<int>(&value);
      check(number ? rocke_problem_set_int(problem, name, *number)
                   : rocke_problem_set_text(problem, name, std::get<const char*>(value)));
    }
    rocke_selection* selection;
    check(rocke_bundle_select(bundle_.get(), problem, &selection));
    const Owned<rocke_selection> own_selection(selection, rocke_selection_destroy);

    const size_t bytes = rocke_selection_workspace_bytes(selection);
    const DeviceArray workspace{std::vector<char>(bytes)};
    check(rocke_selection_launch(selection, arrays.begin(), arrays.size(), workspace.data(), bytes,
                                 stream));
    require_hip(hip("hipStreamSynchronize", stream));
    return rocke_selection_kernel_id(selection);
  }

 private:
  template <typename Item>
  using Owned = std::unique_ptr<Item, void (*)(Item*)>;

  Owned<rocke_bundle> bundle_{nullptr, rocke_bundle_close};
};

}  // namespace provider
