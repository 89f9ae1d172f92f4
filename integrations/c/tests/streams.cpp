// Threads and streams, from C++. It needs the simulated GPUs or real ones.
#include <dlfcn.h>

#include <atomic>
#include <chrono>
#include <memory>
#include <memory_resource>
#include <string>
#include <thread>
#include <vector>

#include "check.h"

namespace {

struct Destroy {
  void operator()(hetmem_pool *pool) const { OK(hetmem_pool_destroy(pool)); }
  void operator()(hetmem_stream *stream) const { OK(hetmem_stream_destroy(stream)); }
};
using Pool = std::unique_ptr<hetmem_pool, Destroy>;
using Stream = std::unique_ptr<hetmem_stream, Destroy>;

Stream stream_on(const Pool &pool) {
  hetmem_stream *stream;
  OK(hetmem_stream_create(pool.get(), &stream));
  return Stream(stream);
}

void *allocate(const Pool &pool, size_t size, const hetmem_stream *stream = nullptr) {
  void *block;
  OK(hetmem_alloc(pool.get(), size, stream, &block));
  return block;
}

struct Resource : std::pmr::memory_resource {
  Pool pool{pool_on("host", "256MiB")};

  void *do_allocate(size_t size, size_t alignment) override {
    hetmem_options options{};
    options.alignment = alignment;
    void *block;
    if (hetmem_alloc_with(pool.get(), size, &options, &block) != HETMEM_OK) throw std::bad_alloc();
    return block;
  }
  void do_deallocate(void *block, size_t, size_t) override {
    OK(hetmem_free(pool.get(), block, nullptr));
  }
  bool do_is_equal(const memory_resource &other) const noexcept override { return this == &other; }
};

void containers_are_filled_on_some_threads_and_freed_on_another() {
  Resource resource;
  {
    std::pmr::vector<std::pmr::vector<std::pmr::string>> rows(4, &resource);
    std::vector<std::thread> threads;
    for (size_t i = 0; i < rows.size(); i++) {
      threads.emplace_back([&, i] {
        for (size_t n = 0; n < 3000; n++) rows[i].emplace_back(n, char('a' + i));
        // Each thread has a message of its own.
        CHECK(strcmp(hetmem_last_error(), "") == 0);
        FAILS(hetmem_free(resource.pool.get(), nullptr, nullptr), INVALID_INPUT, "null");
      });
    }
    for (auto &thread : threads) thread.join();
    for (size_t i = 0; i < rows.size(); i++) {
      for (size_t n = 0; n < 3000; n++) CHECK(rows[i][n] == std::string(n, char('a' + i)).c_str());
    }
  }
  CHECK(stats_of(resource.pool.get()).live_bytes == 0);
}

void a_request_waits_for_another_thread_to_free() {
  Pool pool(pool_on("host", "4MiB"));
  void *first = allocate(pool, 3 * MIB), *second;
  std::thread other([&] {
    std::this_thread::sleep_for(std::chrono::milliseconds(50));
    OK(hetmem_free(pool.get(), first, nullptr));
  });
  hetmem_options options{};
  options.timeout_ms = -1;
  OK(hetmem_alloc_with(pool.get(), 3 * MIB, &options, &second));
  other.join();
}

void copies_on_a_stream_run_in_order_and_hold_their_blocks(const std::string &gpu) {
  Pool device(pool_on(gpu.c_str(), nullptr)), pinned(pool_on(("pinned:" + gpu).c_str(), "4MiB"));
  Stream stream = stream_on(device), other = stream_on(pinned);
  void *in = allocate(pinned, 2 * MIB), *out = allocate(pinned, 2 * MIB);
  void *block = allocate(device, 2 * MIB, stream.get());
  memset(in, 7, 2 * MIB);
  hetmem_place on_gpu = at(device.get(), block, 0);
  OK(hetmem_copy(on_gpu, at(pinned.get(), in, 0), 2 * MIB, stream.get()));
  OK(hetmem_fill(at(device.get(), block, MIB), 9, MIB, stream.get()));
  OK(hetmem_copy(at(pinned.get(), out, 0), on_gpu, 2 * MIB, other.get()));
  char byte;
  FAILS(hetmem_copy(at(nullptr, &byte, 0), on_gpu, 1, stream.get()), UNSUPPORTED, "stream");
  OK(hetmem_free(device.get(), block, nullptr));

  // The limit leaves only the source's memory, which must not be overwritten before it is read.
  OK(hetmem_free(pinned.get(), in, nullptr));
  memset(allocate(pinned, 2 * MIB), 0, 2 * MIB);
  OK(hetmem_stream_synchronize(other.get(), -1));
  CHECK(is_all(at(nullptr, out, 0), MIB, 7) && is_all(at(nullptr, out, MIB), MIB, 9));
}

struct Driver {
  const char *gpu, *library, *create, *fill, *destroy;

