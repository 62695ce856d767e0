/* The steps of a script, and those of them that need nothing of the host. See scripts.py. */
#pragma once

#include <stdint.h>
#include <unistd.h>

enum {
  END,
  ID,
  LAUNCH,
  BACKGROUND,
  JOIN,
  RECORD,
  WAIT,
  PARALLEL,
  WORKSPACE,
  RECALL,
  PERSISTENT,
  BUMP,
  UNTIL_CANCELLED,
  FAIL,
  RAISE,
  HOLD,
  READ,
  SLEEP,
  MALLOCS,
  LOCATE,
  RELEASE
};
enum { MAIN = -1, CELLS = 8 };

typedef struct {
  int64_t code, a, b;
} Step;

/* Relaxed, so that a flag gives ThreadSanitizer no ordering that the runtime itself did not. */
static inline int64_t load(int64_t flag) {
  return __atomic_load_n((int64_t*)flag, __ATOMIC_RELAXED);
}
static inline void store(int64_t flag, int64_t n) {
  __atomic_store_n((int64_t*)flag, n, __ATOMIC_RELAXED);
}
static inline void add(int64_t flag, int64_t n) {
  __atomic_fetch_add((int64_t*)flag, n, __ATOMIC_RELAXED);
}

/* Defined by a preloaded library, in the one test that counts. */
long mallocs_so_far(void) __asm__("mallocs_so_far") __attribute__((weak));

/* False if it gave up holding. */
static inline int play_plain(const Step* step, int64_t* out) {
  switch (step->code) {
    case RAISE:
      add(step->a, 1);
      break;
    case HOLD:
      for (int naps = 0; load(step->a) < step->b; usleep(1000))
        if (++naps > 20000) return 0;
      break;
    case READ:
      out[step->b] = load(step->a);
      break;
    case SLEEP:
      usleep((useconds_t)step->a * 1000);
      break;
    case MALLOCS:
      out[step->b] = mallocs_so_far();
      break;
  }
  return 1;
}
