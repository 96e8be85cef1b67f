/* The builder, from C. */

#include "rocke/builder.h"

#include "check.h"

static void builds_what_the_text_says(const rocke_target* target) {
  rocke_builder* b = rocke_builder_create(target, "count", 64);
  const rocke_value out = rocke_builder_parameter(b, "out", "ptr<global>");
  const rocke_value n = rocke_builder_parameter(b, "n", "i32");
  const rocke_value zero = rocke_builder_constant(b, "i32", 0);
  const rocke_value i =
      rocke_builder_for(b, zero, n, rocke_builder_constant(b, "i32", 1), &zero, 1);
  const rocke_value next = rocke_builder_op(b, "add", (rocke_value[]){i + 1, i}, 2, NULL);
  const rocke_value sum = rocke_builder_end(b, &next, 1);
  rocke_builder_word(b, "predicate", "sgt");
  rocke_builder_if(b, rocke_builder_op(b, "icmp", (rocke_value[]){sum, zero}, 2, NULL));
  const rocke_value real = rocke_builder_op(b, "sitofp", &sum, 1, "f32");
  rocke_builder_else(b, &real, 1);
  const rocke_value one = rocke_builder_constant(b, "f32", 0x3F800000);
  const rocke_value chosen = rocke_builder_end(b, &one, 1);
  rocke_builder_int(b, "align", 4);
  CHECK(rocke_builder_op(b, "global_store", (rocke_value[]){out, chosen}, 2, NULL) ==
        ROCKE_NO_VALUE);

  rocke_kernel* kernel;
  char* text;
  OK(rocke_builder_finish(b, &kernel));
  OK(rocke_kernel_serialize(kernel, 0, &text));
  CHECK(!strcmp(text,
                "rocke.ir 1\n"
                "kernel \"count\" threads 64 (\"out\" %0: ptr<global>, \"n\" %1: i32) {\n"
                "  %2: i32 = const[value = 0]()\n"
                "  %3: i32 = const[value = 1]()\n"
                "  %4: i32 = for(%2, %1, %3, %2) (%5: i32, %6: i32) {\n"
                "    %7: i32 = add(%6, %5)\n"
                "    yield(%7)\n"
                "  }\n"
                "  %8: i1 = icmp[predicate = \"sgt\"](%4, %2)\n"
                "  %9: f32 = if(%8) () {\n"
                "    %10: f32 = sitofp(%4)\n"
                "    yield(%10)\n"
                "  } () {\n"
                "    %11: f32 = const[value = 1065353216]()\n"
                "    yield(%11)\n"
                "  }\n"
                "  global_store[align = 4](%0, %9)\n"
                "}\n"));
  rocke_free(text);
  rocke_kernel_destroy(kernel);
  rocke_builder_destroy(b);
}

static void finishes_with(rocke_builder* b, rocke_status status, const char* words) {
  rocke_kernel* kernel;
  FAILS(rocke_builder_finish(b, &kernel), status, words);
  CHECK(!kernel && rocke_builder_status(b) == status);
  rocke_builder_destroy(b);
}

static void keeps_the_first_error(const rocke_target* target) {
  rocke_builder* b = rocke_builder_create(target, "wrong", 64);
  const rocke_value n = rocke_builder_parameter(b, "n", "i32");
  const rocke_value bad = rocke_builder_op(b, "fadd", (rocke_value[]){n, n}, 2, NULL);
  CHECK(bad == ROCKE_NO_VALUE && rocke_builder_constant(b, "i32", 1) == ROCKE_NO_VALUE);
  rocke_builder_op(b, "nothing", &bad, 1, NULL);
  CHECK(!strcmp(rocke_builder_error(b), "fadd needs its operand of class float, not i32"));
  finishes_with(b, ROCKE_ERROR_IR, "fadd needs");
}

static void builds_a_while(const rocke_target* target) {
  rocke_builder* b = rocke_builder_create(target, "once", 64);
  const rocke_value yes = rocke_builder_constant(b, "i1", 1);
  const rocke_value more = rocke_builder_while(b, &yes, 1);
  const rocke_value no = rocke_builder_op(b, "xor", (rocke_value[]){more, yes}, 2, NULL);
  rocke_builder_end(b, &no, 1);

  rocke_kernel* kernel;
  char* text;
  OK(rocke_builder_finish(b, &kernel));
  OK(rocke_kernel_serialize(kernel, 0, &text));
  CHECK(strstr(text, "%1: i1 = while(%0) (%2: i1) {\n    %3: i1 = xor(%2, %0)\n    yield(%3)"));
  rocke_free(text);
  rocke_kernel_destroy(kernel);
  rocke_builder_destroy(b);
}

static void refuses_what_is_ill_formed(const rocke_target* target) {
  finishes_with(rocke_builder_create(NULL, "k", 64), ROCKE_ERROR_ARGUMENT, "target is NULL");
  finishes_with(rocke_builder_create(target, "a b", 64), ROCKE_ERROR_IR, "is not a name");
  finishes_with(NULL, ROCKE_ERROR_MEMORY, "no builder");

  rocke_builder* b = rocke_builder_create(target, "k", 64);
  rocke_builder_if(b, 7);
  finishes_with(b, ROCKE_ERROR_ARGUMENT, "7 is not a value");

  b = rocke_builder_create(target, "k", 64);
  rocke_builder_if(b, rocke_builder_constant(b, "i1", 1));
  finishes_with(b, ROCKE_ERROR_IR, "still open");

  b = rocke_builder_create(target, "k", 64);
  for (int depth = 0; depth < 65; ++depth) rocke_builder_if(b, rocke_builder_constant(b, "i1", 1));
  finishes_with(b, ROCKE_ERROR_IR, "nest more than 64");

  b = rocke_builder_create(target, "k", 64);
  rocke_builder_if(b, rocke_builder_constant(b, "i1", 1));
  const rocke_value inner = rocke_builder_constant(b, "f32x2", 0);
  rocke_builder_end(b, NULL, 0);
  rocke_builder_ints(b, "indices", (int64_t[]){3}, 1);
  rocke_builder_op(b, "shuffle", (rocke_value[]){inner, inner}, 2, "f32x1");
  finishes_with(b, ROCKE_ERROR_IR, "in a region that has ended");
}

int main(int count, char** arguments) {
  CHECK(count == 2 && strlen(rocke_build_id()) == 64 && *rocke_engine_version());
  rocke_target* target = stored_target(arguments[1]);
  builds_what_the_text_says(target);
  builds_a_while(target);
  keeps_the_first_error(target);
  refuses_what_is_ill_formed(target);
  rocke_target_destroy(target);
  return 0;
}
