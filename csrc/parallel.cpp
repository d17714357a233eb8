// torch's Linux builds run on GCC's libgomp. It is called directly, not through pragmas, so that a
// build by clang shares that pool too, where it would start a second one in LLVM's runtime.
#include "parallel.h"

#ifdef __linux__

#include <dlfcn.h>
#include <pthread.h>

#include <cstdio>
#include <exception>
#include <mutex>
#include <thread>

extern "C" {
void GOMP_parallel(void (*member)(void*), void* team, unsigned threads, unsigned flags);
int omp_get_max_threads();
int omp_get_num_threads();
int omp_get_thread_num();
}

namespace advfast {
namespace {

// A pool belongs to the thread that started it. A fork copies the pool but not its threads, and
// libgomp then waits for them for ever, in torch's calls as in ours. So the pool's idle threads are
// ended before a fork, and each process starts new ones when it next needs them.

// Whether this process comes from a fork without an exec: PF_FORKNOEXEC, in the flags of proc(5).
bool was_forked() {
  std::FILE* file = std::fopen("/proc/self/stat", "re");
  if (!file) return true;
  char line[256] = {};
  const size_t size = std::fread(line, 1, sizeof line - 1, file);
  std::fclose(file);
  const char* name_end = line + size;
  while (name_end > line && *name_end != ')') --name_end;
  unsigned flags;
  return std::sscanf(name_end, ") %*c %*d %*d %*d %*d %*d %u", &flags) != 1 || flags & 0x40;
}

// Looked up, since a libgomp before GCC 9 lacks it.
const auto pause_pool =
    reinterpret_cast<int (*)(int)>(dlsym(RTLD_DEFAULT, "omp_pause_resource_all"));

bool lost_threads = was_forked();  // before this module was loaded, so with no chance to prepare
thread_local bool paused;

void before_fork() {
  constexpr int kSoft = 1;  // keeps the settings
  paused = !lost_threads && pause_pool && pause_pool(kSoft) == 0;
}

void in_child() { lost_threads = !paused; }

[[maybe_unused]] const int registered = pthread_atfork(before_fork, nullptr, in_child);

struct Team {
  int parts;
  void (*run)(const void*, int);
  const void* context;
  std::exception_ptr failure{};
  std::mutex lock{};

  void start() { GOMP_parallel(&member, this, parts, 0); }

  // OpenMP may grant fewer threads than there are parts.
  static void member(void* address) {
    Team& team = *static_cast<Team*>(address);
    try {
      for (int part = omp_get_thread_num(); part < team.parts; part += omp_get_num_threads())
        team.run(team.context, part);
    } catch (...) {
      const std::lock_guard guard(team.lock);
      team.failure = std::current_exception();
    }
  }
};

}  // namespace

int default_threads() { return omp_get_max_threads(); }

bool may_have_lost_threads() { return lost_threads; }

void run_parts(int parts, void (*run)(const void*, int), const void* context) {
  Team team{parts, run, context};
  if (lost_threads)
    std::thread(&Team::start, &team).join();  // a new thread has a new pool
  else
    team.start();
  if (team.failure) std::rethrow_exception(team.failure);
}

}  // namespace advfast

#else  // no libgomp, so one thread

namespace advfast {

int default_threads() { return 1; }

bool may_have_lost_threads() { return false; }

void run_parts(int parts, void (*run)(const void*, int), const void* context) {
  for (int part = 0; part < parts; ++part) run(context, part);
}

}  // namespace advfast

#endif
