// Pools, budgets, copies and errors, from C. It needs the simulated GPUs or real ones.
#define _POSIX_C_SOURCE 200809L

#include <sys/wait.h>
#include <unistd.h>

#include "check.h"

static const char *const BACKENDS[] = {
    "host", "numa:0", "disk", "cuda:0", "cuda:1", "rocm:0", "pinned:cuda:0", "pinned:rocm:0"};
#define COUNT (sizeof BACKENDS / sizeof *BACKENDS)

static void a_block_keeps_its_bytes_through_resizes(const char *backend) {
  hetmem_pool *pool = pool_on(backend, "64MiB");
  void *block, *neighbour;
  OK(hetmem_alloc(pool, 1000, NULL, &block));
  OK(hetmem_alloc(pool, MIB, NULL, &neighbour));
  OK(hetmem_fill(at(pool, block, 0), 7, 1000, NULL));
  hetmem_options zeroed = {.zeroed = true};
  for (size_t size = MIB; size <= 9 * MIB; size *= 3) {
    OK(hetmem_resize(pool, &block, size, &zeroed));
    CHECK(is_all(at(pool, block, 0), 1000, 7) && is_all(at(pool, block, 1000), size - 1000, 0));
  }
  void *before = block;
  FAILS(hetmem_resize(pool, &block, 65 * MIB, NULL), OUT_OF_MEMORY, "the pool's limit is 64 MiB");
  OK(hetmem_resize(pool, &block, MIB, NULL));
  size_t size, released;
  OK(hetmem_get_size(pool, block, &size));
  CHECK(block == before && size == MIB && stats_of(pool).live_bytes == 2 * MIB);

  OK(hetmem_free(pool, block, NULL));
  OK(hetmem_free(pool, neighbour, NULL));
  hetmem_pool_stats stats = stats_of(pool);
  OK(hetmem_pool_trim(pool, &released));
  CHECK(stats.live_bytes == 0 && stats.idle_bytes == released && stats.peak_reserved_bytes >= 10 * MIB);
  CHECK(stats_of(pool).reserved_bytes == 0);
  OK(hetmem_pool_destroy(pool));
}

static void bytes_are_copied_between_every_two_backends(void) {
  hetmem_pool *pools[COUNT];
  void *blocks[COUNT];
  const size_t size = 100 * KIB + 3;
  for (size_t i = 0; i < COUNT; i++) {
    pools[i] = pool_on(BACKENDS[i], NULL);
    OK(hetmem_alloc(pools[i], 2 * size, NULL, &blocks[i]));
  }
  for (size_t pair = 0; pair < COUNT * COUNT; pair++) {
    size_t from = pair / COUNT, to = pair % COUNT;
    hetmem_place src = at(pools[from], blocks[from], 0), dst = at(pools[to], blocks[to], size);
    OK(hetmem_fill(src, (uint8_t)(pair + 1), size, NULL));
    OK(hetmem_copy(dst, src, size, NULL));
    CHECK(is_all(dst, size, (uint8_t)(pair + 1)));
  }
  // The blocks go with their pools.
  for (size_t i = 0; i < COUNT; i++) OK(hetmem_pool_destroy(pools[i]));
}

static void null_a_double_free_and_a_foreign_pointer_are_errors(const char *backend) {
  hetmem_pool *pool = pool_on(backend, NULL), *other = pool_on(backend, NULL);
  void *live, *freed, *foreign, *empty[2];
  OK(hetmem_alloc(pool, 4096, NULL, &live));
  OK(hetmem_alloc(pool, 4096, NULL, &freed));
  OK(hetmem_alloc(other, 4096, NULL, &foreign));
  OK(hetmem_free(pool, freed, NULL));
  FAILS(hetmem_free(pool, NULL, NULL), INVALID_INPUT, "null");
  void *wrong[] = {freed, foreign, (char *)live + 1, &live};
  for (size_t i = 0; i < 4; i++) {
    FAILS(hetmem_free(pool, wrong[i], NULL), INVALID_INPUT, "no live block");
    FAILS(hetmem_resize(pool, &wrong[i], 1, NULL), INVALID_INPUT, "no live block");
    FAILS(hetmem_fill(at(pool, wrong[i], 0), 0, 1, NULL), INVALID_INPUT, "no live block");
  }
  for (size_t i = 0; i < 2; i++) OK(hetmem_alloc(pool, 0, NULL, &empty[i]));
  CHECK(empty[0] && empty[1] && empty[0] != empty[1]);
  for (size_t i = 0; i < 2; i++) OK(hetmem_free(pool, empty[i], NULL));
  CHECK(stats_of(pool).live_bytes == 4096);
  OK(hetmem_pool_destroy(pool));
  OK(hetmem_pool_destroy(other));
}

