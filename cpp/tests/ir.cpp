// Reading, optimising and lowering IR, and the readers' limits.

#include <string>

#include "check.h"

namespace {

rocke_status parse(const std::string& text, rocke_kernel** kernel) {
  return rocke_kernel_parse(text.data(), text.size(), kernel);
}

std::string kernel_with(const std::string& body) {
  return "rocke.ir 1 kernel \"k\" threads 64 (\"p\" %p: ptr<global>, \"c\" %c: i32) {" + body + "}";
}

void folds_and_lowers(const rocke_target* target) {
  rocke_kernel* kernel;
  char* text;
  OK(parse(kernel_with("%a: i32 = const[value = 6]() %b: i32 = mul(%a, %a) %dead: i32 = add(%b, %c)"
                       "global_store[align = 4](%p, %b) at \"k.py\" 3"),
           &kernel));
  OK(rocke_kernel_optimize(kernel, target));
  OK(rocke_kernel_lower(kernel, target, nullptr, ROCKE_WITH_LINES, &text));
  CHECK(strstr(text, "entry:\n  store i32 36, ptr addrspace(1) %arg.p, align 4, !dbg"));
  CHECK(strstr(text, "!DILocation(line: 3,"));
  rocke_free(text);
  FAILS(rocke_kernel_lower(kernel, target, "llvm21", 0, &text), ROCKE_ERROR_ARGUMENT, "llvm20, ");
  FAILS(rocke_kernel_lower(kernel, target, nullptr, 8, &text), ROCKE_ERROR_ARGUMENT, "flags 0x8");
  FAILS(rocke_kernel_lower(kernel, nullptr, nullptr, 0, &text), ROCKE_ERROR_ARGUMENT, "is NULL");
  CHECK(!text);
  rocke_kernel_destroy(kernel);
}

void never_lowers_what_is_ill_formed(const rocke_target* target) {
  rocke_kernel* kernel;
  char* text;
  int faults = 0;
  OK(parse(kernel_with("for(%c) %x: f32 = ad(%c, %c)"), &kernel));
  const auto count = [](void* total, const char*, size_t) { ++*static_cast<int*>(total); };
  FAILS(rocke_kernel_verify(kernel, target, count, &faults), ROCKE_ERROR_IR, "did you mean 'and'");
  CHECK(faults == 2);
  FAILS(rocke_kernel_optimize(kernel, target), ROCKE_ERROR_IR, "ill-formed");
  FAILS(rocke_kernel_lower(kernel, target, nullptr, 0, &text), ROCKE_ERROR_IR, "ill-formed");
  rocke_kernel_destroy(kernel);
}

void refuses_input_past_the_limits() {
  rocke_kernel* kernel;
  std::string deep;
  for (int depth = 0; depth < 100000; ++depth) deep += "if(%c) () {";
  FAILS(parse(kernel_with(deep), &kernel), ROCKE_ERROR_IR, "nest more than 64");
  FAILS(parse("rocke.ir 2", &kernel), ROCKE_ERROR_VERSION, "upgrade it");
  FAILS(parse("rocke.ir \xFF", &kernel), ROCKE_ERROR_IR, "not UTF-8");
  const std::string huge((1 << 26) + 1, ' ');
  FAILS(parse(huge, &kernel), ROCKE_ERROR_IR, "the limit is 67108864");

  const auto pack = [](const std::string& text) {
    rocke_target* target;
    return rocke_target_parse(text.data(), text.size(), &target);
  };
  FAILS(pack(huge), ROCKE_ERROR_FORMAT, "the limit is 67108864");
  FAILS(pack(std::string(100000, '[')), ROCKE_ERROR_FORMAT, "nest more than 256");
  FAILS(pack(R"({"format": "rocke.tar)"), ROCKE_ERROR_FORMAT, "cut short");
  FAILS(pack(R"({"format": "rocke.target", "version": 2})"), ROCKE_ERROR_VERSION, "upgrade it");
  FAILS(pack(R"({"format": "rocke.target", "version": 1})"), ROCKE_ERROR_FORMAT, "key 'name'");
}

}  // namespace

int main(int, char** arguments) {
  rocke_target* target = stored_target(arguments[1]);
  folds_and_lowers(target);
  never_lowers_what_is_ill_formed(target);
  refuses_input_past_the_limits();
  rocke_target_destroy(target);
}
