// demo::Script as a CUDA kernel, with the steps that the conformance suite uses. What it launches
// becomes work on the GPU's own streams.
#include <opstage/op.hpp>
#include "../device/script_steps.h"
#include "calls.hpp"

struct Script {
  static constexpr bool thread_safe = true;
  int64_t destroyed;

  explicit Script(const opstage::Attributes& attrs) : destroyed(attrs.get<int64_t>("destroyed")) {}
  ~Script() { add(destroyed, 1); }

  void execute(opstage::Context& ctx) { ctx.fail("it should have run on the GPU"); }

  static void queue(void* stream, int64_t address, char* persistent) {
    for (auto* step = reinterpret_cast<const Step*>(address); step->code != END; ++step) {
      if (step->code == BUMP) cu("cuMemsetD8Async", persistent, '\1', size_t(8), stream);
      on_stream(stream, [step] { play_plain(step, nullptr); });
    }
  }

  void execute_cuda(opstage::Context& ctx) {
    void* const main = ctx.stream().handle();
    int64_t address = 0, out[CELLS] = {};
    char* persistent = nullptr;
    cu("cuMemcpyAsync", &address, ctx.input<int64_t>(0).data(), sizeof address, main);
    cu("cuStreamSynchronize", main);
    auto y = ctx.output<int64_t>(0, {CELLS});
    auto stream = [&](int64_t key) {
      return key == MAIN ? ctx.stream() : ctx.attached_stream(reinterpret_cast<const char*>(key));
    };
    for (auto* step = reinterpret_cast<const Step*>(address); step->code != END; ++step) {
      const int64_t a = step->a, b = step->b;
      switch (step->code) {
        case ID:
          out[b] = static_cast<int64_t>(stream(a).id());
          break;
        case LAUNCH:
        case BACKGROUND: {
          const auto on = stream(a);
          const auto work = [=] { queue(on.handle(), b, persistent); };
          step->code == LAUNCH ? ctx.launch(on, work) : ctx.launch_background(on, work);
          break;
        }
        case JOIN:
          ctx.join(stream(a));
          break;
        case WORKSPACE:
          cu("cuMemsetD8Async", ctx.workspace<char>(a).data(), '\1', size_t(a), main);
          break;
        case PERSISTENT:
          persistent = ctx.persistent<char>("state", a).data();
          break;
        case RELEASE:
          ctx.release_persistent("state");
          break;
        case UNTIL_CANCELLED:
          while (!ctx.cancelled()) usleep(200);
          break;
        case FAIL:
          ctx.fail(reinterpret_cast<const char*>(a));
        default:
          if (!play_plain(step, out)) ctx.fail("the flag was never raised");
      }
    }
    cu("cuMemcpyAsync", y.data(), out, sizeof out, main);
    cu("cuStreamSynchronize", main);
  }
};
OPSTAGE_OP(Script, "demo", "Script", "int64 -> int64");