static void bad_arguments_are_errors_that_leave_the_outputs_alone(void) {
  hetmem_pool *none = NULL, *pool = pool_on("host", NULL);
  FAILS(hetmem_pool_create(NULL, NULL, NULL, &none), INVALID_INPUT, "`backend` is null");
  FAILS(hetmem_pool_create("host", NULL, NULL, NULL), INVALID_INPUT, "`out` is null");
  FAILS(hetmem_pool_create("\xff", NULL, NULL, &none), INVALID_INPUT, "not UTF-8");
  FAILS(hetmem_pool_create("gpu", NULL, NULL, &none), INVALID_INPUT, "expected host, numa:N");
  FAILS(hetmem_pool_create("host", "4 parsecs", NULL, &none), INVALID_INPUT, "the unit");
  FAILS(hetmem_pool_create("cuda:4000", NULL, NULL, &none), UNAVAILABLE, "4000");
  const char *json = "{\"backend\": \"host\", \"pool\": {\"step\": \"big\"}}";
  FAILS(hetmem_pool_create_from_json(json, NULL, &none), INVALID_INPUT, "`pool.step`");
  FAILS(hetmem_pool_destroy(none), INVALID_INPUT, "`pool` is null");

  void *block = NULL;
  hetmem_stream *stream = NULL;
  hetmem_options options = {.alignment = 3};
  FAILS(hetmem_alloc(NULL, 1, NULL, &block), INVALID_INPUT, "`pool` is null");
  FAILS(hetmem_alloc(pool, SIZE_MAX, NULL, &block), INVALID_INPUT, "address space");
  FAILS(hetmem_alloc_with(pool, 1, &options, &block), INVALID_INPUT, "power of two");
  FAILS(hetmem_stream_create(pool, &stream), UNSUPPORTED, "no streams");
  FAILS(hetmem_pool_write_snapshot(pool, "snapshot.json"), UNSUPPORTED, "no tracker");
  FAILS(hetmem_pool_flush_trace(pool), UNSUPPORTED, "no tracker");
  CHECK(!block && !stream);

  options.alignment = MIB;
  OK(hetmem_alloc_with(pool, 100, &options, &block));
  CHECK((uintptr_t)block % MIB == 0);
  hetmem_place start = at(pool, block, 0);
  FAILS(hetmem_copy(at(pool, block, 60), start, 41, NULL), INVALID_INPUT, "`dst`");
  FAILS(hetmem_copy(start, at(pool, block, SIZE_MAX), 2, NULL), INVALID_INPUT, "`src`");
  FAILS(hetmem_copy(at(NULL, block, 9), start, 10, NULL), INVALID_INPUT, "overlaps");
  FAILS(hetmem_copy(at(NULL, NULL, 0), start, 1, NULL), INVALID_INPUT, "null");
  FAILS(hetmem_fill(at(NULL, block, 1), 0, SIZE_MAX, NULL), INVALID_INPUT, "`dst`");
  OK(hetmem_pool_destroy(pool));
}

static void pools_and_leases_share_a_budget(const char *backend) {
  hetmem_budget *budget, *query;
  hetmem_pool *first, *second;
  OK(hetmem_budget_create(backend, "16MiB", &budget));
  OK(hetmem_budget_create_nested(budget, "query", "75%", &query));
  OK(hetmem_pool_create(backend, NULL, budget, &first));
  OK(hetmem_pool_create(backend, NULL, query, &second));
  OK(hetmem_budget_destroy(query));

  void *block, *refused;
  FAILS(hetmem_alloc(second, 14 * MIB, NULL, &refused), OUT_OF_MEMORY, "query");
  OK(hetmem_alloc(first, 10 * MIB, NULL, &block));
  FAILS(hetmem_alloc(second, 10 * MIB, NULL, &refused), OUT_OF_MEMORY, "holds 10 MiB");
  OK(hetmem_free(first, block, NULL));
  OK(hetmem_alloc(second, 10 * MIB, NULL, &block));

  hetmem_lease *lease;
  hetmem_budget_stats stats;
  OK(hetmem_lease_create(budget, "mine", 4 * MIB, 0, &lease));
  OK(hetmem_lease_grow(lease, 2 * MIB, 0));
  FAILS(hetmem_lease_grow(lease, 1, 10), OUT_OF_MEMORY, "\"mine\" holds 6 MiB");
  OK(hetmem_lease_shrink(lease, MIB));
  OK(hetmem_budget_get_stats(budget, &stats));
  CHECK(stats.limit_bytes == 16 * MIB && stats.peak_bytes == 16 * MIB);
  CHECK(stats.held_bytes == 15 * MIB && stats.available_bytes == MIB);

  OK(hetmem_lease_destroy(lease));
  OK(hetmem_pool_destroy(first));
  OK(hetmem_pool_destroy(second));
  OK(hetmem_budget_get_stats(budget, &stats));
  CHECK(stats.held_bytes == 0);
  OK(hetmem_budget_destroy(budget));
}

