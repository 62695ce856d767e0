// The op of the stress benchmark. Each build has the same name, and signs its answers with BUILD.
// A row is (ticket, mode, 0, 0), and its answer is (ticket, mark, 0, whether a kernel ran).
#include <unistd.h>

#include <atomic>
#include <cstdio>
#include <cstdlib>
#include <opstage/static.hpp>

struct Sign {
  enum Mode { kPlain, kLaunch, kBackground, kSlow, kFail, kCrash };

  float mark = BUILD;
  std::atomic<int> inside{0}, chores{0};

  ~Sign() {
    if (inside == 0 && chores == 0) return;
    std::fputs("demo::Sign was destroyed under running work\n", stderr);
    std::abort();
  }

  std::string serialize() const { return "packed"; }
  void deserialize(std::string_view state) { mark += state == "packed" ? 100 : -100; }

  void execute(opstage::Context& ctx) {
    const struct Visit {
      std::atomic<int>& inside;
      bool alone = ++inside == 1;
      ~Visit() { --inside; }
    } visit{inside};
    if (!visit.alone) ctx.fail("entered twice at once");

    auto x = ctx.input<float>(0);
    auto y = ctx.output<float>(0, x.shape());
    for (size_t at = 0; at < x.size(); at += 4) {
      const auto answer = [x, y, at, mark = mark] {
        y[at] = x[at], y[at + 1] = mark, y[at + 2] = 0, y[at + 3] = opstage::fixed::enabled;
      };
      switch (static_cast<int>(x[at + 1])) {
        case kLaunch:
          ctx.launch(ctx.attached_stream("answers"), answer);
          continue;
        case kBackground: {
          auto count = ctx.persistent<int64_t>("count", 1);
          ++chores;
          ctx.launch_background(ctx.attached_stream("chores"), [this, count] {
            usleep(200);
            ++count[0], --chores;
          });
          break;
        }
        case kSlow:
          for (int i = 0; i < 3 && at == 0 && !ctx.cancelled(); ++i) usleep(20);
          break;
        case kFail:
          ctx.fail("asked to fail");
        case kCrash:
          _exit(70);
      }
      answer();
    }
  }
};
OPSTAGE_OP(Sign, "demo", "Sign", "float32 -> float32");
