// Loads the shim, and libtorch with it, at the first call into either.
//
// Starting libtorch takes half a second and 130 MiB. Only ranks need it, so `ctl`, the screen and
// the supervisor never pay that, and they still work where libtorch is gone.
#define _GNU_SOURCE
#include <dlfcn.h>
#include <errno.h>
#include <pthread.h>
#include <stdio.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

extern const char dstop_shim_start[], dstop_shim_end[];

// Mirrors FORWARD in forward.S.
struct Slot {
  void* target;
  char name[];
};

static void* shim;

static void fail(const char* cause) {
  fprintf(stderr, "libtorch 2.11.0 did not load (%s); install dstop again, or put its folder on LD_LIBRARY_PATH\n",
          cause);
  _exit(1);
}

static void load(void) {
  // This file is never closed: dlopen identifies a library by its path, so it must not be reused.
  const int file = memfd_create("dstop-shim", MFD_CLOEXEC);
  for (const char* next = dstop_shim_start; next < dstop_shim_end;) {
    const ssize_t written = write(file, next, dstop_shim_end - next);
    if (written < 0) fail(strerror(errno));
    next += written;
  }
  char path[32];
  snprintf(path, sizeof path, "/proc/self/fd/%d", file);
  shim = dlopen(path, RTLD_LAZY | RTLD_GLOBAL);
  if (!shim) fail(dlerror());
}

__attribute__((visibility("hidden"))) void* dstop_bind(struct Slot* slot) {
  static pthread_once_t once = PTHREAD_ONCE_INIT;
  pthread_once(&once, load);
  void* target = dlsym(shim, slot->name);
  if (!target) fail(dlerror());
  __atomic_store_n(&slot->target, target, __ATOMIC_RELEASE);
  return target;
}