  template <class... Arguments>
  void call(const char *name, Arguments... arguments) const {
    void *function = dlsym(dlopen(library, RTLD_NOW), name);
    CHECK(function && reinterpret_cast<int (*)(Arguments...)>(function)(arguments...) == 0);
  }
};

const Driver CUDA{"cuda:0", "libcuda.so.1", "cuStreamCreate", "cuMemsetD8Async", "cuStreamDestroy_v2"};
const Driver HIP{"rocm:0", "libamdhip64.so", "hipStreamCreateWithFlags", "hipMemsetD8Async", "hipStreamDestroy"};

void a_native_stream_holds_freed_memory_back_until_it_is_released(const Driver &driver) {
  Pool pool(pool_on(driver.gpu, "2MiB"));
  void *context = nullptr, *native, *seen;
  if (&driver == &CUDA) {
    driver.call("cuDevicePrimaryCtxRetain", &context, 0);
    driver.call("cuCtxSetCurrent", context);
  }
  driver.call(driver.create, &native, 1u);
  std::atomic<int> releases{0};
  auto release = [](void *count) { ++*static_cast<std::atomic<int> *>(count); };
  hetmem_stream *stream;
  void *per_thread = reinterpret_cast<void *>(2);
  FAILS(hetmem_stream_wrap(pool.get(), per_thread, release, &releases, &stream), INVALID_INPUT, "per-thread");
  OK(hetmem_stream_wrap(pool.get(), native, release, &releases, &stream));
  OK(hetmem_stream_get_native(stream, &seen));
  CHECK(seen == native);

  for (int way = 0; way < 3; way++) {
    void *block = allocate(pool, 2 * MIB, way == 0 ? stream : nullptr);
    driver.call(driver.fill, block, uint8_t{1}, 2 * MIB, native);
    if (way == 1) OK(hetmem_use_on(pool.get(), block, stream));
    OK(hetmem_free(pool.get(), block, way == 2 ? stream : nullptr));

    // Had the pool not waited, the stream would overwrite the next owner's bytes.
    block = allocate(pool, 2 * MIB);
    OK(hetmem_fill(at(pool.get(), block, 0), 2, 2 * MIB, nullptr));
    OK(hetmem_stream_synchronize(stream, -1));
    CHECK(is_all(at(pool.get(), block, 0), 2 * MIB, 2));
    OK(hetmem_free(pool.get(), block, nullptr));
  }

  allocate(pool, MIB, stream);
  OK(hetmem_stream_destroy(stream));
  CHECK(releases == 0);
  pool.reset();
  CHECK(releases == 1);
  driver.call(driver.destroy, native);
}

}  // namespace

int main() {
  RUN(containers_are_filled_on_some_threads_and_freed_on_another);
  RUN(a_request_waits_for_another_thread_to_free);
  RUN(copies_on_a_stream_run_in_order_and_hold_their_blocks, "cuda:0");
  RUN(copies_on_a_stream_run_in_order_and_hold_their_blocks, "rocm:0");
  RUN(a_native_stream_holds_freed_memory_back_until_it_is_released, CUDA);
  RUN(a_native_stream_holds_freed_memory_back_until_it_is_released, HIP);
}
