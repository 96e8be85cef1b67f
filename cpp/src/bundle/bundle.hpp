// An open bundle: its checked files, the selections made so far, and its loaded kernels.

#pragma once

#include <filesystem>
#include <mutex>
#include <shared_mutex>
#include <span>
#include <unordered_map>

#include "bundle/select.hpp"
#include "rocke/runtime.h"
#include "rocm/hip.hpp"

namespace rocke {

class Bundle {
 public:
  Bundle(const std::filesystem::path& folder, std::string_view arch, uint32_t flags);
  // Waits for the devices, since its kernels may still be running.
  ~Bundle();

  std::shared_ptr<const Selection> select(const std::string& family, const Fields& fields) const;
  // The selection's functions on the current device.
  std::vector<void*> prepare(const Selection& selection) const;
  void launch(const Selection& selection, std::span<const rocke_array> arrays, void* workspace,
              size_t workspace_bytes, void* stream) const;

  const Manifest manifest;
  std::string warning;

 private:
  struct Code {
    std::mutex mutex;
    std::string ir, binary;
    std::map<int, std::unique_ptr<hip::Module>> modules;  // by device
  };

  // The selection of that key, which `make` gives if it is new.
  std::shared_ptr<const Selection> remembered(std::string key, auto make) const;
  // With the sizes that the problem does not state cut to fit the allocations, if any must be.
  std::shared_ptr<const Selection> fitted(const Selection& selection,
                                          std::span<const uint64_t> addresses) const;
  void* function(size_t kernel, int device) const;
  // The stored code object, or else comgr's. It never changes afterwards.
  const std::string& binary_of(Code& code) const;

  std::string pack_;
  std::optional<int> compute_units_;  // of the GPU that it was opened for, if that is here
  mutable std::vector<Code> code_;
  mutable std::shared_mutex selections_mutex_;
  mutable std::unordered_map<std::string, std::shared_ptr<const Selection>> selections_;
};

}  // namespace rocke
