// The extension module. It uses the engine as any other program does, through the C interface.

#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#include <map>
#include <optional>

#include "rocke/ir.h"
#include "rocke/runtime.h"

namespace py = pybind11;
using namespace py::literals;

namespace {

template <typename Item, void (*destroy)(Item*)>
struct Handle {
  Handle() = default;
  Handle(Handle&& other) : pointer(std::exchange(other.pointer, nullptr)) {}
  ~Handle() { destroy(pointer); }

  Item* pointer = nullptr;
};

using Target = Handle<rocke_target, rocke_target_destroy>;
using Kernel = Handle<rocke_kernel, rocke_kernel_destroy>;
using Selection = Handle<rocke_selection, rocke_selection_destroy>;
using Bundle = Handle<rocke_bundle, rocke_bundle_close>;

py::str decoded(std::string_view text) {
  PyObject* object = PyUnicode_DecodeUTF8(text.data(), std::ssize(text), "surrogatepass");
  if (!object) {
    PyErr_Clear();
    object = PyUnicode_DecodeUTF8(text.data(), std::ssize(text), "replace");
  }
  return py::reinterpret_steal<py::str>(object);
}

// Runs a call of the engine without the GIL. A failure is RuntimeError(status, message).
template <typename Call>
void call(Call body) {
  std::optional<py::gil_scoped_release> released(std::in_place);
  const rocke_status status = body();
  released.reset();
  if (status == ROCKE_OK) return;
  const py::tuple arguments = py::make_tuple(int{status}, decoded(rocke_last_error()));
  PyErr_SetObject(PyExc_RuntimeError, arguments.ptr());
  throw py::error_already_set();
}

template <typename Call>
py::str text_from(Call body) {
  Handle<char, rocke_free> text;
  call([&] { return body(&text.pointer); });
  return decoded(text.pointer);
}

py::list verify(const Kernel& kernel, const Target& target) {
  std::vector<std::string> faults;
  const auto keep = [](void* all, const char* fault, size_t size) {
    static_cast<std::vector<std::string>*>(all)->emplace_back(fault, size);
  };
  call([&] {
    const rocke_status status = rocke_kernel_verify(kernel.pointer, target.pointer, keep, &faults);
    return faults.empty() ? status : ROCKE_OK;
  });
  py::list texts;
  for (const std::string& fault : faults) texts.append(decoded(fault));
  return texts;
}

Selection choose(const Bundle& bundle, const std::string& family, const py::dict& fields) {
  Handle<rocke_problem, rocke_problem_destroy> problem;
  call([&] { return rocke_problem_create(family.c_str(), &problem.pointer); });
  for (const auto& [key, value] : fields) {
    const auto name = key.cast<std::string>();
    const auto set = [&](auto setter, auto cast) {
      call([&] { return setter(problem.pointer, name.c_str(), cast); });
    };
    if (py::isinstance<py::str>(value)) {
      set(rocke_problem_set_text, value.cast<std::string>().c_str());
    } else if (py::isinstance<py::float_>(value)) {
      set(rocke_problem_set_float, value.cast<double>());
    } else {
      set(rocke_problem_set_int, value.cast<int64_t>());
    }
  }
  Selection selection;
  call([&] { return rocke_bundle_select(bundle.pointer, problem.pointer, &selection.pointer); });
  return selection;
}

void launch(const Selection& selection, const std::map<std::string, uintptr_t>& addresses,
            uintptr_t workspace, size_t bytes) {
  std::vector<rocke_array> arrays;
  for (const auto& [name, at] : addresses)
    arrays.push_back({name.c_str(), reinterpret_cast<void*>(at)});
  call([&] {
    return rocke_selection_launch(selection.pointer, arrays.data(), arrays.size(),
                                  reinterpret_cast<void*>(workspace), bytes, nullptr);
  });
}

py::dict describe(const Selection& selection) {
  const rocke_selection* chosen = selection.pointer;
  py::list kernels;
  for (size_t index = 0; index < rocke_selection_kernel_count(chosen); ++index) {
    const char* name;
    uint32_t grid[3], threads;
    call([&] { return rocke_selection_kernel(chosen, index, &name, grid, &threads); });
    kernels.append(py::make_tuple(name, py::make_tuple(grid[0], grid[1], grid[2]), threads));
  }
  return py::dict("kernel_id"_a = rocke_selection_kernel_id(chosen),
                  "candidate"_a = rocke_selection_candidate(chosen),
                  "is_exact"_a = rocke_selection_is_exact(chosen) != 0,
                  "workspace_bytes"_a = rocke_selection_workspace_bytes(chosen),
                  "kernels"_a = kernels);
}

template <typename Item>
Item parsed(rocke_status (*parse)(const char*, size_t, decltype(Item::pointer)*),
            std::string_view text) {
  Item item;
  call([&] { return parse(text.data(), text.size(), &item.pointer); });
  return item;
}

}  // namespace

PYBIND11_MODULE(_native, module) {
  module.def("build_id", rocke_build_id);
  module.def("version", rocke_engine_version);

  py::class_<Target>(module, "Target", py::module_local()).def(py::init([](std::string_view pack) {
    return parsed<Target>(rocke_target_parse, pack);
  }));

  py::class_<Kernel>(module, "Kernel", py::module_local())
      .def(py::init([](std::string_view text) { return parsed<Kernel>(rocke_kernel_parse, text); }))
      .def("verify", verify)
      .def("optimize",
           [](Kernel& kernel, const Target& target) {
             call([&] { return rocke_kernel_optimize(kernel.pointer, target.pointer); });
           })
      .def("serialize",
           [](const Kernel& kernel, bool lines) {
             return text_from(
                 [&](char** to) { return rocke_kernel_serialize(kernel.pointer, lines, to); });
           })
      .def("lower", [](const Kernel& kernel, const Target& target, const char* flavor, bool lines) {
        return text_from([&](char** to) {
          return rocke_kernel_lower(kernel.pointer, target.pointer, flavor, lines, to);
        });
      });

  // These let the tests hold the C runtime against Python's.
  py::class_<Selection>(module, "Selection", py::module_local())
      .def("describe", describe)
      .def("missing", [](const Selection& own) { return rocke_selection_missing(own.pointer); })
      .def("launch", launch);

  py::class_<Bundle>(module, "Bundle", py::module_local())
      .def(py::init([](const std::string& folder, const std::string& arch, uint32_t flags) {
        Bundle bundle;
        call([&] {
          return rocke_bundle_open(folder.c_str(), arch.c_str(), flags, &bundle.pointer);
        });
        return bundle;
      }))
      .def("warning", [](const Bundle& bundle) { return rocke_bundle_warning(bundle.pointer); })
      .def("select", choose);
}
