# Each test is a program that takes this folder, and fails by its exit status.
foreach(source builder.c ir.cpp overlap.cpp runtime.cpp)
  get_filename_component(name ${source} NAME_WE)
  add_executable(test_${name} ${source})
  target_link_libraries(test_${name} PRIVATE rocke::core Threads::Threads)
  add_test(NAME ${name} COMMAND test_${name} "${CMAKE_CURRENT_SOURCE_DIR}")
endforeach()
target_include_directories(test_overlap PRIVATE ../src)

# Without libFuzzer, a fuzzer replays its corpus.
foreach(reader ir pack manifest)
  add_executable(fuzz_${reader} fuzz/${reader}.cpp)
  target_link_libraries(fuzz_${reader} PRIVATE rocke::core)
  target_include_directories(fuzz_${reader} PRIVATE ../src)
  target_compile_definitions(fuzz_${reader} PRIVATE TESTS="${CMAKE_CURRENT_SOURCE_DIR}")
  if(ROCKE_FUZZ)
    target_link_options(fuzz_${reader} PRIVATE -fsanitize=fuzzer)
  else()
    target_sources(fuzz_${reader} PRIVATE fuzz/replay.cpp)
    add_test(NAME corpus_${reader} COMMAND fuzz_${reader}
                                           "${CMAKE_CURRENT_SOURCE_DIR}/corpus/${reader}")
  endif()
endforeach()

# A project in C finds the installed package.
set(prefix "${CMAKE_CURRENT_BINARY_DIR}/prefix")
add_test(NAME install COMMAND "${CMAKE_COMMAND}" --install "${PROJECT_BINARY_DIR}" --prefix
                              "${prefix}")
add_test(
  NAME package
  COMMAND
    "${CMAKE_CTEST_COMMAND}" --build-and-test "${CMAKE_CURRENT_SOURCE_DIR}/consumer"
    "${CMAKE_CURRENT_BINARY_DIR}/consumer" --build-generator "${CMAKE_GENERATOR}" --build-options
    "-DCMAKE_PREFIX_PATH=${prefix}" "-DCMAKE_C_COMPILER=${CMAKE_C_COMPILER}"
    "-DCMAKE_CXX_COMPILER=${CMAKE_CXX_COMPILER}" --test-command consumer
    "${CMAKE_CURRENT_SOURCE_DIR}")
set_tests_properties(install PROPERTIES FIXTURES_SETUP installed)
set_tests_properties(package PROPERTIES FIXTURES_REQUIRED installed)
