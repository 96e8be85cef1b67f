cmake_minimum_required(VERSION 3.20)
project(rocke_emulator LANGUAGES CXX)

option(ROCKE_WERROR "Treat warnings as errors" OFF)
option(ROCKE_SANITIZE "Build with the address and undefined-behaviour sanitizers" OFF)

if(NOT CMAKE_BUILD_TYPE)
  set(CMAKE_BUILD_TYPE Release)
endif()
# The loops over lanes have a fixed length, which -O2 vectorises; -O3 only lengthens the build.
set(CMAKE_CXX_FLAGS_RELEASE "-O2 -ftree-vectorize")

find_package(Threads REQUIRED)

add_library(rocke_emulator SHARED
  base/floats.cpp
  base/target.cpp
  checker/access_log.cpp
  checker/bank_conflicts.cpp
  checker/checker.cpp
  checker/divergence.cpp
  checker/global_races.cpp
  checker/grid_races.cpp
  checker/lds_races.cpp
  checker/twin.cpp
  checker/wait_states.cpp
  isa/decode_gfx11.cpp
  isa/decode_gfx11_vector.cpp
  isa/decode_gfx9.cpp
  isa/decode_gfx9_vector.cpp
  isa/decoder.cpp
  isa/opcodes.cpp
  isa/opcodes_gfx11.cpp
  isa/opcodes_gfx9.cpp
  isa/program.cpp
  loader/code_object.cpp
  loader/elf.cpp
  loader/line_table.cpp
  loader/msgpack.cpp
  machine/global_memory.cpp
  machine/launch.cpp
  machine/workgroup.cpp
  runtime/emulator_api.cpp
  runtime/hip_api.cpp
  runtime/interrupt.cpp
  runtime/runtime.cpp
  semantics/atomics.cpp
  semantics/control.cpp
  semantics/cross_lane.cpp
  semantics/lds.cpp
  semantics/matrix.cpp
  semantics/memory.cpp
  semantics/scalar.cpp
  semantics/scalar_memory.cpp
  semantics/table.cpp
  semantics/transfer.cpp
  semantics/valu.cpp
  semantics/valu_convert.cpp
  semantics/valu_float.cpp
  semantics/valu_gfx11.cpp
  semantics/valu_integer.cpp
  semantics/wmma.cpp
)
target_include_directories(rocke_emulator PRIVATE . PUBLIC include)
target_compile_features(rocke_emulator PRIVATE cxx_std_20)
target_link_libraries(rocke_emulator PRIVATE Threads::Threads)
set_target_properties(rocke_emulator PROPERTIES
  CXX_EXTENSIONS OFF CXX_VISIBILITY_PRESET hidden VISIBILITY_INLINES_HIDDEN ON)

# An emulated multiply and add must round twice. Only the matrix unit's exact products may fuse.
target_compile_options(rocke_emulator PRIVATE
  -ffp-contract=off -fno-math-errno -fno-trapping-math -Wall -Wextra)
set_source_files_properties(semantics/matrix.cpp semantics/wmma.cpp PROPERTIES
  COMPILE_OPTIONS -ffp-contract=fast SKIP_PRECOMPILE_HEADERS ON)
# Most files spend longer on these than on their own code.
target_precompile_headers(rocke_emulator PRIVATE
  <algorithm> <array> <charconv> <cmath> <map> <memory> <optional> <span> <string> <vector>)

if(NOT APPLE)
  # -Bsymbolic keeps our calls of hip* ours, in a process that has loaded the real HIP too.
  target_link_options(rocke_emulator PRIVATE
    "LINKER:--version-script=${CMAKE_CURRENT_SOURCE_DIR}/exports.map" "LINKER:-Bsymbolic")
endif()
if(ROCKE_WERROR)
  target_compile_options(rocke_emulator PRIVATE -Werror)
endif()
if(ROCKE_SANITIZE)
  set(sanitizers -fsanitize=address,undefined -fno-sanitize-recover=all)
  target_compile_options(rocke_emulator PRIVATE ${sanitizers} -g1 -O1)
  target_link_options(rocke_emulator PRIVATE ${sanitizers})
endif()

install(TARGETS rocke_emulator LIBRARY DESTINATION lib)
install(FILES include/rocke_emulator.h DESTINATION include)
