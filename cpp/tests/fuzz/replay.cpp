// Runs a fuzzer's target on each file of a corpus, whole and cut short.

#include <filesystem>

#include "fuzz.hpp"

int main(int, char** arguments) {
  size_t files = 0;
  for (const auto& entry : std::filesystem::directory_iterator(arguments[1])) {
    const std::string text = contents_of(entry.path());
    for (size_t part = 0; part <= 50; ++part) {
      const std::vector<uint8_t> data(text.begin(), text.begin() + text.size() * part / 50);
      LLVMFuzzerTestOneInput(data.data(), data.size());
    }
    ++files;
  }
  CHECK(files);
}
