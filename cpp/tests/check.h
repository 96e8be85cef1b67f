/* What the tests share. It is C, so that one of them can be. */

#ifndef ROCKE_TESTS_CHECK_H
#define ROCKE_TESTS_CHECK_H

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "rocke/ir.h"

static inline void check(int holds, const char* what, int line) {
  if (holds) return;
  fprintf(stderr, "line %d: %s\nthe last error: %s\n", line, what, rocke_last_error());
  abort();
}

#define CHECK(condition) check(!!(condition), #condition, __LINE__)
#define OK(call) CHECK((call) == ROCKE_OK)
#define FAILS(call, status, words) CHECK((call) == (status) && strstr(rocke_last_error(), words))

/* That of the bundle which stands for version 1 of the formats. */
static inline rocke_target* stored_target(const char* tests) {
  static char text[1 << 20];
  snprintf(text, sizeof text, "%s/bundle-v1/gfx942/target.json", tests);
  FILE* file = fopen(text, "rb");
  CHECK(file);
  rocke_target* target;
  OK(rocke_target_parse(text, fread(text, 1, sizeof text, file), &target));
  fclose(file);
  return target;
}

#endif
