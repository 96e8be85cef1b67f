# A library that serves rocKE's kernels with no Python. docs/bundles.md says how to run it.
cmake_minimum_required(VERSION 3.21)
project(provider LANGUAGES CXX)

set(ROCKE_LIB "" CACHE FILEPATH "The librocke_core.a to link. Without it, the engine is built afresh")
set(engine "${CMAKE_CURRENT_SOURCE_DIR}/../../cpp")

if(ROCKE_LIB STREQUAL "")
  add_subdirectory("${engine}" rocke EXCLUDE_FROM_ALL)
else()
  if(NOT EXISTS "${ROCKE_LIB}" OR IS_DIRECTORY "${ROCKE_LIB}")
    message(FATAL_ERROR "ROCKE_LIB names ${ROCKE_LIB}, and there is no such file")
  endif()
  get_filename_component(folder "${ROCKE_LIB}" DIRECTORY)
  find_path(headers rocke/runtime.h PATHS "${folder}/../include" "${engine}/include" REQUIRED
            NO_DEFAULT_PATH NO_CACHE)
  find_package(Threads REQUIRED)
  add_library(rocke::core STATIC IMPORTED)
  set_target_properties(
    rocke::core
    PROPERTIES IMPORTED_LOCATION "${ROCKE_LIB}" INTERFACE_INCLUDE_DIRECTORIES "${headers}"
               INTERFACE_LINK_LIBRARIES "Threads::Threads;${CMAKE_DL_LIBS}")
endif()

add_executable(provider main.cpp)
target_compile_features(provider PRIVATE cxx_std_20)
target_link_libraries(provider PRIVATE rocke::core)
