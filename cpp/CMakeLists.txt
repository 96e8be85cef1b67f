cmake_minimum_required(VERSION 3.21)
project(rocke VERSION 0.1.0 LANGUAGES C CXX)

option(ROCKE_SANITIZE "Build with the address and undefined-behaviour sanitizers" OFF)
option(ROCKE_WERROR "Treat warnings as errors" OFF)
option(ROCKE_PYTHON "Build the extension module of rocke_engine" OFF)
option(ROCKE_TESTS "Build the CTest tests" ${PROJECT_IS_TOP_LEVEL})
option(ROCKE_FUZZ "Build the readers' fuzzers for libFuzzer; needs clang" OFF)

if(PROJECT_IS_TOP_LEVEL AND NOT CMAKE_BUILD_TYPE)
  set(CMAKE_BUILD_TYPE Release CACHE STRING "" FORCE)
endif()
set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_EXTENSIONS OFF)
set(CMAKE_CXX_SCAN_FOR_MODULES OFF)
set(CMAKE_CXX_FLAGS_RELEASE "-O2 -DNDEBUG")
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
add_compile_options(-Wall -Wextra $<$<BOOL:${ROCKE_WERROR}>:-Werror>)
# GCC 12 warns falsely of overlap inside std::string.
add_compile_options($<$<CXX_COMPILER_ID:GNU>:-Wno-restrict>)

find_package(Threads REQUIRED)
include(GNUInstallDirs)

set(stamp "${CMAKE_CURRENT_BINARY_DIR}/build_id.cpp")
add_custom_target(
  rocke_stamp
  COMMAND "${CMAKE_COMMAND}" "-DROOT=${PROJECT_SOURCE_DIR}" "-DVERSION=${PROJECT_VERSION}"
          "-DOUTPUT=${stamp}" -P "${PROJECT_SOURCE_DIR}/cmake/Stamp.cmake"
  BYPRODUCTS "${stamp}"
  VERBATIM)

file(GLOB sources CONFIGURE_DEPENDS src/api/*.cpp src/bundle/*.cpp src/ir/*.cpp src/rocm/*.cpp
     src/support/*.cpp)
add_library(rocke_core STATIC ${sources} "${stamp}")
add_library(rocke::core ALIAS rocke_core)
add_dependencies(rocke_core rocke_stamp)
set_target_properties(rocke_core PROPERTIES EXPORT_NAME core)
set_source_files_properties("${stamp}" PROPERTIES SKIP_UNITY_BUILD_INCLUSION ON)
target_include_directories(
  rocke_core
  PUBLIC "$<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}/include>"
         "$<INSTALL_INTERFACE:${CMAKE_INSTALL_INCLUDEDIR}>"
  PRIVATE src)
target_link_libraries(rocke_core PRIVATE Threads::Threads ${CMAKE_DL_LIBS})
if(ROCKE_SANITIZE)
  set(sanitizers -fsanitize=address,undefined -fno-sanitize-recover=all)
  target_compile_options(rocke_core PUBLIC ${sanitizers} -g1 -D_GLIBCXX_ASSERTIONS)
  target_link_options(rocke_core PUBLIC ${sanitizers})
endif()
if(ROCKE_FUZZ)
  target_compile_options(rocke_core PRIVATE -fsanitize=fuzzer-no-link)
endif()

if(ROCKE_PYTHON)
  find_package(Python 3.11 REQUIRED COMPONENTS Interpreter Development.Module)
  find_package(pybind11 CONFIG REQUIRED)
  pybind11_add_module(_native NO_EXTRAS src/rocke_engine/_native.cpp)
  target_link_libraries(_native PRIVATE rocke::core)
  # Two builds of the engine may be in one process, and neither may bind to the other.
  target_link_options(_native PRIVATE LINKER:--exclude-libs,ALL)
endif()

if(SKBUILD)
  install(TARGETS _native DESTINATION rocke_engine)
else()
  include(CMakePackageConfigHelpers)
  set(package "${CMAKE_INSTALL_LIBDIR}/cmake/rocke")
  write_basic_package_version_file(rockeConfigVersion.cmake COMPATIBILITY AnyNewerVersion)
  install(TARGETS rocke_core EXPORT rockeTargets)
  install(DIRECTORY include/rocke TYPE INCLUDE)
  install(EXPORT rockeTargets NAMESPACE rocke:: DESTINATION "${package}")
  install(FILES cmake/rockeConfig.cmake "${CMAKE_CURRENT_BINARY_DIR}/rockeConfigVersion.cmake"
          DESTINATION "${package}")
endif()

if(ROCKE_TESTS)
  enable_testing()
  add_subdirectory(tests)
endif()