static bool file_has(const char *path, const char *words) {
  char text[16 << 10] = {0};
  FILE *file = fopen(path, "r");
  CHECK(file && fread(text, 1, sizeof text - 1, file) > 0 && fclose(file) == 0);
  return strstr(text, words);
}

static void a_snapshot_has_the_labels(void) {
  hetmem_pool *pool;
  void *block;
  OK(hetmem_pool_create_from_json("{\"backend\": \"host\", \"tracker\": {}}", NULL, &pool));
  OK(hetmem_alloc_with(pool, 12345, &(hetmem_options){.label = "weights"}, &block));
  FAILS(hetmem_pool_write_snapshot(pool, "missing/snapshot.json"), IO, "missing");
  OK(hetmem_pool_write_snapshot(pool, "snapshot.json"));
  CHECK(file_has("snapshot.json", "\"weights\"") && file_has("snapshot.json", "12345"));
  OK(hetmem_pool_destroy(pool));
}

static void a_flushed_trace_has_the_blocks_so_far(void) {
  hetmem_pool *pool;
  void *block;
  OK(hetmem_pool_create_from_json(
      "{\"backend\": \"host\", \"tracker\": {\"record_to\": \"trace.csv\"}}", NULL, &pool));
  OK(hetmem_alloc(pool, 12345, NULL, &block));
  OK(hetmem_pool_flush_trace(pool));
  CHECK(file_has("trace.csv", "12345"));
  OK(hetmem_pool_destroy(pool));
}

static void a_child_makes_new_things_and_only_drops_inherited_ones(void) {
  hetmem_budget *budget;
  hetmem_pool *pool, *own;
  hetmem_pool_stats stats;
  void *block, *other;
  OK(hetmem_budget_create("disk", "16MiB", &budget));
  OK(hetmem_pool_create("disk", NULL, budget, &pool));
  OK(hetmem_alloc(pool, MIB, NULL, &block));
  OK(hetmem_fill(at(pool, block, 0), 7, MIB, NULL));
  pid_t child = fork();
  if (child == 0) {
    alarm(60);
    FAILS(hetmem_alloc(pool, 1, NULL, &other), UNAVAILABLE, "forked");
    FAILS(hetmem_fill(at(pool, block, 0), 0, MIB, NULL), UNAVAILABLE, "forked");
    FAILS(hetmem_pool_get_stats(pool, &stats), UNAVAILABLE, "forked");
    FAILS(hetmem_pool_create("disk", NULL, budget, &own), UNAVAILABLE, "forked");
    OK(hetmem_free(pool, block, NULL));
    OK(hetmem_pool_destroy(pool));
    OK(hetmem_budget_destroy(budget));
    own = pool_on("host", "50%");
    OK(hetmem_alloc(own, MIB, NULL, &other));
    memset(other, 1, MIB);
    _exit(hetmem_pool_destroy(own));
  }
  int status;
  CHECK(waitpid(child, &status, 0) == child && status == 0);
  CHECK(is_all(at(pool, block, 0), MIB, 7));
  OK(hetmem_pool_destroy(pool));
  OK(hetmem_budget_destroy(budget));
}

int main(void) {
  CHECK(strcmp(hetmem_last_error(), "") == 0 && strcmp(hetmem_version(), VERSION) == 0);
  RUN(a_child_makes_new_things_and_only_drops_inherited_ones);
  RUN(bad_arguments_are_errors_that_leave_the_outputs_alone);
  RUN(a_snapshot_has_the_labels);
  RUN(a_flushed_trace_has_the_blocks_so_far);
  RUN(pools_and_leases_share_a_budget, "host");
  RUN(pools_and_leases_share_a_budget, "cuda:0");
  for (size_t i = 0; i < COUNT; i++) {
    const char *backend = BACKENDS[i];
    printf("on %s:\n", backend);
    RUN(a_block_keeps_its_bytes_through_resizes, backend);
    RUN(null_a_double_free_and_a_foreign_pointer_are_errors, backend);
  }
  RUN(bytes_are_copied_between_every_two_backends);
  return 0;
}
