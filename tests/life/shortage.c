// Preloaded, this refuses the Nth new thread or descriptor, and with `lasting`, every later one.
#define _GNU_SOURCE
#include <dlfcn.h>
#include <errno.h>
#include <fcntl.h>
#include <pthread.h>
#include <stdarg.h>
#include <stdatomic.h>
#include <sys/syscall.h>
#include <unistd.h>

enum { kNothing, kThreads, kDescriptors };
static atomic_int kind, left, lasts, refusals;

// Returns how many were refused since the last call.
int shortage(int of, int after, int lasting) {
  kind = kNothing, left = after, lasts = lasting;
  const int count = atomic_exchange(&refusals, 0);
  kind = of;
  return count;
}

int refused(void) { return refusals; }

static int refuses(int what) {
  if (kind != what) return 0;
  const int before = left--;
  if (before > 0 || (before < 0 && !lasts)) return 0;
  errno = what == kThreads ? EAGAIN : EMFILE;
  return ++refusals;
}

#define NEXT(name) ((__typeof__(&name))dlsym(RTLD_NEXT, #name))

int pthread_create(pthread_t* thread, const pthread_attr_t* how, void* (*work)(void*), void* data) {
  return refuses(kThreads) ? EAGAIN : NEXT(pthread_create)(thread, how, work, data);
}

static int open_at(int folder, const char* path, int flags, va_list rest) {
  return refuses(kDescriptors) ? -1 : syscall(SYS_openat, folder, path, flags, va_arg(rest, int));
}

#define OPEN(name, folder, ...)                            \
  int name(__VA_ARGS__, int flags, ...) {                  \
    va_list rest;                                          \
    va_start(rest, flags);                                 \
    const int result = open_at(folder, path, flags, rest); \
    va_end(rest);                                          \
    return result;                                         \
  }
OPEN(open, AT_FDCWD, const char* path)
OPEN(open64, AT_FDCWD, const char* path)
OPEN(openat, folder, int folder, const char* path)
OPEN(openat64, folder, int folder, const char* path)

#define CONTROL(name)                                                   \
  int name(int descriptor, int command, ...) {                          \
    va_list rest;                                                       \
    va_start(rest, command);                                            \
    void* argument = va_arg(rest, void*);                               \
    va_end(rest);                                                       \
    if (command == F_DUPFD_CLOEXEC && refuses(kDescriptors)) return -1; \
    return NEXT(name)(descriptor, command, argument);                   \
  }
CONTROL(fcntl)
CONTROL(fcntl64)

#define MAKES(name, parameters, ...) \
  int name parameters { return refuses(kDescriptors) ? -1 : NEXT(name)(__VA_ARGS__); }
MAKES(eventfd, (unsigned count, int flags), count, flags)
MAKES(memfd_create, (const char* name, unsigned flags), name, flags)
MAKES(pipe2, (int ends[2], int flags), ends, flags)
MAKES(socketpair, (int domain, int type, int protocol, int ends[2]), domain, type, protocol, ends)
