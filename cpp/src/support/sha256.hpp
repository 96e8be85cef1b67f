// SHA-256 (FIPS 180-4), for a bundle's checksums.

#pragma once

#include <string>
#include <string_view>

namespace rocke {

// In hexadecimal.
std::string sha256(std::string_view data);

}  // namespace rocke
