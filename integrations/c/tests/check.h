// Assertions for the test programs.
#pragma once

#include <hetmem.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#define KIB ((size_t)1 << 10)
#define MIB ((size_t)1 << 20)

#define CHECK(condition)                                                              \
  do {                                                                                \
    if (!(condition)) {                                                               \
      fprintf(stderr, "%s:%d: %s is false; the last error is \"%s\"\n", __FILE__,     \
              __LINE__, #condition, hetmem_last_error());                             \
      abort();                                                                        \
    }                                                                                 \
  } while (0)

#define OK(call) CHECK((call) == HETMEM_OK)

// The call must fail with this status, and with a message that has these words.
#define FAILS(call, status, words) \
  CHECK((call) == HETMEM_ERROR_##status && strstr(hetmem_last_error(), words))

#define RUN(test, ...)                                       \
  do {                                                       \
    test(__VA_ARGS__);                                       \
    printf("%s(%s) ... ok\n", #test, #__VA_ARGS__);          \
    fflush(stdout);                                          \
  } while (0)

static inline hetmem_place at(const hetmem_pool *pool, const void *ptr, size_t offset) {
  hetmem_place place = {pool, ptr, offset};
  return place;
}

static inline hetmem_pool *pool_on(const char *backend, const char *limit) {
  hetmem_pool *pool;
  OK(hetmem_pool_create(backend, limit, NULL, &pool));
  return pool;
}

static inline hetmem_pool_stats stats_of(const hetmem_pool *pool) {
  hetmem_pool_stats stats;
  OK(hetmem_pool_get_stats(pool, &stats));
  return stats;
}

// Whether `size` bytes at `place`, wherever that is, all have the value `byte`.
static inline bool is_all(hetmem_place place, size_t size, uint8_t byte) {
  uint8_t *bytes = (uint8_t *)calloc(size, 1);
  OK(hetmem_copy(at(NULL, bytes, 0), place, size, NULL));
  bool same = bytes[0] == byte && memcmp(bytes, bytes + 1, size - 1) == 0;
  free(bytes);
  return same;
}
