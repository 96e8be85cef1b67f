# Run at every build: writes OUTPUT anew if the content of the engine's sources has changed.
# `rocke_engine.source_id` computes the same hash.

file(GLOB_RECURSE files RELATIVE "${ROOT}" "${ROOT}/include/*.h" "${ROOT}/src/*.hpp"
     "${ROOT}/src/*.cpp" "${ROOT}/src/*.in")
list(SORT files)
set(listing "")
foreach(file IN LISTS files)
  file(SHA256 "${ROOT}/${file}" hash)
  string(APPEND listing "${hash} ${file}\n")
endforeach()
string(SHA256 BUILD_ID "${listing}")
configure_file("${ROOT}/src/api/build_id.cpp.in" "${OUTPUT}" @ONLY)
